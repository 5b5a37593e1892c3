"""Small random checkpoints of the Llama family, as transformers saves them."""

import json
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

from lmexp.models.base import AdapterBase

SIZES = {
    "vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 128, "rms_norm_eps": 1e-2,
    "eos_token_id": 0, "bos_token_id": 0,
}  # fmt: skip
SCALED = {"factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SCALED,
            }
        },
    ),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 16}),
    "layer_types": (
        "ministral",
        {"sliding_window": 5, "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "mscale": (
        "llama",
        {"rope_parameters": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, **SCALED}},
    ),
    "qwen2": (
        "qwen2",
        {
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 5,
            "max_window_layers": 1,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 12, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
}


def checkpoint(tokenizer, variant="llama", **saving):
    family, options = VARIANTS[variant]
    model = AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES, **options)
    ).eval()
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.2 * torch.randn_like(param))
    model.save_pretrained("theirs", **saving)
    tokenizer.save(Path("theirs"))
    if family == "ministral":  # transformers' name for a Mistral with layer_types, as those are published
        edit("theirs/config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    return model


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


NOWHERE = AdapterBase("base", True, "")
