"""From the answers to the keys of result.json, and to a table."""

from statistics import fmean
from typing import Any

from lmexp.evaluation.benchmarks.suite import Answer
from lmexp.evaluation.intervals import paired_difference, standard_error, with_interval
from lmexp.tracking import console

Answers = dict[str, list[Answer]]  # by benchmark


def benchmark_result(answers: Answers, baseline: Answers | None, seen: set[str] | None) -> dict[str, Any]:
    """`seen` has the questions that occur in the training data, if that was searched."""
    scores: dict[str, dict[str, Any]] = {}
    for name, own in answers.items():
        chances = [each.chance for each in own if each.chance is not None]
        scores[name] = _accuracies(own) | {
            "questions": len(own),
            "chance": fmean(chances) if len(chances) == len(own) else None,
            "in_training": None if seen is None else sum(each.question in seen for each in own),
        }
        if baseline:
            scores[name] |= {"baseline": _accuracies(baseline[name])} | _differences(own, baseline[name])
    return {"benchmarks": scores, "mean_accuracy": fmean(each["accuracy"] for each in scores.values())}


def _columns(answers: list[Answer]) -> dict[str, list[float]]:
    """By the ending of their keys."""
    normed = [each.correct_norm for each in answers if each.correct_norm is not None]
    return {"": [each.correct for each in answers], "_norm": normed if len(normed) == len(answers) else []}


def _accuracies(answers: list[Answer]) -> dict[str, Any]:
    scores = {}
    for ending, values in _columns(answers).items():
        scores[f"accuracy{ending}"] = fmean(values) if values else None
        scores[f"stderr{ending}"] = standard_error(values)
    return scores


def _differences(answers: list[Answer], baseline: list[Answer]) -> dict[str, Any]:
    theirs = _columns(baseline)
    return {
        f"difference{ending}": paired_difference(values, theirs[ending])
        for ending, values in _columns(answers).items()
        if values
    }


def benchmark_table(result: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    columns = ["benchmark", "questions", "accuracy ± stderr", "by length ± stderr", "chance"]
    rows = []
    for name, scores in result["benchmarks"].items():
        chance = scores["chance"] and f"{scores['chance']:.3f}"
        rows.append(
            [name, scores["questions"], _with_error(scores, ""), _with_error(scores, "_norm"), chance]
        )
        if "baseline" in scores:
            rows.append(
                ["  baseline", "", *(_with_error(scores["baseline"], each) for each in ("", "_norm")), ""]
            )
    return columns, rows


def show_benchmarks(result: dict[str, Any]) -> None:
    console.table("Benchmarks", *benchmark_table(result))
    compared = {
        name: scores["difference"] for name, scores in result["benchmarks"].items() if "difference" in scores
    }
    if compared:
        verdicts = {
            name: f"{with_interval(**each, sign='+')}: {_verdict(*each['interval'] or (0, 0))}"
            for name, each in compared.items()
        }
        console.facts("Accuracy minus the baseline's, with its 95% interval", verdicts)
    for name, scores in result["benchmarks"].items():
        if scores["in_training"]:
            console.warn(
                f"{scores['in_training']:,} of the {scores['questions']:,} questions of {name} occur in the "
                "training data, so its score may come from memory."
            )


def _with_error(scores: dict[str, Any], ending: str) -> str | None:
    accuracy, error = scores[f"accuracy{ending}"], scores[f"stderr{ending}"]
    return None if accuracy is None else f"{accuracy:.3f}" + ("" if error is None else f" ± {error:.3f}")


def _verdict(low: float, high: float) -> str:
    return "better" if low > 0 else "worse" if high < 0 else "these questions show no difference"
