"""All measures of a draft, the same for text and speech, as the keys of result.json."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from lmexp.checks import UserError
from lmexp.evaluation.drafts import speedup
from lmexp.evaluation.drafts.agreement import Comparison, Pair, agreement_interval, compare
from lmexp.evaluation.drafts.coherence import judge
from lmexp.evaluation.scorers import word_error_rate
from lmexp.inference.requests import Request
from lmexp.tracking import console

SIDE_BY_SIDE = 20  # positions
WORTHWHILE = 1.05  # a smaller gain is within the noise of timing


def assess(
    pair: Pair, cases: Sequence[tuple[str, Request]], draft_length: int | None, timing_seconds: float
) -> dict[str, Any]:
    """`cases` are named requests that fit the pair. A `draft_length` of None times the best one."""
    requests = [request for _, request in cases]
    # A model's first steps are slow: pages are touched and kernels chosen.
    pair.speculating(1).complete([replace(requests[0], max_new_tokens=4)])
    comparisons = [compare(pair, request) for request in console.track(requests, "Comparing", len(requests))]

    longest = max(speedup.LONGEST_DRAFT, draft_length or 0)
    predictions = speedup.predict(pair, requests, comparisons, longest, timing_seconds)
    best = max(predictions, key=lambda prediction: prediction.speedup)
    if draft_length and draft_length > len(predictions):
        raise UserError(f"task.draft_length: these models and prompts allow at most {len(predictions)}.")
    chosen = predictions[draft_length - 1] if draft_length else best
    measured = speedup.measure(pair, requests, chosen.draft_length, timing_seconds)

    speech = requests[0].audio is not None
    return {
        **_quality(comparisons, speech),
        "agreement_interval": agreement_interval([each.matches for each in comparisons]),
        "identical_fraction": statistics.fmean(each.identical for each in comparisons),
        "layers": {"target": pair.target.layers, "draft": pair.draft.layers},
        "acceptance_rate": measured.acceptance_rate,
        "best_draft_length": best.draft_length,
        "draft_length": chosen.draft_length,
        "predicted_speedup": chosen.speedup,
        "measured_speedup": measured.speedup,
        "tokens_per_second": measured.tokens_per_second,
        "speculative_tokens_per_second": measured.speculative_tokens_per_second,
        "speculation_exact": None if requests[0].sampling.temperature else measured.same_tokens,
        "recommended": measured.speedup >= WORTHWHILE,
        "predictions": [asdict(prediction) for prediction in predictions],
        "cases": [
            _case(pair, name, each, speech) for (name, _), each in zip(cases, comparisons, strict=True)
        ],
    }


def _quality(comparisons: Sequence[Comparison], speech: bool) -> dict[str, Any]:
    matches = [match for each in comparisons for match in each.matches]
    quality = {"top1_agreement": statistics.fmean(matches), "positions": len(matches)}
    if speech:
        transcripts = [(each.target.generation.text, each.draft.generation.text) for each in comparisons]
        quality["word_error_rate"] = word_error_rate(transcripts)
    coherence = judge(comparisons)
    return quality | {"coherent": not coherence["faults"], "coherence": coherence}


def _case(pair: Pair, name: str, comparison: Comparison, speech: bool) -> dict[str, Any]:
    def spelled(token: int) -> str:
        return pair.vocabulary.decode([token], skip_special_tokens=False)

    choices = list(zip(comparison.target_choices, comparison.draft_choices, strict=True))[:SIDE_BY_SIDE]
    return {
        "input": name,
        "target": comparison.target.generation.as_result() | {"seconds": comparison.target.seconds},
        "draft": comparison.draft.generation.as_result() | {"seconds": comparison.draft.seconds},
        "identical": comparison.identical,
        **_quality([comparison], speech),
        "first_positions": [
            {"target": spelled(ours), "draft": spelled(theirs), "agree": ours == theirs}
            for ours, theirs in choices
        ],
    }
