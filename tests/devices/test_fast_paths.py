"""Each fast path is made to raise, and to be wrong. The job then gives the plain twin's result, and says so."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lmexp import load_model, quantize_model, save_model
from lmexp.inference.fast_steps import graphed_step
from lmexp.kernels import attention, matmul, packed, tiled_attention
from lmexp.kernels.cpu import decode
from lmexp.kernels.cpu import luminav as luminav_cpu
from lmexp.kernels.fast_path import FastPath
from tests.samples import small_model

FAULTS = ("raises", "is wrong")


def fast_paths():
    modules = [module for name, module in sys.modules.items() if name.startswith("lmexp.")]
    return {each for module in modules for each in vars(module).values() if type(each) is FastPath}


PATHS = fast_paths()


def broken(function, fault):
    def replacement(*arguments, **options):
        if fault == "raises":
            raise RuntimeError("no kernel image is available")
        result = function(*arguments, **options)
        return result + 1 + result.flip(-1) if torch.is_tensor(result) else result

    return replacement


@pytest.fixture(autouse=True)
def forget_verdicts():
    def forget():
        for path in fast_paths():
            path.obstacles.clear()

    forget()
    yield forget
    forget()


def assert_said_once(text, name):
    assert text.count("Warning:") == text.count(f"{name} failed its check") == 1, text


def break_luminav(monkeypatch, fault):
    real = luminav_cpu.fused_updates
    monkeypatch.setattr(
        luminav_cpu, "fused_updates", broken(lambda updates: real(updates) and real(updates), fault)
    )


def break_adamw(monkeypatch, fault):
    real = torch._fused_adamw_
    twice = broken(lambda *arguments, **options: [real(*arguments, **options) for _ in range(2)], fault)
    monkeypatch.setattr(torch, "_fused_adamw_", twice)


def break_onednn(monkeypatch, fault):
    monkeypatch.setattr(matmul, "_prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "has_avx512", lambda: True)
    monkeypatch.setattr(matmul, "_onednn", broken(lambda x, weight: x @ weight.T, fault))


def break_compiling(monkeypatch, fault):
    monkeypatch.setattr(torch, "compile", lambda function, **options: broken(function, fault))


def break_tiles(monkeypatch, fault):
    monkeypatch.setattr(tiled_attention, "_joined", broken(tiled_attention._joined, fault))


def break_packed_attention(monkeypatch, fault):
    monkeypatch.setattr(tiled_attention.TILED_ATTENTION, "is_avoided", True)
    monkeypatch.setattr(attention, "_check_flash", lambda *case: None)
    monkeypatch.setattr(
        attention, "packed_attention", broken(lambda query, key, value, **_: query + key + value, fault)
    )


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("name", "spoil", "settings"),
    [
        ("LuminaV's fused step", break_luminav, ["optimizer=luminav"]),
        ("Fused AdamW", break_adamw, []),
        ("oneDNN's matmul", break_onednn, []),
        ("torch.compile", break_compiling, ["compile=true"]),
        ("Tiled attention", break_tiles, []),
        ("Tiled attention", break_tiles, ["model=xonelm"]),
        ("Flash attention over packed documents", break_packed_attention, []),
    ],
)
def test_training_takes_the_twin(name, spoil, settings, fault, script, quick, monkeypatch, forget_verdicts):
    if "model=xonelm" not in settings:  # Llama would warn of XoneLM's sizes
        quick = [word for word in quick if not word.startswith(("size.kv_latent", "size.hub", "size.chunk"))]
    sound = script("train", *quick, *(word for word in settings if word != "compile=true"))
    forget_verdicts()
    spoil(monkeypatch, fault)
    spoiled = script("train", *quick, *settings)
    assert spoiled.result["val_loss"] == pytest.approx(sound.result["val_loss"], rel=1e-5) and not sound.err
    assert_said_once(spoiled.err, name)


def test_a_run_continues_on_a_machine_where_its_kernel_fails(script, quick, monkeypatch, forget_verdicts):
    first, second = (script("train", *quick) for _ in range(2))
    expected = script("train", f"resume={first.folder}", "max_steps=4", folder=first.folder)
    forget_verdicts()
    break_adamw(monkeypatch, "raises")
    found = script("train", f"resume={second.folder}", "max_steps=4", folder=second.folder)
    assert found.result["val_loss"] == pytest.approx(expected.result["val_loss"], rel=1e-5)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("name", "owner", "function", "quant_type"),
    [
        ("The int4 kernel", torch, "_weight_int4pack_mm_for_cpu", "int4_rtn"),
        ("The kernel for int8 weights", torch, "_weight_int8pack_mm", "int8_dynamic"),
        ("The int8 kernel", packed, "_cpu_int8_matmul", "int8_dynamic"),
    ],
)
def test_a_quantized_model_takes_the_twin(
    name, owner, function, quant_type, fault, tokenizer, monkeypatch, capsys, forget_verdicts
):
    save_model(quantize_model(small_model("llama", len(tokenizer), dim=64), quant_type), tokenizer, "model")
    ids = torch.arange(6)[None]
    expected = load_model("model")(ids).logits
    forget_verdicts()
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: name == "The int8 kernel")
    monkeypatch.setattr(owner, function, broken(getattr(owner, function), fault))
    assert (load_model("model")(ids).logits - expected).norm() < 0.05 * expected.norm()
    assert_said_once(capsys.readouterr().err, name)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("step", ["cpu", "graphed"])
def test_decoding_takes_the_twin(step, fault, script, trained, monkeypatch, forget_verdicts):
    job = ["task=generate", f"model.path={trained('llama')}", "task.temperature=0", "task.max_new_tokens=12"]
    expected = script("evaluate", *job).result["generations"]
    forget_verdicts()
    if step == "cpu":
        real = decode.run
        monkeypatch.setattr(decode, "run", broken(lambda steps, *rest: real(steps[:-1], *rest), fault))
    else:
        monkeypatch.setattr(graphed_step.GraphedStep, "suits", staticmethod(lambda model: True))
        monkeypatch.setattr(graphed_step, "capture", lambda compute, example: broken(compute, fault))
    spoiled = script("evaluate", *job)
    assert spoiled.result["generations"] == expected
    assert_said_once(spoiled.err, "Llama's decoding step")


@pytest.mark.parametrize("fault", [None, *FAULTS])
@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_attention_on_an_accelerator_takes_the_twin_and_has_no_stride_of_zero(
    name, fault, monkeypatch, capsys
):
    model, ids, real = small_model(name), torch.randint(64, (3, 21)), F.scaled_dot_product_attention
    expected = model(ids).logits

    def kernel(query, key, value, *arguments, **options):
        assert 0 not in key.stride() + value.stride()
        return real(query, key, value, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", broken(kernel, fault) if fault else kernel)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert capsys.readouterr().err.count("Fused attention failed its check") == bool(fault) * (
        1 if name == "llama" else 2
    )


def test_a_trial_disturbs_neither_random_numbers_nor_a_checkpointed_block():
    def block(x):
        assert attention.FUSED_ATTENTION.works(x.device, x.dtype, 8)
        return (x * x).sum()

    x, state = torch.ones(3, requires_grad=True), torch.get_rng_state()
    checkpoint(block, x, use_reentrant=False).backward()
    assert x.grad.tolist() == [2, 2, 2] and torch.equal(torch.get_rng_state(), state)


def test_the_doctor_names_every_fast_path_and_its_obstacle(script, monkeypatch):
    break_compiling(monkeypatch, "raises")
    monkeypatch.setenv("HF_TOKEN", "hf_" + "madeup" * 6)
    outcome = script("evaluate", "task=doctor", "task.network=false", "hardware=cpu", folder=False)
    lines = {" ".join(line.split()) for line in outcome.out.splitlines()}
    assert outcome.code == 0 and "madeup" not in outcome.out and f"torch {torch.__version__}" in lines
    assert all(any(line.startswith(path.name) for line in lines) for path in PATHS) and len(PATHS) >= 10
    assert "LuminaV's fused step works" in lines and "no kernel image" in outcome.out
    assert "Flash attention over packed documents not used: it needs an NVIDIA GPU from Ampere on" in lines
