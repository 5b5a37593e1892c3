"""What runs are ranked by, and what can make their numbers mean different things."""

import difflib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lmexp.checks import UserError
from lmexp.comparison.saved_runs import SavedRun
from lmexp.tracking.commands import command, for_hydra, override, quoted, short_path
from lmexp.tracking.comparability import (
    OWN_ANSWERS,
    PER_TOKEN,
    find_obstacle,
    is_measured_again,
    measure_of,
    replaced_input,
    scorer_names,
    tokenizers_differ,
)
from lmexp.tracking.keys import LENGTH_KEYS
from lmexp.tracking.metric import Metric
from lmexp.tracking.runs import model_of

# Numbers of lmexp's own results. A key counts with or without "best_" and "val_".
LOWER_IS_BETTER = (
    *PER_TOKEN, "bits_per_byte", "kl", "repetition", "word_error_rate", "seconds", "parameters", "flops",
    "non_embedding_parameters", "peak_memory_bytes", "before.bytes", "after.bytes", "skipped_steps", "loss_spikes",
    "dropped", "truncated",
)  # fmt: skip
HIGHER_IS_BETTER = (
    "exact_match", "rouge_l", "stop_rate", "top1_agreement", "acceptance_rate", "identical_fraction",
    "predicted_speedup", "measured_speedup", "tokens_per_second", "speculative_tokens_per_second",
    "before.tokens_per_second", "after.tokens_per_second", "mean_accuracy", "accuracy", "accuracy_norm", "reward",
    "train_reward",
)  # fmt: skip
PER_BYTE = {"best_val_loss": ("best_val_bits_per_byte", "val_bits_per_byte"), "loss": ("bits_per_byte",)}
SAME_LENGTH = 1.02
MOST_NAMED_MODELS = 8


def choose_metric(
    runs: Sequence[SavedRun], name: str | None, higher_is_better: bool | None, key: str = "task.metric"
) -> Metric:
    """`name`, or else the most common headline; per byte if the tokenizers differ."""
    known = sorted({number for run in runs for number in run.numbers})
    if name is None:
        name = _usual_name(runs, known)
    if name not in known:
        close = difflib.get_close_matches(name, known, n=12, cutoff=0)
        raise UserError(f"{key}: no result has a number named {name}. Choose from: {', '.join(close)}.")
    if higher_is_better is None:
        higher_is_better = known_direction(runs, name) is not False
    return Metric(name, higher_is_better)


def known_direction(runs: Sequence[SavedRun], name: str) -> bool | None:
    """Whether higher is better, if a run or lmexp says. A scorer's score is better when higher."""
    measure = measure_of(name)
    for run in runs:
        if run.headline and measure_of(run.headline.name) == measure:
            return run.headline.higher_is_better
        if measure in scorer_names(run.inputs):
            return True
    if measure in LOWER_IS_BETTER:
        return False
    return True if measure in HIGHER_IS_BETTER else None


def _usual_name(runs: Sequence[SavedRun], known: list[str]) -> str:
    headlines = Counter(
        run.headline.name for run in runs if run.headline and run.headline.name in run.numbers
    )
    name = headlines.most_common(1)[0][0] if headlines else known[0]
    if name == "kl" and "after.perplexity" in known:  # unlike KL, it compares models from different sources
        return "after.perplexity"
    if tokenizers_differ([run.inputs for run in runs if name in run.numbers]):
        return next((key for key in PER_BYTE.get(name, ()) if key in known), name)
    return name


