"""A draft's assessment on the terminal and in wandb."""

from typing import Any

from lmexp.data.examples import shortened
from lmexp.evaluation.drafts.coherence import Measures
from lmexp.tracking import console
from lmexp.tracking.run import Run

SHOWN_CASES = 8  # on the terminal, in full
ROLES = ("target", "draft")


def show(report: dict[str, Any], run: Run) -> None:
    cases, speech = report["cases"], "word_error_rate" in report
    for case in cases[:SHOWN_CASES]:
        _show_outputs(case, report["layers"])
    if len(cases) > SHOWN_CASES:
        console.say(f"\nThe other {len(cases) - SHOWN_CASES} outputs are in result.json.", "dim")
    _show_positions(min(cases, key=lambda case: case["top1_agreement"]))

    keys = ["positions", "top1_agreement", "identical", "coherent"]
    if speech:
        keys.append("word_error_rate")
    rows = [[_one_line(case["input"], 50), *(case[key] for key in keys)] for case in cases]
    console.table("By clip" if speech else "By prompt", ["input", *keys], rows)
    outputs = [(role, key) for role in ROLES for key in ("text", "seconds")]
    rows = [[case[key] for key in ("input", *keys)] + [case[r][key] for r, key in outputs] for case in cases]
    run.wandb.table("draft/cases", ["input", *keys, *map("_".join, outputs)], rows, None)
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
