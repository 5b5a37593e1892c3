"""The decoding steps that bypass `Llama.hidden_states` must give its logits."""

from unittest.mock import patch

import pytest
import torch

from lmexp import InferenceEngine, quantize_model
from lmexp.data.batch import Batch
from lmexp.inference.fast_steps import graphed_step
from lmexp.inference.fast_steps.cpu_step import CpuStep
from lmexp.inference.fast_steps.graphed_step import GraphedStep
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.kernels.cpu import jit
from lmexp.models.adapters.layers import lora_layers, train_rows
from lmexp.models.adapters.lora import Lora
from lmexp.models.base import AdapterBase
from tests.samples import small_model

VARIANTS = [
    {},
    {"family": "qwen2", "tie_embeddings": False},
    {"family": "qwen3", "head_dim": 24},
    {"qk_norm": True, "logit_softcap": 2.0},
    {"family": "mistral", "windows": [3, None]},
    {"attention_bias": True, "mlp_bias": True, "num_kv_heads": 1, "mlp_dim": 50},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
]


@torch.inference_mode()
def stepwise(model, step, documents, prefill, counts):
    """Logits after each token past the first `prefill`: from `step`, `counts` at a time, and from a full pass."""
    pool = model.new_pool(10**8)
    caches = [pool.allocate(len(ids) + 3) for ids in documents]
    pool.stored.fill_(torch.nan)
    model.hidden_states(Batch.from_documents([ids[:prefill] for ids in documents]).to(model.device), caches)
    parts, start = [], prefill
    for count in counts:
        batch = Batch.from_documents([ids[start : start + count] for ids in documents])
        assert step.takes(batch, caches)
        parts.append(step(batch, caches, list(range(len(batch.tokens)))).unflatten(0, (len(documents), -1)))
        start += count
    return torch.cat(parts, 1), model(torch.tensor(documents, device=model.device)).logits[:, prefill:start]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_the_cpu_step_gives_the_logits_of_a_full_pass(options):
    model = small_model("llama", 67, **options)
    assert CpuStep.suits(model)
    found, expected = stepwise(model, CpuStep(model), torch.randint(67, (3, 14)).tolist(), 4, [1, 5, 1, 3])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_cpu_step_takes_a_tile_of_tokens():
    model = small_model("llama", 67, mlp_bias=True, mlp_dim=50)
    found, expected = stepwise(model, CpuStep(model), torch.randint(67, (8, 14)).tolist(), 4, [4, 1, 3])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("quant_type", "tolerance"), [(None, 1e-5), ("int4_rtn", 0.03)])
def test_the_cpu_step_follows_an_adapter_as_it_trains(quant_type, tolerance):
    model = small_model("llama", 67, dim=64, attention_bias=True)
    model = quantize_model(model, quant_type, 32) if quant_type else model
    model = Lora(rank=3).attach(model, AdapterBase("base", False, ""), seed=0).eval()
    train_rows(model, {"embedding": ([5], torch.randn(1, 64))})
    assert CpuStep.suits(model)
    step = CpuStep(model)
    documents = torch.randint(67, (6, 12)).tolist()  # 6 tokens in a step, and then a tile of 30
    _, untrained = stepwise(model, step, documents, 4, [1, 5])
    for layer in lora_layers(model).values():
        layer.lora_B.data.normal_(std=0.05)
    found, expected = stepwise(model, step, documents, 4, [1, 5])
    assert (found - expected).norm() < tolerance * expected.norm()
    assert (untrained - expected).norm() > 0.3 * expected.norm()


@pytest.mark.parametrize(
    ("quant_type", "options", "tolerance"),
    [
        (
            "int4_rtn",
            {"group_size": 32},
            0.03,
        ),  # it rounds the inputs to 8 bits; test_cpu_matmul.py is exact
        ("int4_rtn", {"symmetric": False, "embeddings": "int8"}, 0.03),
        ("int8_dynamic", {}, 0.02),  # a last digit can move an input by a whole step
        ("int8_static", {}, 0.02),
    ],
    ids=str,
)
def test_the_cpu_step_computes_a_quantized_models_stored_grid(quant_type, options, tolerance):
    source, ids = small_model("llama", 75, dim=64, mlp_dim=128), torch.randint(75, (8, 40))
    model = quantize_model(source, quant_type, calibration_data=ids, **{"embeddings": True} | options)
    assert CpuStep.suits(model)
    # Over 64 tokens at once take the portable path, in fp32.
    documents = torch.randint(75, (4, 40)).tolist()
    found, expected = stepwise(model, CpuStep(model), documents, 30, [1, 4, 2])
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("options", [{"embeddings": True}, {"symmetric": False}], ids=str)
def test_the_int4_step_gives_many_sequences_what_it_gives_each_alone(options):
    model = quantize_model(small_model("llama", dim=64, num_layers=1), "int4_rtn", **options)
    documents = torch.randint(64, (35, 6)).tolist()
    with torch.inference_mode():
        step, batch = CpuStep(model), Batch.from_documents(documents)
        together = step(batch, [model.new_cache(6) for _ in documents], range(5, 6 * 35, 6))
        for logits, ids in zip(together, documents, strict=True):
            cache = model.new_cache(6)
            *_, alone = [step(Batch.from_documents([[token]]), [cache], [0]) for token in ids]
            assert (
                torch.dist(logits, alone[0]) < 0.005 * alone.norm()
            )  # a last digit can move a rounded input


