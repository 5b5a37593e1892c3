import math
import random
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest

from lmexp.evaluation.drafts import agreement, speedup
from lmexp.evaluation.drafts.agreement import Comparison, Pair, Timed, agreement_interval, compare
from lmexp.evaluation.drafts.coherence import judge
from lmexp.evaluation.scorers import word_error_rate
from lmexp.inference.decoder import TextDecoder
from lmexp.inference.requests import Generation, Request
from lmexp.inference.sampling import Sampling
from tests.samples import small_model


@pytest.mark.parametrize("names", [("llama", "xonelm"), ("xonelm", "llama")])
def test_a_comparison_is_what_full_forward_passes_give(names, tokenizer, monkeypatch):
    monkeypatch.setattr(agreement, "FORCED_TOKENS", 7)
    target, draft, prompt = small_model(names[0], 320), small_model(names[1], 320), [3, 50, 7]
    pair = Pair(TextDecoder(target, tokenizer), TextDecoder(draft, tokenizer, "draft"), tokenizer)
    found = compare(pair, Request(prompt, 20, Sampling(2.0, 1.0, 0)))

    @torch.no_grad()
    def logits(model, tokens):
        return model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]

    tokens, drafted = found.target.generation.token_ids, found.draft.generation.token_ids
    assert found.target_choices == tokens and logits(draft, drafted).argmax(1).tolist() == drafted
    assert found.draft_choices == logits(draft, tokens).argmax(1).tolist()
    p, q = ((logits(model, tokens) / 2).softmax(1) for model in (target, draft))
    assert found.overlaps == pytest.approx((1 - (p - q).abs().sum(1) / 2).tolist(), abs=1e-5)
    for loss, text in ((found.target_loss, tokens), (found.draft_loss, drafted)):
        assert loss == pytest.approx(
            F.cross_entropy(logits(target, text), torch.tensor(text)).item() * len(text), 1e-4
        )


@pytest.mark.parametrize(("hits", "count"), [(0, 9), (1, 1), (7, 20), (64, 64)])
def test_the_interval_of_one_prompt_is_wilsons(hits, count):
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert agreement_interval([[True] * hits + [False] * (count - hits)]) == pytest.approx(expected, abs=1e-6)


def test_the_interval_covers_the_truth_when_prompts_differ():
    random_numbers, covered, covered_if_pooled = np.random.default_rng(0), 0, 0
    for _ in range(400):
        groups = [(random_numbers.random(64) < rate).tolist() for rate in random_numbers.beta(7, 3, 16)]
        low, high = agreement_interval(groups)
        covered += low <= 0.7 <= high
        low, high = agreement_interval([[match for group in groups for match in group]])
        covered_if_pooled += low <= 0.7 <= high
    assert 0.9 < covered / 400 < 0.99 and covered_if_pooled / 400 < 0.75


def test_word_error_rate_is_the_edit_distance_for_each_reference_word():
    @cache
    def distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(distance(a[1:], b[1:]) + (a[0] != b[0]), distance(a[1:], b) + 1, distance(a, b[1:]) + 1)

    pick = random.Random(0)
    for _ in range(200):
        a, b = (tuple(pick.choices("xyz", k=pick.randint(least, 7))) for least in (1, 0))
        assert word_error_rate([(" ".join(a), " ".join(b))]) == distance(a, b) / len(a)
    assert word_error_rate([(" He hoped, then.", "he hoped then"), ("Yes", "No no")]) == 2 / 4
    assert word_error_rate([("", "")]) == 0


def comparison_of(text, tokens, loss):
    """Against a target that says 12 different words with a loss of 0.5, out of 1,000."""
    target = Timed(Generation("The fox went home. " * 3, list(range(12))), 1, 0)
    draft = Timed(Generation(text, tokens), 1, 0)
    return Comparison(target, draft, [], [], [], 0.5 * 12, loss * len(tokens), math.log(1000))


@pytest.mark.parametrize(
    ("text", "tokens", "loss", "faults"),
    [
        ("A hen sang a song.", list(range(9)), 1.5, []),
        ("लोमड़ी घर गई", list(range(9)), 1.5, []),
        ("the the the", [4] * 12, 0.5, ["it repeats itself"]),
        ("#1 (%) 77 a", list(range(9)), 1.5, ["it has few letters"]),
        ("", [0], 1.5, ["it has few letters"]),
        ("song hen a of", list(range(9)), 4.0, ["the target finds it unlikely"]),
        ("song hen a of", list(range(9)), math.inf, ["the target finds it unlikely"]),
    ],
)
def test_each_measure_of_coherence_catches_its_own_fault(text, tokens, loss, faults):
    assert judge([comparison_of(text, tokens, loss)])["faults"] == faults


@pytest.mark.parametrize("length", [1, 4])
def test_on_a_clock_of_known_costs_the_prediction_is_the_closed_form_and_is_met(
    length, tokenizer, monkeypatch
):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    class Clocked(TextDecoder):
        def read(self, tokens, caches, wanted):
            now[0] += (0.9 + 0.1 * len(tokens[0])) * (0.2 if self.role == "draft" else 1)
            return super().read(tokens, caches, wanted)

    target, draft = small_model("llama", 320), small_model("llama", 320)
    draft.load_state_dict({name: w + 0.007 * torch.randn_like(w) for name, w in target.state_dict().items()})
    pair = Pair(Clocked(target, tokenizer), Clocked(draft, tokenizer, "draft"), tokenizer)
    requests = [Request(list(range(start, start + 100)), 60, Sampling(0)) for start in (1, 60, 120, 180)]
    comparisons = [compare(pair, request) for request in requests]
    prediction = speedup.predict(pair, requests, comparisons, 4, 0)[length - 1]
    a = prediction.acceptance_rate
    assert 0.6 < a < 0.95
    assert (prediction.draft_step, prediction.verify_step) == pytest.approx((0.2, 1 + 0.1 * length))
    assert prediction.decoding_speedup == pytest.approx(
        (1 - a ** (length + 1)) / (1 - a) / (1 + 0.3 * length)
    )
    measured = speedup.measure(pair, requests, length, 0)
    assert prediction.speedup < 0.97 * prediction.decoding_speedup
    assert measured.speedup == pytest.approx(prediction.speedup, rel=0.08) and measured.same_tokens
    assert measured.acceptance_rate == pytest.approx(a)
