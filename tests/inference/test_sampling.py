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
from lmexp.inference.penalties import Place, adjusted
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling, choose, probabilities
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


SETTINGS = [(1.0, 1.0, 0), (0.7, 0.9, 50), (2.0, 0.95, 0), (0.3, 0.5, 0), (1.0, 1.0, 3), (1.0, 1e-6, 5000)]


def test_each_rows_distribution_equals_that_of_transformers():
    logits = 2 * torch.randn(len(SETTINGS), 1000)
    expected = [filtered_by_transformers(row, *each) for row, each in zip(logits, SETTINGS, strict=True)]
    found = probabilities(logits, [Sampling(*each) for each in SETTINGS])
    torch.testing.assert_close(found, torch.stack(expected))


def test_a_token_is_where_one_random_number_falls_in_the_cumulative_distribution():
    samplings = [Sampling(*each) for each in [*SETTINGS, (0, 1, 0)] * 10]
    logits, expected = 2 * torch.randn(len(samplings), 1000), []
    for seed, probs in enumerate(probabilities(logits, samplings).double()):
        point = torch.rand((), generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
        expected.append(int((probs.cumsum(0) <= point).sum()))
    assert choose(logits, samplings, [torch.Generator().manual_seed(seed) for seed in range(70)]) == expected


def test_the_bias_and_the_two_penalties_follow_openais_formula():
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=2, logit_bias=((0, 7), (1, -1)))
    logits = torch.zeros(2, 5)
    found = adjusted(logits, [Place(Sampling(), [4], [1]), Place(sampling, [4], [1, 2, 2, 2])])
    assert found.tolist() == [[0] * 5, [7, -3.5, -3.5, 0, 0]] and not logits.any()


@pytest.mark.parametrize("settings", [(1.0, 1.0, 0), (0.7, 0.9, 50)])
def test_the_penalty_and_min_p_are_those_of_transformers(settings):
    logits, sampling = 2 * torch.randn(1000), Sampling(*settings, repetition_penalty=1.3, min_p=0.05)
    seen = torch.cat([logits.topk(5).indices, torch.randint(1000, (200,))])
    penalized = RepetitionPenaltyLogitsProcessor(1.3)(seen[None], logits[None].clone())[0]
    expected = MinPLogitsWarper(0.05)(None, filtered_by_transformers(penalized, *settings).log()[None])[
        0
    ].softmax(0)
    place = Place(sampling, seen[:100].tolist(), seen[100:].tolist())
    torch.testing.assert_close(probabilities(adjusted(logits[None], [place]), [sampling])[0], expected)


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
    counts = torch.tensor(choose(logits.expand(6000, -1), [sampling] * 6000, [generator] * 6000)).bincount(
        minlength=30
    )
    right, wrong = (filtered_by_transformers(logits, t, 0.9, 12).double() for t in (0.8, 1.0))
    kept = right > 0
    assert not counts[~kept].any()
    assert chisquare(counts[kept], 6000 * right[kept] / right[kept].sum()).pvalue > 0.01
    assert chisquare(counts[kept], 6000 * wrong[kept] / wrong[kept].sum()).pvalue < 1e-4


@pytest.mark.parametrize("settings", [(-1, 1, 0), (1, 0, 0), (1, 1.1, 0), (1, 1, -1), (float("nan"), 1, 0)])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match="Sampling needs"):
        Sampling(*settings)
