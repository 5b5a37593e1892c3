"""The report on a draft, the same for text and speech: as the keys of result.json, and on the terminal."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from lmexp.checks import UserError
from lmexp.data.examples import shortened
from lmexp.evaluation.drafts import speedup
from lmexp.evaluation.drafts.agreement import (
    Comparison,
    Pair,
    Timed,
    agreement_interval,
    compare,
    word_error_rate,
)
from lmexp.evaluation.drafts.coherence import Measures, judge
from lmexp.inference.requests import Request
from lmexp.tracking import console
from lmexp.tracking.run import Run

SIDE_BY_SIDE = 20  # positions
SHOWN_CASES = 8  # on the terminal, in full
WORTHWHILE = 1.05  # a smaller gain is within the noise of timing
ROLES = ("target", "draft")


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
    matches, coherence = [match for each in comparisons for match in each.matches], judge(comparisons)
    transcripts = [(each.target.generation.text, each.draft.generation.text) for each in comparisons]
    return {
        "top1_agreement": statistics.fmean(matches),
        "positions": len(matches),
        **({"word_error_rate": word_error_rate(transcripts)} if speech else {}),
        "coherent": not coherence.faults,
        "coherence": {
            "target": coherence.target._asdict(),
            "draft": coherence.draft._asdict(),
            "faults": coherence.faults,
        },
    }


def _case(pair: Pair, name: str, comparison: Comparison, speech: bool) -> dict[str, Any]:
    def output(run: Timed) -> dict[str, Any]:
        said = {key: getattr(run.generation, key) for key in ("text", "token_ids", "finish_reason")}
        return said | {"seconds": run.seconds}

    def spelled(token: int) -> str:
        return pair.vocabulary.decode([token], skip_special_tokens=False)

    choices = list(zip(comparison.target_choices, comparison.draft_choices, strict=True))[:SIDE_BY_SIDE]
    return {
        "input": name,
        "target": output(comparison.target),
        "draft": output(comparison.draft),
        "identical": comparison.identical,
        **_quality([comparison], speech),
        "first_positions": [
            {"target": spelled(ours), "draft": spelled(theirs), "agree": ours == theirs}
            for ours, theirs in choices
        ],
    }


def show(report: dict[str, Any], run: Run) -> None:
    cases, speech = report["cases"], "word_error_rate" in report
    for case in cases[:SHOWN_CASES]:
        _show_outputs(case, report["layers"])
    if len(cases) > SHOWN_CASES:
        console.say(f"\nThe other {len(cases) - SHOWN_CASES} outputs are in result.json.", "dim")
    _show_positions(min(cases, key=lambda case: case["top1_agreement"]))

    keys = ["positions", "top1_agreement", "identical", "coherent", *(["word_error_rate"] if speech else [])]
    rows = [[_one_line(case["input"], 50), *(case[key] for key in keys)] for case in cases]
    console.table("By clip" if speech else "By prompt", ["input", *keys], rows)
    outputs = [(role, key) for role in ROLES for key in ("text", "seconds")]
    run.wandb.table(
        "draft/cases",
        ["input", *keys, *map("_".join, outputs)],
        [
            [case["input"], *(case[key] for key in keys), *(case[r][key] for r, key in outputs)]
            for case in cases
        ],
        None,
    )
    coherence = [[role, *report["coherence"][role].values()] for role in ROLES]
    console.table("Each model's own text, with the target's perplexity", ["", *Measures._fields], coherence)
    predictions = [list(row.values()) for row in report["predictions"]]
    columns = list(report["predictions"][0])
    console.table("Predicted, with costs in the target's one-token steps", columns, predictions)
    run.wandb.table("draft/predictions", columns, predictions, None)
    _show_verdict(report)


def _show_outputs(case: dict[str, Any], layers: dict[str, int]) -> None:
    console.say(f"\n{_one_line(case['input'], 200)}", "bold")
    for role in ROLES:
        output = case[role]
        figures = f"{layers[role]} layers, {len(output['token_ids'])} tokens, {output['seconds']:.2f} s"
        text = "(identical)" if role == "draft" and case["identical"] else output["text"].replace("\n", "↵")
        console.say_parts([(f"  {role:<6} ({figures}) ", "dim"), (text, "")])


def _show_positions(case: dict[str, Any]) -> None:
    rows = [
        [number, repr(position["target"]), repr(position["draft"]), "" if position["agree"] else "≠"]
        for number, position in enumerate(case["first_positions"], start=1)
    ]
    title = f"Each model's choice after the target's tokens, for: {_one_line(case['input'], 50)}"
    console.table(title, ["position", *ROLES, "differs"], rows)


def _show_verdict(report: dict[str, Any]) -> None:
    low, high = report["agreement_interval"]
    faults, gain = report["coherence"]["faults"], report["measured_speedup"]
    speeds = f"{report['tokens_per_second']:,.1f} → {report['speculative_tokens_per_second']:,.1f} tokens/s"
    facts = {
        "top-1 agreement": f"{report['top1_agreement']:.4f} (95%: {low:.3f} to {high:.3f}) "
        f"over {report['positions']:,} positions",
        "identical outputs": f"{sum(case['identical'] for case in report['cases'])} of {len(report['cases'])}",
        **({"word error rate": report["word_error_rate"]} if "word_error_rate" in report else {}),
        "the draft's text": f"incoherent: {', '.join(faults)}" if faults else "coherent",
        "acceptance rate": report["acceptance_rate"],
        "best draft length": report["best_draft_length"],
        "speed-up": f"{report['predicted_speedup']:.2f}× predicted, {gain:.2f}× measured ({speeds}) "
        f"at a length of {report['draft_length']}",
    }
    console.facts("The draft", facts)
    if report["speculation_exact"] is False:
        console.warn("Speculation changed a greedy output. Rounding can turn a near tie, mostly below fp32.")
    if report["recommended"]:
        console.say(f"\nUse this draft here: decoding is {gain:.2f}× as fast with it.", "bold green")
    else:
        console.say(f"\nDo not use this draft here: decoding is {gain:.2f}× as fast with it.", "bold red")


def _one_line(text: str, limit: int) -> str:
    return shortened(" ".join(text.split()), limit)
