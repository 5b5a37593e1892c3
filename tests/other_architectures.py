"""Small random checkpoints of the architectures that run through transformers."""

from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {
    "vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 128, "eos_token_id": 0, "bos_token_id": 0,
    "pad_token_id": None,
}  # fmt: skip
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
    "head_dim": 16, "global_head_dim": 16, "sliding_window": 4, "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 8, "final_logit_softcapping": 2.0, "pad_token_id": 0,
}  # fmt: skip
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
FAMILIES = {
    "gpt2": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "phi3": {},
    "olmo2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "phi": {},  # its head has a bias
    "qwen3_5": {
        "text_config": SIZES | QWEN3_5,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    },
    "gemma4": {"text_config": SIZES | GEMMA4},
    "granitemoehybrid": MAMBA2 | {  # its config holds an infinity
        "layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 64,
        "logits_scaling": 4.0, "embedding_multiplier": 3.0,
    },
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128, "lm_head_multiplier": 0.5},
    "minimax": {"num_local_experts": 2, "head_dim": 16},  # its cache is a class of its own
    "mamba": {"state_size": 8, "time_step_rank": 32},
}  # fmt: skip


def checkpoint(family, tokenizer, **more):
    """A multimodal one is saved whole, as it is published."""
    settings = FAMILIES.get(family, {}) | more
    is_multimodal = "text_config" in settings
    config = transformers.AutoConfig.for_model(family, **(settings if is_multimodal else SIZES | settings))
    model = (
        (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_config(config).eval()
    )
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.1 * torch.randn_like(param))
    model.save_pretrained("theirs")
    tokenizer.save(Path("theirs"))
    return model
