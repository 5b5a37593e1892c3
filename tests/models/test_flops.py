"""The FLOPs of training, against torch's own counter on a real forward and backward pass."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import FlopCounterMode

from lmexp import Batch, Llama, XoneLM, load_model, quantize_model
from lmexp.kernels import matmul
from lmexp.kernels.tiled_attention import TILED_ATTENTION
from lmexp.models.adapters.lora import Lora
from lmexp.models.base import AdapterBase
from lmexp.models.flops import FlopCounter
from lmexp.runtime.gpus import Card, peak_flops

LLAMA = {"vocab_size": 512, "dim": 64, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2}
XONELM = {"vocab_size": 512, "dim": 64, "num_layers": 2, "num_heads": 4, "kv_latent_dim": 16, "hub_size": 16}
XONELM |= {"num_specialized_hubs": 4, "num_terminals": 4, "slots_per_terminal": 4, "chunk_size": 32}


def from_transformers(name, **options):
    config = transformers.AutoConfig.for_model(
        name, vocab_size=512, bos_token_id=0, eos_token_id=0, **options
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    return load_model("model")


def with_lora(model):
    return Lora(rank=8, alpha=8, targets=None, dropout=0.0).attach(
        model, AdapterBase("base", False, ""), seed=0
    )


MODELS = {
    "llama": lambda: Llama(**LLAMA),
    "windows": lambda: Llama(**LLAMA, windows=[16, None], family="qwen3"),
    "lora": lambda: with_lora(Llama(**LLAMA)),
    "xonelm": lambda: XoneLM(**XONELM),
    "xonelm without its window": lambda: XoneLM(**XONELM, use_window=False),
    "gpt2": lambda: from_transformers("gpt2", n_embd=64, n_layer=2, n_head=4),
    "gemma with windows": lambda: from_transformers(
        "gemma3_text",
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        head_dim=32,
        sliding_window=16,
        layer_types=["sliding_attention", "full_attention"],
    ),
}


def counted_by_torch(model, batch, monkeypatch):
    """With plain matmuls and math attention, less the scores that a mask hides."""
    hidden_work = []

    def math_attention(query, key, value, attn_mask=None, dropout_p=0, is_causal=False, scale=None, **_):
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        scores = query @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None:
            is_hidden = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask < -1e30
            hidden_work.append(
                6 * int(is_hidden.expand(scores.shape).sum()) * (query.shape[-1] + value.shape[-1])
            )
        return scores.softmax(-1) @ value

    with monkeypatch.context() as patch, FlopCounterMode(display=False) as counter:
        patch.setattr(F, "scaled_dot_product_attention", math_attention)
        patch.setattr(TILED_ATTENTION, "is_avoided", True)
        patch.setattr(matmul, "_prefers_onednn", lambda: False)
        patch.setattr(
            "lmexp.models.adapters.layers.add_linear", lambda total, x, weight: total + x @ weight.T
        )
        logits = model.head_logits(model.hidden_states(batch)[batch.supervised])
        F.cross_entropy(logits, batch.targets).backward()
    return counter.get_total_flops() - sum(hidden_work)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("lengths", "prompts"), [([257, 257], None), ([301, 21], [200, 1])])
def test_the_count_is_torchs(name, lengths, prompts, monkeypatch, capsys):
    model = MODELS[name]()
    batch = Batch.from_sequences([torch.randint(512, (length,)).tolist() for length in lengths], prompts)
    ours, theirs = FlopCounter.of(model)(batch), counted_by_torch(model, batch, monkeypatch)
    assert ours == pytest.approx(theirs, rel=0.02) and "FLOPs" not in capsys.readouterr().err


def test_a_quantized_base_counts_as_the_float_one(tokenizer):
    batch = Batch.from_sequences([list(range(100))])
    quantized = quantize_model(Llama(**LLAMA), "int4_rtn", group_size=32)
    assert FlopCounter.of(with_lora(quantized))(batch) == FlopCounter.of(with_lora(Llama(**LLAMA)))(batch)


def test_a_model_that_cannot_be_probed_gets_the_rule_of_thumb_and_a_warning(monkeypatch, capsys):
    model = Llama(**LLAMA)
    monkeypatch.setattr(model, "hidden_states", lambda batch: 1 / 0)
    assert FlopCounter.of(model)(Batch.from_sequences([[1, 2, 3]])) == 6 * model.num_parameters() * 2
    assert "could not be counted" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-40GB", 312), ("NVIDIA L40", None),
     ("NVIDIA GeForce RTX 4090 Laptop GPU", None)],
)  # fmt: skip
def test_a_peak_is_known_only_for_the_very_card(name, teraflops):
    assert peak_flops(Card(name, 0, (8, 0))) == (teraflops and 1e12 * teraflops)


def test_counting_does_not_import_torchs_compiler():
    program = """
import sys, lmexp
from lmexp.models.flops import FlopCounter
assert FlopCounter.of(lmexp.Llama(64, 64, 1, 1)).per_pair > 0
assert "torch._dynamo" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