def test_graphs_are_captured_once_for_each_shape(tokenizer, monkeypatch):
    captured = []
    monkeypatch.setattr(graphed_step, "capture", lambda compute, x, _: captured.append(len(x)) or compute)
    model = small_model("llama", len(tokenizer))
    engine = InferenceEngine(model, tokenizer, draft=small_model("llama", len(tokenizer)))
    prompts = [f"The cat number {number} went to the" for number in range(7)]
    expected = engine.generate(prompts, 12, seed=1)
    engine.target.fast_step = GraphedStep(model)
    assert engine.generate(prompts, 12, seed=1) == expected == engine.generate(prompts, 12, seed=1)
    assert 32 in captured and len(set(captured)) == len(captured)


def test_the_cpu_step_gives_the_same_logits_with_any_number_of_threads():
    model, documents = (
        quantize_model(small_model("llama", dim=64), "int4_rtn"),
        torch.randint(64, (2, 9)).tolist(),
    )
    alone, _ = stepwise(model, CpuStep(model), documents, 4, [1, 4])
    with patch.object(jit, "use_torch_threads", lambda: 3):  # more shares than there may be threads
        assert torch.equal(stepwise(model, CpuStep(model), documents, 4, [1, 4])[0], alone)


@pytest.mark.parametrize("quant_type", ["int4_rtn", "int8_dynamic"])
def test_a_number_that_is_not_finite_survives_the_rounding_of_inputs(quant_type):
    model = quantize_model(small_model("llama", dim=64), quant_type, embeddings=True)
    model.blocks[0].mlp_norm.weight[5] = torch.nan
    assert CpuStep(model)(Batch.from_documents([[1]]), [model.new_cache(1)], [0]).isnan().all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("quant_type", ["int4_rtn", "int8_dynamic", "fp8"])
def test_the_graphed_step_takes_quantized_models(quant_type, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(graphed_step, "capture", lambda compute, *_: compute)
    model = quantize_model(small_model("llama", dim=64), quant_type, embeddings=True).to(device)
    found, expected = stepwise(model, GraphedStep(model), torch.randint(64, (1, 8)).tolist(), 4, [1] * 4)
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_an_engine_follows_a_model_whose_weights_are_changed_or_replaced(tokenizer):
    model = small_model("llama", len(tokenizer))
    engine = InferenceEngine(model, tokenizer)
    for change in (
        (lambda: None),
        (lambda: model.norm.weight.data.neg_()),
        (lambda: model.bfloat16().float().norm.weight.data.neg_()),
    ):
        change()
        expected = model(torch.tensor([engine.encode("The")])).logits[0, -1].argmax()
        [generation] = engine.complete([Request(engine.encode("The"), 1, Sampling(temperature=0))])
        assert generation.token_ids == [expected]


def test_other_types_are_left_to_torch():
    model = small_model("llama", dim=64)
    assert not CpuStep.suits(quantize_model(model, "fp8")) and not CpuStep.suits(model.bfloat16())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [*VARIANTS, {"mlp": ["relu2", "geglu"]}, {"name": "nanochat"}], ids=str)
def test_the_graphed_step_gives_the_logits_of_a_full_pass(options, device, monkeypatch):
    if device == "cpu":  # which checks the fixed-shape arithmetic, without the graph
        monkeypatch.setattr(graphed_step, "capture", lambda compute, *_: compute)
    torch.set_float32_matmul_precision("highest")
    model = small_model(**{"name": "llama"} | options).to(device)
    found, expected = stepwise(
        model, GraphedStep(model), torch.randint(64, (3, 24)).tolist(), 12, [1, 4, 1, 1, 2]
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
