"""From the answers to the keys of result.json, and to a table."""

from collections.abc import Iterator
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
            scores[name]["baseline"] = _accuracies(baseline[name])
            for ending, values in _columns(own).items():
                if values:
                    theirs = _columns(baseline[name])[ending]
                    scores[name][f"difference{ending}"] = paired_difference(values, theirs)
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


def benchmark_table(result: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    columns = ["benchmark", "questions", "accuracy ± stderr", "by length ± stderr", "chance"]
    rows = []
    for name, scores in result["benchmarks"].items():
        chance = None if scores["chance"] is None else f"{scores['chance']:.3f}"
        rows.append([name, scores["questions"], *_accuracy_cells(scores), chance])
        if "baseline" in scores:
            rows.append(["  baseline", "", *_accuracy_cells(scores["baseline"]), ""])
    return columns, rows


def show_benchmarks(result: dict[str, Any]) -> None:
    console.table("Benchmarks", *benchmark_table(result))
    benchmarks = result["benchmarks"].items()
    verdicts = {name: _verdict(**each["difference"]) for name, each in benchmarks if "difference" in each}
    if verdicts:
        console.facts("Accuracy minus the baseline's, with its 95% interval", verdicts)
    for name, scores in benchmarks:
        if scores["in_training"]:
            console.warn(
                f"{scores['in_training']:,} of the {scores['questions']:,} questions of {name} occur in the "
                "training data, so its score may come from memory."
            )


def _accuracy_cells(scores: dict[str, Any]) -> Iterator[str | None]:
    for ending in ("", "_norm"):
        numbers = scores[f"accuracy{ending}"], scores[f"stderr{ending}"]
        yield " ± ".join(f"{number:.3f}" for number in numbers if number is not None) or None


def _verdict(mean: float, interval: list[float] | None) -> str:
    verdict = "these questions show no difference"
    if interval and interval[0] > 0:
        verdict = "better"
    elif interval and interval[1] < 0:
        verdict = "worse"
    return f"{with_interval(mean, interval, sign='+')}: {verdict}"
