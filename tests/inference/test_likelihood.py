import random

import pytest
import torch

from lmexp import InferenceEngine, UserError, load_model, quantize_model
from lmexp.inference import likelihood
from lmexp.inference.likelihood import Pair, encode_pair, log_likelihoods
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from tests.other_architectures import FAMILIES, checkpoint
from tests.samples import small_model

KINDS = ["llama", "windowed", "int8", "xonelm", "xonelm without a window", "gpt2", "gemma3_text", "lfm2"]


def model_of(kind, tokenizer):
    if kind in FAMILIES:
        checkpoint(kind, tokenizer)
        return load_model("theirs")
    if kind.startswith("xonelm"):
        return small_model("xonelm", 320, use_window=kind == "xonelm")
    model = small_model("llama", 320, dim=64, windows=[5, None] if kind == "windowed" else None)
    return quantize_model(model, "int8_dynamic") if kind == "int8" else model


@torch.no_grad()
def one_by_one(model, pair):
    logits = model(torch.tensor([pair.inputs])).logits[0, len(pair.context) - 1 :]
    log_prob = logits.log_softmax(1)[range(len(logits)), pair.continuation].sum().item()
    return log_prob, tuple(logits.argmax(1).tolist()) == pair.continuation


@pytest.mark.parametrize("kind", KINDS)
def test_each_pair_gets_what_it_gets_alone(kind, tokenizer, monkeypatch):
    monkeypatch.setitem(likelihood.PASS_TOKENS, "cpu", 60)
    monkeypatch.setattr(likelihood, "SHORTEST_CACHED_IF_SHARED", 40)
    model, pick, pairs = model_of(kind, tokenizer), random.Random(0), []
    for length in 1, 2, 9, 9, 33, 41:
        context = (7, *pick.choices(range(3), k=length - 1))  # so few ids that contexts start alike too
        pairs += [Pair(context, tuple(pick.choices(range(3), k=pick.randint(1, 10)))) for _ in range(3)]
        pairs += [Pair(context, (model(torch.tensor([context])).logits[0, -1].argmax().item(),)), pairs[-1]]
    pick.shuffle(pairs)
    found, expected = log_likelihoods(model, pairs), [one_by_one(model, pair) for pair in pairs]
    tolerance = 0.2 if kind == "int8" else 1e-3
    assert [each.log_prob for each in found] == pytest.approx([each[0] for each in expected], abs=tolerance)
    assert [each.is_greedy for each in found] == [each[1] for each in expected]
    assert {each.is_greedy for each in found} == {True, False}


@pytest.mark.parametrize("kind", ["llama", "xonelm", "gpt2", "gemma3_text"])
def test_a_context_is_read_once_and_only_continuations_get_logits(kind, tokenizer):
    model, rows = model_of(kind, tokenizer), {"mlp": 0, "head": 0}
    assert getattr(model, "can_join_caches", True)  # its check runs the model too
    for name, layer in ("mlp", model.blocks[0].mlp), ("head", model.head):
        layer.register_forward_hook(
            lambda _, given, __, name=name: rows.update({name: rows[name] + given[0][..., 0].numel()})
        )
    log_likelihoods(model, [Pair(tuple(range(50)), (first, 1, 2)) for first in range(4)])
    assert rows["head"] == 4 * 3 and 50 + 4 * 2 <= rows["mlp"] <= 49 + 4 * 3


def test_texts_are_split_as_in_lm_eval(tokenizer):
    pair = encode_pair(tokenizer, "The cat went ", "to the river")
    assert pair == encode_pair(tokenizer, "The cat went", " to the river")
    assert [*pair.context, *pair.continuation] == tokenizer.encode("The cat went to the river")
    assert encode_pair(tokenizer, "", "The").context == (tokenizer.start_id,)
    assert tokenizer.decode(encode_pair(tokenizer, "to th", "e").continuation) == "e"


def test_a_long_context_loses_its_start_with_a_warning(tokenizer, capsys):
    model = small_model("llama", 320, max_positions=8)
    [found] = log_likelihoods(model, [Pair(tuple(range(20)), (3, 4))])
    assert found.log_prob == pytest.approx(one_by_one(model, Pair(tuple(range(13, 20)), (3, 4)))[0], abs=1e-4)
    assert "1 of 1 texts are longer than the model's context of 8" in capsys.readouterr().err

    engine = InferenceEngine(model, tokenizer)
    assert engine.log_likelihood([("a", "")]) == [(0, True)] and engine.log_likelihood([]) == []
    with pytest.raises(UserError, match="more than the model's context"):
        engine.log_likelihood([("a", " 1 2 3 4 5 6 7 8 9")])
    with pytest.raises(UserError, match="a list of pairs"):
        engine.log_likelihood(("ab", "cd"))
    assert len(engine.log_likelihood(zip("ab", "cd", strict=True))) == 2


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "int8"])
def test_a_kept_prefix_changes_no_answer(kind, tokenizer):
    engine, pick = InferenceEngine(model_of(kind, tokenizer), tokenizer), random.Random(0)
    batch, said, reused = engine.new_batch(prefixes=True), [], []
    for dropped in 0, 0, 1, 3, 20, 0:  # a template may rewrite the end of the conversation
        prompt = said[: max(len(said) - dropped, 0)] + pick.choices(range(1, 320), k=9)
        request = Request(prompt, 6, Sampling(temperature=0))
        sequence = batch.add(request)
        while len(batch):
            list(batch.step())
        assert [sequence.generation] == engine.complete([request])
        reused.append((sequence.generation.reused, len(said)))
        said = sequence.tokens
    assert all(count == length - 1 for count, length in (reused[1], reused[5]))
