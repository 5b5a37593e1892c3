import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lmexp import InferenceEngine, save_model
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from tests.samples import small_model


def filtered_by_transformers(logits, temperature, top_p, top_k):
    scores = logits[None]
    for warper in [
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or len(logits)),
        TopPLogitsWarper(top_p),
    ]:
        scores = warper(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize(
    "settings",
    [(1.0, 1.0, 0), (0.7, 0.9, 50), (2.0, 0.95, 0), (0.3, 0.5, 0), (1.0, 1.0, 3), (1.0, 1e-6, 5000)],
)
def test_distribution_equals_that_of_transformers(settings):
    logits = 2 * torch.randn(1000)
    torch.testing.assert_close(
        Sampling(*settings).probabilities(logits), filtered_by_transformers(logits, *settings)
    )


@pytest.mark.parametrize("settings", [(1.0, 1.0, 0), (0.7, 0.9, 50)])
def test_the_penalty_and_min_p_are_those_of_transformers(settings):
    logits, sampling = 2 * torch.randn(1000), Sampling(*settings, repetition_penalty=1.3, min_p=0.05)
    seen = torch.cat([logits.topk(5).indices, torch.randint(1000, (200,))])
    penalized = RepetitionPenaltyLogitsProcessor(1.3)(seen[None], logits[None].clone())[0]
    expected = MinPLogitsWarper(0.05)(None, filtered_by_transformers(penalized, *settings).log()[None])[
        0
    ].softmax(0)
    torch.testing.assert_close(sampling.probabilities(sampling.penalized(logits, seen.tolist())), expected)


def test_the_penalty_counts_the_prompt_and_the_answer_with_a_draft_too(tokenizer):
    model = small_model("llama", len(tokenizer))
    save_model(model, tokenizer, "model")
    prompt = torch.tensor([tokenizer.encode("The cat")])
    ids = AutoModelForCausalLM.from_pretrained("model").generate(
        prompt, max_new_tokens=30, repetition_penalty=1.5
    )
    for draft in None, model, small_model("llama", len(tokenizer)):
        request = Request(prompt[0].tolist(), 30, Sampling(temperature=0, repetition_penalty=1.5))
        [generation] = InferenceEngine(model, tokenizer, draft=draft).complete([request])
        assert generation.token_ids == ids[0, prompt.shape[1] :].tolist()


def test_frequencies_match_the_filtered_distribution():
    logits, generator, sampling = torch.randn(30), torch.Generator().manual_seed(0), Sampling(0.8, 0.9, 12)
    counts = torch.tensor([sampling.choose(logits, generator) for _ in range(6000)]).bincount(minlength=30)
    right, wrong = (filtered_by_transformers(logits, t, 0.9, 12).double() for t in (0.8, 1.0))
    kept = right > 0
    assert not counts[~kept].any()
    assert chisquare(counts[kept], 6000 * right[kept] / right[kept].sum()).pvalue > 0.01
    assert chisquare(counts[kept], 6000 * wrong[kept] / wrong[kept].sum()).pvalue < 1e-4


@pytest.mark.parametrize("settings", [(-1, 1, 0), (1, 0, 0), (1, 1.1, 0), (1, 1, -1), (float("nan"), 1, 0)])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match="Sampling needs"):
        Sampling(*settings)