def why_not_comparable(runs: Sequence[SavedRun], metric: Metric) -> str | None:
    """What differs between the runs, and the command that would settle it. None if they can be ranked."""
    obstacle = find_obstacle([run.inputs for run in runs], metric.name)
    if obstacle is None:
        return None
    reason = f"{obstacle.reason}, so their {metric.name} is not comparable and none is the winner."
    per_byte = [key for key in ("best_val_bits_per_byte", "bits_per_byte") if key in runs[0].numbers]
    places = dict.fromkeys(run.folder.parent if run.record.get("sweep") else run.folder for run in runs)
    listing = quoted([f"task.runs=[{','.join(for_hydra(short_path(place)) for place in places)}]"])
    if obstacle.remedy == "per byte" and is_measured_again([run.inputs for run in runs], metric.name):
        return f"{reason} Rank them by bits per byte: repeat the command with task.metric=bits_per_byte"
    if obstacle.remedy == "per byte" and per_byte:
        again = command("evaluate", {"task": "compare", "task.metric": per_byte[0]})
        return f"{reason} Rank them by bits per byte: {again} {listing}"
    models = _models_to_measure(runs, metric)
    advice = f"{reason} Measure the models on one file that none was trained on, as in:"
    if obstacle.remedy in ("loss", "per byte") and all(model_of(run.folder) for run in runs):
        return f"{advice} {command('evaluate', {'task': 'compare', 'data.path': 'held_out.txt'})} {listing}"
    words = {"task": "loss", "data.path": "held_out.txt"}
    if obstacle.remedy == "benchmark":
        words = {"task": "benchmark", "data.path": "questions.jsonl"}
    elif obstacle.remedy == "score":
        words = {"task": "score", "data.path": "held_out.jsonl"}
    measure = f"{command('evaluate', words)} -m {override('model.path', *models)}"
    if obstacle.remedy == "score" and (scorers := runs[0].config.get("scorers")):
        measure += " " + quoted([f"scorers=[{','.join(scorers)}]"])
    return f"{advice} {measure}"


def _models_to_measure(runs: Sequence[SavedRun], metric: Metric) -> list[str]:
    """The best model of each set of inputs first, and then the others."""
    ranked = sorted(runs, key=lambda run: metric.cost(run.numbers.get(metric.name, 0)))
    best_of_inputs = {str(run.fingerprints): run for run in reversed(ranked)}
    paths = []
    for run in *best_of_inputs.values(), *ranked:
        measured = run.values.get("model.path") if run.record.get("script") == "evaluate" else None
        paths.append(short_path(Path(measured or run.folder)))
    return list(dict.fromkeys(paths))[:MOST_NAMED_MODELS]


def comparability_warnings(runs: Sequence[SavedRun], metric: Metric, varied: Sequence[str]) -> list[str]:
    """Of differences that leave the runs comparable, but that a reader should know of."""
    warnings = []
    if len(tasks := {run.task for run in runs}) > 1:
        warnings.append(f"The runs are of different tasks ({', '.join(sorted(tasks))}).")
    inputs = [run.inputs for run in runs]
    has_own_tokens, is_again = tokenizers_differ(inputs), is_measured_again(inputs, metric.name)
    if "bits_per_byte" in metric.name and has_own_tokens:
        again = " of best/, measured again on one text" if is_again else ""
        warnings.append(f"The runs have different tokenizers, so they are ranked by bits per byte{again}.")
    if name := replaced_input(inputs):
        warnings.append(f"The {name} changed between the runs, though they name the same one.")
    for key in dict.fromkeys(key for run in runs for key in run.roles.measuring_keys):
        is_moot = is_again and key == "eval_max_tokens"
        if not is_moot and len({str(run.values[key]) for run in runs if key in run.values}) > 1:
            warnings.append(f"The runs differ in {key}, which changes what is measured as well.")
    if not set(varied) & set(LENGTH_KEYS):
        warnings += _length_warnings(runs, has_own_tokens)
    return warnings


def _length_warnings(runs: Sequence[SavedRun], has_own_tokens: bool) -> list[str]:
    trained = [
        run
        for run in runs
        if {"tokens", "step"} <= run.numbers.keys() and not run.result.get("stopped_early")
    ]
    limits = {run.config.get("max_bytes") for run in trained}
    if not trained:
        return []
    if any(OWN_ANSWERS in run.inputs.measured_on for run in trained):  # their tokens follow from the answers
        steps = sorted({run.numbers["step"] for run in trained})
        return [f"The runs trained for {steps[0]:,} to {steps[-1]:,} steps."] if len(steps) > 1 else []
    has_same_limit = len(limits) == 1 and None not in limits
    # Earlier releases did not count the bytes.
    has_own_tokens &= all("text_bytes" in run.numbers for run in trained)
    lengths = [run.numbers["text_bytes" if has_own_tokens else "tokens"] for run in trained]
    if max(lengths) <= SAME_LENGTH * min(lengths):
        return []
    span = f"from {min(lengths):,} to {max(lengths):,}"
    if has_own_tokens:
        fix = (
            "max_bytes is rounded up to a step, so raise it"
            if has_same_limit
            else "max_bytes= gives them the same"
        )
        return [f"The runs trained on different amounts of text, {span} bytes. {fix}."]
    return [f"The runs trained on different numbers of tokens, {span}."]
