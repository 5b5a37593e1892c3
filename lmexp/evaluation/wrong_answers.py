"""Where a model's answers are wrong: the worst cases, the labels that it confuses, and the fields of JSON."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from lmexp.data.examples import shortened
from lmexp.evaluation.scorers import exact_match, field_matches, normalized
from lmexp.tracking import console

SHOWN_CASES = 5
SHOWN_ROWS = 10
SHOWN_CHARS = 200
LONGEST_LABEL = 80  # characters
MOST_LABELS_IN_A_GRID = 8
NO_LABEL = "(no label)"


class Case(NamedTuple):
    question: str
    reference: str
    prediction: str
    score: float


def confusion(cases: Sequence[Case]) -> list[dict[str, Any]] | None:
    """How often each label got each answer, most often first. None unless the references are short and recur."""
    labels = {normalized(case.reference): case.reference.strip() for case in cases}
    are_short = all(0 < len(label) <= LONGEST_LABEL and "\n" not in label for label in labels.values())
    if not are_short or not 2 <= len(labels) <= len(cases) / 2:
        return None
    counts = Counter(
        (labels[normalized(case.reference)], labels.get(normalized(case.prediction), case.prediction.strip()))
        for case in cases
    )
    return [
        {"reference": reference, "prediction": prediction, "count": count}
        for (reference, prediction), count in counts.most_common()
    ]


def field_scores(cases: Sequence[Case]) -> dict[str, float]:
    """For each field of the references that are JSON objects, the share of answers that have it right."""
    matches = defaultdict(list)
    for case in cases:
        for name, is_right in field_matches(case.prediction, case.reference).items():
            matches[name].append(is_right)
    return {name: fmean(values) for name, values in matches.items()}


def show_worst(cases: Sequence[Case], measure: str) -> None:
    wrong = [case for case in cases if not exact_match(case.prediction, case.reference)]
    best = max(case.score for case in cases)
    if best >= 1:  # an answer in other words may still have the full score
        wrong = [case for case in wrong if case.score < best]
    if not wrong:
        return
    worst = sorted(wrong, key=lambda case: case.score)[:SHOWN_CASES]
    console.say(f"\nThe {len(worst)} worst answer(s) by {measure}; predictions.jsonl has all", "bold")
    for case in worst:
        console.say(f"  {_one_line(case.question)}")
        console.say_parts([("    expected  ", "dim"), (_one_line(case.reference), "green")])
        console.say_parts([("    answered  ", "dim"), (_one_line(case.prediction), "red")])


def show_confusion(pairs: list[dict[str, Any]]) -> None:
    """A grid for a few labels, and otherwise the commonest mistakes."""
    labels = sorted({pair["reference"] for pair in pairs})
    if len(labels) > MOST_LABELS_IN_A_GRID:
        mistakes = [pair for pair in pairs if pair["reference"] != pair["prediction"]][:SHOWN_ROWS]
        rows = [[pair["reference"], _one_line(pair["prediction"]), pair["count"]] for pair in mistakes]
        if rows:
            console.table("The commonest confusions", ["expected", "answered", "times"], rows)
        return
    counts: Counter[tuple[str, str]] = Counter()
    for pair in pairs:
        answered = pair["prediction"] if pair["prediction"] in labels else NO_LABEL
        counts[pair["reference"], answered] += pair["count"]
    columns = [*labels, NO_LABEL] if any(answered == NO_LABEL for _, answered in counts) else labels
    rows = [[label, *(counts[label, answered] for answered in columns)] for label in labels]
    console.table("Confusion: a row is the expected label, and a column the answer", ["", *columns], rows)


def show_fields(scores: dict[str, float]) -> None:
    worst = sorted(scores.items(), key=lambda pair: pair[1])[:SHOWN_ROWS]
    console.table("JSON fields, the worst first", ["field", "share right"], worst)


def _one_line(text: str) -> str:
    return shortened(text.strip().replace("\n", "↵"), SHOWN_CHARS)
