"""The decoding steps that bypass `Llama.hidden_states` must give its logits."""

import platform

import pytest
import torch

from lmexp import quantize_model
from lmexp.data.batch import Batch
from lmexp.models.llama import graphed_step
from lmexp.models.llama.cpu_step import CpuStep
from lmexp.models.llama.graphed_step import GraphedStep
from tests.samples import small_model

VARIANTS = [
    {},
    {"family": "qwen2", "tie_embeddings": False},
    {"family": "qwen3", "head_dim": 24},
    {"family": "mistral", "windows": [3, None]},
    {"attention_bias": True, "mlp_bias": True, "num_kv_heads": 1, "mlp_dim": 50},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
]
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="an x86 path")


@torch.inference_mode()
def stepwise(model, step, documents, prefill, counts):
    """Logits after each token past the first `prefill`: from `step`, `counts` at a time, and from a full pass."""
    caches = [model.new_cache(len(ids) + 3) for ids in documents]
    for cache in caches:
        cache.stored.fill_(torch.nan)
    model.hidden_states(Batch.from_documents([ids[:prefill] for ids in documents]).to(model.device), caches)
    parts, start = [], prefill
    for count in counts:
        batch = Batch.from_documents([ids[start : start + count] for ids in documents])
        assert step.takes(batch)
        parts.append(step(batch, caches, list(range(len(batch.tokens)))).unflatten(0, (len(documents), -1)))
        start += count
    return torch.cat(parts, 1), model(torch.tensor(documents, device=model.device)).logits[:, prefill:start]


@on_x86
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_the_cpu_step_gives_the_logits_of_a_full_pass(options):
    model = small_model("llama", 67, **options)
    assert CpuStep.suits(model)
    found, expected = stepwise(model, CpuStep(model), torch.randint(67, (3, 14)).tolist(), 4, [1, 5, 1, 3])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@on_x86
@pytest.mark.parametrize(
    ("quant_type", "options", "tolerance"),
    [
        ("int4_rtn", {"group_size": 32}, 1e-5),
        ("int4_rtn", {"symmetric": False, "embeddings": "int8"}, 1e-5),
        ("int8_dynamic", {}, 0.02),  # a last digit can move an input by a whole step
        ("int8_static", {}, 0.02),
    ],
    ids=str,
)
def test_the_cpu_step_computes_a_quantized_models_stored_grid(quant_type, options, tolerance):
    source, ids = small_model("llama", 75, dim=64, mlp_dim=128), torch.randint(75, (8, 40))
    model = quantize_model(source, quant_type, calibration_data=ids, **{"embeddings": True} | options)
    if not CpuStep.suits(model):
        assert quant_type.startswith("int4")
        pytest.skip("this processor's int4 layout is left to torch's kernel")
    # Over 64 tokens at once take the portable path, in fp32.
    documents = torch.randint(75, (4, 40)).tolist()
    found, expected = stepwise(model, CpuStep(model), documents, 30, [1, 4, 2])
    assert (found - expected).norm() < tolerance * expected.norm()


def test_other_types_are_left_to_torch():
    model = small_model("llama", dim=64)
    assert not CpuStep.suits(quantize_model(model, "fp8")) and not CpuStep.suits(model.bfloat16())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_the_graphed_step_gives_the_logits_of_a_full_pass(options, device, monkeypatch):
    if device == "cpu":  # which checks the fixed-shape arithmetic, without the graph
        monkeypatch.setattr(graphed_step, "capture", lambda compute, example: compute)
    torch.set_float32_matmul_precision("highest")
    model = small_model("llama", **options).to(device)
    found, expected = stepwise(model, GraphedStep(model), torch.randint(64, (1, 12)).tolist(), 4, [1] * 8)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
