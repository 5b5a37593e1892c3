"""What runs are ranked by, and what can make their numbers mean different things."""

import difflib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.saved_runs import SavedRun
from lmexp.tracking.experiment import LENGTH_KEYS
from lmexp.tracking.metric import Metric

# Numbers of lmexp's own results. A key counts with or without "best_" and "val_".
PER_TOKEN = ("loss", "train_loss", "domain_loss", "perplexity", "before.perplexity", "after.perplexity")
LOWER_IS_BETTER = (
    *PER_TOKEN, "bits_per_byte", "kl", "repetition", "word_error_rate", "seconds", "parameters",
    "peak_memory_bytes", "before.bytes", "after.bytes", "skipped_steps", "dropped", "truncated",
)  # fmt: skip
HIGHER_IS_BETTER = (
    "exact_match", "rouge_l", "stop_rate", "top1_agreement", "acceptance_rate", "identical_fraction",
    "predicted_speedup", "measured_speedup", "tokens_per_second", "speculative_tokens_per_second",
    "before.tokens_per_second", "after.tokens_per_second", "mean_accuracy", "accuracy", "accuracy_norm",
)  # fmt: skip
PER_BYTE = {"best_val_loss": ("best_val_bits_per_byte", "val_bits_per_byte"), "loss": ("bits_per_byte",)}
SAME_LENGTH = 1.02


def choose_metric(runs: Sequence[SavedRun], name: str | None, higher_is_better: bool | None) -> Metric:
    """`name`, or else the most common headline; per byte if the tokenizers differ."""
    known = sorted({key for run in runs for key in run.numbers})
    if name is None:
        name = _usual_name(runs, known)
    if name not in known:
        close = difflib.get_close_matches(name, known, n=12, cutoff=0)
        raise UserError(f"task.metric: no result has a number named {name}. Choose from: {', '.join(close)}.")
    if higher_is_better is None:
        higher_is_better = known_direction(runs, name) is not False
    return Metric(name, higher_is_better)


def known_direction(runs: Sequence[SavedRun], name: str) -> bool | None:
    """Whether higher is better, if a run or lmexp says. A scorer's score is better when higher."""
    measure = _measure(name)
    for run in runs:
        if run.headline and _measure(run.headline.name) == measure:
            return run.headline.higher_is_better
        if measure in run.scorer_names:
            return True
    return False if measure in LOWER_IS_BETTER else True if measure in HIGHER_IS_BETTER else None


def _measure(name: str) -> str:
    """What a key measures, whatever the step or the domain."""
    name = name.removeprefix("baseline.")
    if name.startswith("domain_loss."):
        return "domain_loss"
    if name.startswith(("domain_scores.", "benchmarks.")):
        return name.rpartition(".")[2]
    return name.removeprefix("best_").removeprefix("val_")


def _usual_name(runs: Sequence[SavedRun], known: list[str]) -> str:
    headlines = Counter(
        run.headline.name for run in runs if run.headline and run.headline.name in run.numbers
    )
    name = headlines.most_common(1)[0][0] if headlines else known[0]
    if name == "kl" and "after.perplexity" in known:  # unlike KL, it compares models from different sources
        return "after.perplexity"
    if tokenizers_differ([run for run in runs if name in run.numbers]):
        return next((key for key in PER_BYTE.get(name, ()) if key in known), name)
    return name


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
    elif other_tokenizer and _measure(metric.name) in PER_TOKEN:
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
