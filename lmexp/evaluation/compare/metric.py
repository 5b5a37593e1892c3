"""What runs are ranked by, and what can make their numbers mean different things."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lmexp.checks import UserError
from lmexp.evaluation.compare.saved_runs import SavedRun
from lmexp.tracking.experiment import LENGTH_KEYS

# The first of these that a task's result has.
DEFAULTS = (
    "best_val_kl", "best_val_loss", "after.perplexity", "loss", "rouge_l", "top1_agreement",
    "tokens_per_second", "tokens",
)  # fmt: skip
PER_BYTE = {"best_val_loss": ("best_val_bits_per_byte", "val_bits_per_byte"), "loss": ("bits_per_byte",)}
PER_TOKEN = re.compile("loss|perplexity")
COSTS = re.compile(r"loss|perplexity|bits_per_byte|bytes|seconds|parameters|repetition|error|(^|[._])kl$")
SAME_LENGTH = 1.02


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool

    def __str__(self) -> str:
        return f"{self.name} ({'higher' if self.higher_is_better else 'lower'} is better)"

    def cost(self, value: float) -> float:
        return -value if self.higher_is_better else value


def choose_metric(runs: Sequence[SavedRun], name: str | None, higher_is_better: bool | None) -> Metric:
    """`name`, or else the usual one of the most common task; per byte if the tokenizers differ."""
    known = sorted({key for run in runs for key in run.numbers})
    if name is None:
        task = Counter(run.task for run in runs).most_common(1)[0][0]
        numbers = {key for run in runs if run.task == task for key in run.numbers}
        name = next((key for key in (*DEFAULTS, *sorted(numbers)) if key in numbers), None)
        ranked = [run for run in runs if name in run.numbers]
        if tokenizers_differ(ranked):
            name = next((key for key in PER_BYTE.get(str(name), ()) if key in numbers), name)
    if name not in known:
        close = difflib.get_close_matches(str(name), known, n=12, cutoff=0)
        raise UserError(f"task.metric: no result has a number named {name}. Choose from: {', '.join(close)}.")
    return Metric(name, not COSTS.search(name) if higher_is_better is None else higher_is_better)


def tokenizers_differ(runs: Sequence[SavedRun]) -> bool:
    return _differ(runs, lambda run: run.fingerprints.get("tokenizer"))


def comparability_warnings(runs: Sequence[SavedRun], metric: Metric, varied: Sequence[str]) -> list[str]:
    warnings = []
    if _differ(runs, lambda run: run.task):
        warnings.append(f"The runs are of different tasks ({', '.join(sorted({run.task for run in runs}))}).")
    # A token store's fingerprint changes with the tokenizer too, so across tokenizers only the source tells.
    other_tokenizer = tokenizers_differ(runs)
    if _differ(
        runs, lambda run: run.record.get("data_source") if other_tokenizer else run.fingerprints.get("data")
    ):
        warnings.append(
            "The runs used different data, so their numbers are not comparable. "
            "Measure their models on one file with task=loss, and compare those runs."
        )
    if other_tokenizer and "bits_per_byte" in metric.name:
        warnings.append("The runs have different tokenizers, so they are ranked by bits per byte.")
    elif other_tokenizer and PER_TOKEN.search(metric.name):
        warnings.append(
            f"The runs have different tokenizers, so {metric.name}, which is per token, is not comparable. "
            "Rank by bits per byte."
        )
    for key in ("seq_len", "eval_max_tokens"):
        if len({str(run.config.get(key)) for run in runs}) > 1:
            warnings.append(f"The runs differ in {key}, which changes what is measured as well.")
    lengths = [
        run.numbers["tokens"]
        for run in runs
        if {"tokens", "step"} <= run.numbers.keys() and not run.result.get("stopped_early")
    ]
    if lengths and max(lengths) > SAME_LENGTH * min(lengths) and not set(varied) & set(LENGTH_KEYS):
        warnings.append(
            f"The runs trained on different numbers of tokens, from {min(lengths):,} to {max(lengths):,}."
        )
    return warnings


def _differ(runs: Sequence[SavedRun], feature: Callable[[SavedRun], Any]) -> bool:
    return len({feature(run) for run in runs} - {None}) > 1
