"""Whether a metric means the same in several runs. Where it does not, nothing may name a winner."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from lmexp.tracking.inputs import Inputs
from lmexp.tracking.user_code import names_in

# The names in `Inputs.measured_on`.
HELD_OUT_TEXT = "held-out text"
HELD_OUT_SAMPLE = "held-out sample"  # eval_max_tokens, or "all" if that cuts nothing off
MEASURED_AGAIN = "measured again"  # the metrics that a comparison took itself, all on the held-out text
LOSS_UNIT = "loss unit"
OWN_ANSWERS = "own answers"  # is there if the model was trained and validated on what it wrote itself
REWARD = "reward"  # the rewards, the rows that they judged, and the limits of an answer
SCORERS = "scorer"  # followed by its name
QUESTIONS = "questions"  # of all benchmarks; those of one are under "questions of <its name>"

# Kinds of measure, as `measure_of` names them.
PER_TOKEN = ("loss", "train_loss", "domain_loss", "perplexity", "before.perplexity", "after.perplexity")
AGAINST_TARGET = ("kl", "top1_agreement")
COSTS_AND_COUNTS = ("seconds", "tokens_per_second", "parameters", "bytes", "tokens", "documents", "flops")


class Obstacle(NamedTuple):
    reason: str
    remedy: Literal["loss", "benchmark", "score", "per byte"]  # the measurement that would be comparable


def measure_of(metric: str) -> str:
    """What a key of result.json measures, whatever the step or the domain."""
    metric = metric.removeprefix("baseline.")
    if metric.startswith(("domain_loss.", "position_loss.")):
        return "domain_loss"
    if metric.startswith(("domain_scores.", "benchmarks.")):
        return metric.rpartition(".")[2]
    return metric.removeprefix("best_").removeprefix("val_")


def scorer_names(run: Inputs) -> list[str]:
    return [re.split("[.:]", name)[-1] for name in names_in(run.config.get("scorers"))]


def tokenizers_differ(runs: Sequence[Inputs]) -> bool:
    return _differ(run.fingerprints.get("tokenizer") for run in runs)


def find_obstacle(runs: Sequence[Inputs], metric: str) -> Obstacle | None:
    """Why these runs cannot be ranked by the metric, or None if they can."""
    if metric == "mean_accuracy" or metric.startswith("benchmarks."):
        obstacle = _benchmark_obstacle(runs, metric)
    elif measure_of(metric).endswith(COSTS_AND_COUNTS):  # a domain may be named "documents"
        obstacle = None
    else:
        obstacle = _held_out_obstacle(runs, metric)
    if obstacle is None and (name := replaced_input(runs)) and not _is_of_one_file(runs, metric):
        return Obstacle(f"The {name} changed between the runs, though they name the same one", "loss")
    return obstacle


def is_measured_again(runs: Sequence[Inputs], metric: str) -> bool:
    return all(metric in run.measured_on.get(MEASURED_AGAIN, "").split() for run in runs)


def _is_of_one_file(runs: Sequence[Inputs], metric: str) -> bool:
    """The user then asked how these very models do, whatever they were made from."""
    return metric in ("loss", "bits_per_byte") and is_measured_again(runs, metric)


def _benchmark_obstacle(runs: Sequence[Inputs], metric: str) -> Obstacle | None:
    name = f"{QUESTIONS} of {metric.removeprefix('benchmarks.').rpartition('.')[0]}"
    if not all(name in run.measured_on for run in runs):
        name = QUESTIONS
    if _differ(run.measured_on.get(name) for run in runs):
        return Obstacle("The runs were scored on different questions or answers", "benchmark")
    return None


def _held_out_obstacle(runs: Sequence[Inputs], metric: str) -> Obstacle | None:
    measure = measure_of(metric)
    is_scorer = any(measure in scorer_names(run) for run in runs)
    is_reward = measure.partition(".")[0].removeprefix("train_") in ("reward", "rewards", "reward_before")
    is_of_answers = is_scorer or is_reward or measure in ("rouge_l", "exact_match")
    remedy: Literal["score", "loss"] = "score" if is_of_answers else "loss"

    def differ_in(name: str) -> bool:
        return _differ(run.measured_on.get(name) for run in runs)

    if not is_measured_again(runs, metric):
        is_held_out = not metric.startswith("train_")
        if not all(
            _same_data(first, second, is_held_out) for first, second in itertools.combinations(runs, 2)
        ):
            return Obstacle("The runs were measured on different data", remedy)
        samples = {run.measured_on.get(HELD_OUT_SAMPLE) for run in runs} - {None}
        is_cut_by_tokenizer = measure == "bits_per_byte" and tokenizers_differ(runs) and samples - {"all"}
        if remedy == "loss" and (len(samples) > 1 or is_cut_by_tokenizer):
            return Obstacle(
                "The runs were measured on different samples, as eval_max_tokens cut them", remedy
            )
        if measure in ("loss", *AGAINST_TARGET) and differ_in(LOSS_UNIT):
            return Obstacle(f"The runs' objectives mean different things by {metric}", remedy)
    if measure in PER_TOKEN and tokenizers_differ(runs):
        return Obstacle(f"The runs have different tokenizers, and {metric} is per token", "per byte")
    if measure in AGAINST_TARGET and _differ(run.fingerprints.get("target model") for run in runs):
        return Obstacle("The runs were measured against different target models", remedy)
    if is_reward and differ_in(REWARD):
        return Obstacle(
            "The runs differ in their rewards, or in the rows and the answers that those judged", remedy
        )
    if differ_in(f"{SCORERS} {measure}"):
        return Obstacle(f"The runs were scored by different versions of {measure}", remedy)
    return None


def _same_data(first: Inputs, second: Inputs, is_held_out: bool) -> bool:
    """Runs may train on different data if they hold out the same. Older runs only recorded the data as a whole."""
    if is_held_out and HELD_OUT_TEXT in first.measured_on and HELD_OUT_TEXT in second.measured_on:
        return first.measured_on[HELD_OUT_TEXT] == second.measured_on[HELD_OUT_TEXT]
    if is_held_out and first.data_source and first.data_source == second.data_source:
        return True
    # A token store's fingerprint changes with the tokenizer too, so across tokenizers only the source tells.
    if tokenizers_differ([first, second]):
        return not _differ([first.data_source, second.data_source])
    return not _differ(run.fingerprints.get("data") for run in (first, second))


def replaced_input(runs: Sequence[Inputs]) -> str | None:
    """The name of something that changed in its place. Code does not count, since an edit is an idea to try."""
    seen: dict[tuple[str, str], str] = {}
    for run in runs:
        for (name, place), fingerprint in run.versions().items():
            if name not in run.code and seen.setdefault((name, place), fingerprint) != fingerprint:
                return name
    return None


def _differ(values: Iterable[str | None]) -> bool:
    return len(set(values) - {None}) > 1
