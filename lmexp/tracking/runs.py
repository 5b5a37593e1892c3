"""Reading run folders, and finding the run that a user means."""

import math
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, read_json, share_bytes
from lmexp.tracking import older_runs
from lmexp.tracking.comparability import find_obstacle
from lmexp.tracking.inputs import Inputs
from lmexp.tracking.metric import Metric

FORMAT_VERSION = 1
SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # sweeps read hundreds of configs
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Nothing else in a folder is pushed to the Hub, and nothing else in a folder or repository is replaced.
MODEL_FILES = (
    "config.json", "generation_config.json", "lmexp.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "model*.safetensors", "model.safetensors.index.json",
    "model.gguf", "Modelfile", ADAPTER_CONFIG, ADAPTER_WEIGHTS,
)  # fmt: skip
CHECKPOINT_FILES = ("state.json", ".metadata", "*.distcp", "batch_source.pt")


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def lock_of(run: Path) -> FileLock:
    """Held by the job that works in the folder. Acquiring it raises `Timeout` at once if it is taken."""
    return FileLock(run / ".lock", blocking=False)


def is_running(run: Path) -> bool:
    if not (run / ".lock").exists():
        return False
    try:
        with lock_of(run):
            return False
    except Timeout:
        return True
    except OSError:  # someone else's folder
        return False


def read_record(run: Path) -> dict[str, Any]:
    """run.json: what was typed, the fingerprints and the wandb id."""
    record = read_json(run / "run.json")
    check_format(run, record.get("format_version"), FORMAT_VERSION)
    return record


def read_config(run: Path) -> dict[str, Any]:
    """As plain values: nothing in it is interpolated or imported."""
    try:
        config = yaml.load((run / "config.yaml").read_bytes(), SAFE_LOADER)
    except (FileNotFoundError, yaml.YAMLError):
        config = None
    if not isinstance(config, dict):
        raise UserError(f"{run / 'config.yaml'} is missing or damaged. Restore it, or use another folder.")
    return older_runs.upgrade_config(config)


def read_inputs(run: Path) -> Inputs:
    return Inputs.from_record(read_config(run), read_record(run))


def read_result(run: Path) -> dict[str, Any]:
    """Empty while the run goes on, and after it was killed."""
    return read_json(run / "result.json") if (run / "result.json").exists() else {}


def headline_of(result: dict[str, Any]) -> Metric | None:
    if isinstance(result.get("headline"), dict):
        return Metric(**result["headline"])
    return older_runs.HEADLINES.get(str(result.get("task")))


def checkpoints(run: Path) -> dict[int, Path]:
    """The folders by their step, newest first. task=clean may leave one behind that holds only a user's files."""
    found = {}
    for folder in run.glob("checkpoints/step-*"):
        step = folder.name.removeprefix("step-")
        if step.isdecimal() and any(any(folder.glob(pattern)) for pattern in CHECKPOINT_FILES):
            found[int(step)] = folder
    return dict(sorted(found.items(), reverse=True))


def share_equal_files(run: Path) -> None:
    """The last model is often the best one, and then its weights need to be on disk only once."""
    for name in "model.safetensors", ADAPTER_WEIGHTS:
        final, best = run / "final" / name, run / "best" / name
        if final.exists() and best.exists():
            share_bytes(final, best)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists()


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or is_adapter(folder)


def is_model_file(path: str) -> bool:
    return "/" not in path and any(fnmatch(path, pattern) for pattern in MODEL_FILES)


def model_of(run: Path) -> Path | None:
    return next((run / name for name in ("best", "model", "final") if holds_model(run / name)), None)


def stale_jobs(jobs: Iterable[Path]) -> dict[Path, str]:
    """The jobs of a sweep that read an earlier version of something than a later job did, each with its name."""
    newest: dict[tuple[str, str], str] = {}
    stale: dict[Path, str] = {}
    for job in sorted(filter(is_run, jobs), key=lambda job: (job / "run.json").stat().st_mtime, reverse=True):
        with suppress(UserError):  # whoever ranks a damaged job reports it
            for (name, place), fingerprint in read_inputs(job).versions().items():
                if newest.setdefault((name, place), fingerprint) != fingerprint:
                    stale.setdefault(job, name)
    return stale


def best_run(sweep: Path) -> Path | None:
    """The job with the best model by its objective's metric. Unfinished and stale jobs count only if all are."""
    jobs = sorted(file.parents[1] for file in sweep.glob("*/best/lmexp.json"))
    if not jobs or is_run(sweep):
        return None
    stale = stale_jobs(jobs)
    jobs = [job for job in jobs if job not in stale and read_result(job).get("status") == "finished"] or jobs
    costs, metrics = {}, set()
    for job in jobs:
        origin = read_json(job / "best" / "lmexp.json")
        metric = older_runs.metric_of_model(origin)
        if metric.name == "val_loss" and origin.get("loss_per", "token") == "token":
            metric = Metric("val_bits_per_byte", higher_is_better=False)  # the same for any tokenizer
        costs[job] = math.inf if origin.get(metric.name) is None else metric.cost(origin[metric.name])
        metrics.add(metric.name)
    obstacle = find_obstacle([read_inputs(job) for job in jobs if is_run(job)], min(metrics))
    if obstacle or len(metrics) > 1:
        reason = obstacle.reason if obstacle else "The runs are judged by different metrics"
        raise UserError(f"{sweep} has no best model. {reason}. Name one of its runs, such as {jobs[0]}.")
    return min(jobs, key=lambda job: costs[job])


def newest_training(outputs: Path) -> Path:
    """The best model of the run or sweep in `outputs` that saved a model last."""
    saved = [*outputs.glob("*/*/lmexp.json"), *outputs.glob("*/*/*/lmexp.json")]
    trained = [
        file
        for file in saved
        if file.parent.name in ("best", "final") and (file.parents[1] / "best").exists()
    ]
    if not trained:
        raise UserError(
            f"{outputs}/ holds no training run. Train a model first, or name one with model.path=."
        )
    run = max(trained, key=lambda file: file.stat().st_mtime).parents[1]
    in_sweep = is_run(run) and read_record(run)["sweep"] and run.parent != outputs
    return ((best_run(run.parent) if in_sweep else None) or run) / "best"
