"""int4_distill: what it gains, what it stores, and that a kill changes nothing."""

from pathlib import Path

import pytest
import torch

from lmexp import Int4Linear, load_model, quantize_model, save_model
from lmexp.quant import distill, quantizer
from lmexp.quant.journal import Journal
from lmexp.quant.own_text import own_text
from tests.samples import small_model


def kl(source, model, ids):
    log_p, log_q = (each(ids).logits.log_softmax(-1) for each in (source, model))
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("xonelm", {"symmetric": False}), ("llama", {"double_quant": True, "embeddings": True})],
    ids=str,
)
def test_tuning_brings_the_saved_model_closer_on_unseen_text(kind, options, tokenizer, monkeypatch):
    monkeypatch.setattr(distill, "STEP_TOKENS", 128)
    source = small_model(kind, len(tokenizer), dim=64)
    before = {name: each.clone() for name, each in source.state_dict().items()}
    seen, unseen = torch.randint(len(tokenizer), (2, 160, 32))
    tuned = quantize_model(source, "int4_distill", 32, seen, **options)
    save_model(tuned, tokenizer, "saved")
    saved = load_model("saved")
    assert torch.equal(saved(unseen).logits, tuned(unseen).logits)
    assert all(torch.equal(each, before[name]) for name, each in source.state_dict().items())

    monkeypatch.setattr(quantizer, "distill", lambda *arguments: None)
    untuned = quantize_model(source, "int4_distill", 32, seen, **options)
    assert kl(source, saved, unseen) < kl(source, untuned, unseen)
    one, other = (each.blocks[0].mlp.up_proj for each in (saved, untuned))
    assert one.has_kernel and torch.equal(one.unpack().values, other.unpack().values)


def test_a_tuned_layers_gradients_are_autograds():
    layer = distill.TunedLinear(Int4Linear.from_float(torch.nn.Linear(64, 70), 32, symmetric=False))
    x, start = torch.randn(5, 64, requires_grad=True), layer.start
    factors = torch.zeros_like(start.scales, requires_grad=True)
    weight = start.dequantize() * factors.exp().repeat_interleave(32, dim=1)
    found = torch.autograd.grad(layer(x).square().sum(), [x, layer.log_factors])
    expected = torch.autograd.grad((x @ weight.T + layer.bias).square().sum(), [x, factors])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", ["llama", "xonelm"])
def test_the_models_own_text_is_as_likely_as_its_entropy_says(kind):
    model = small_model(kind)
    ids = own_text(model, 40, 30, 0, Journal())
    log_p = model(ids).logits[:, :-1].log_softmax(-1)
    entropy, surprise = -(log_p.exp() * log_p).sum(-1).mean(), -log_p.gather(2, ids[:, 1:, None]).mean()
    assert ids.shape == (40, 30) and abs(surprise - entropy) < 0.1 < -log_p.mean() - entropy


def test_without_data_it_writes_its_own_and_continues_after_a_stop_at_any_part(
    script, tokenizer, text_file, monkeypatch
):
    save_model(small_model("llama", len(tokenizer), dim=64), tokenizer, "source")
    job = ["model.path=source", "quant=int4_distill", "calibration.samples=18", "calibration.seq_len=16"]
    job += ["eval_max_tokens=128", "seq_len=32"]
    assert (
        "that the model writes"
        in script("quantize", *job, "data.max_documents=4", "calibration.samples=1").out
    )
    job += [f"data.path={text_file}", "calibration.own_text=true"]
    monkeypatch.setattr(distill, "STEP_TOKENS", 128)
    monkeypatch.setattr(distill, "SAVE_SECONDS", 0)
    straight, write, written = script("quantize", *job), Journal.write, []

    def write_and_stop(self, part, tensors):
        write(self, part, tensors)
        written.append(part)
        raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "write", write_and_stop)
    outcomes = [script("quantize", *job, folder="stopped") for _ in range(8)]
    assert [each.code for each in outcomes] == [130] * 7 + [0] and "hydra.run.dir=stopped" in outcomes[0].out
    assert written == ["text-0", "text-16", "block-0", "block-1", "tuning", "tuning", "tuning"]
    weights = [Path(each.folder, "model/model.safetensors").read_bytes() for each in (straight, outcomes[-1])]
    assert weights[0] == weights[1] and outcomes[-1].result["worst_layers"] == straight.result["worst_layers"]
    assert not Path("stopped/journal").exists()


@pytest.mark.parametrize("embeddings", [False, True])
def test_a_model_in_half_precision_stays_so_and_its_norms_learn(embeddings, monkeypatch):
    monkeypatch.setattr(distill, "STEP_TOKENS", 32)
    source, ids = small_model("llama", dim=64).bfloat16(), torch.randint(50, (1, 32)).repeat(120, 1)
    tuned = quantize_model(source, "int4_distill", 32, ids, embeddings)
    assert {param.dtype for param in tuned.parameters()} == {torch.bfloat16}
    assert (tuned.norm.weight != source.norm.weight).float().mean() > 0.25
