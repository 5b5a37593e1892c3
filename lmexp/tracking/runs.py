"""Reading run folders, and finding the run that a user means."""

import math
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, read_json, share_bytes
from lmexp.tracking import older_runs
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


def read_result(run: Path) -> dict[str, Any]:
    """Empty while the run goes on, and after it was killed."""
    return read_json(run / "result.json") if (run / "result.json").exists() else {}


def headline_of(result: dict[str, Any]) -> Metric | None:
    if isinstance(result.get("headline"), dict):
        return Metric(**result["headline"])
    return older_runs.HEADLINES.get(str(result.get("task")))


def checkpoints(run: Path) -> dict[int, Path]:
    """The folders by their step, newest first."""
    folders = (folder for folder in run.glob("checkpoints/step-*") if folder.name[5:].isdecimal())
    return dict(sorted(((int(folder.name[5:]), folder) for folder in folders), reverse=True))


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


def best_run(sweep: Path) -> Path | None:
    """The finished job with the best model: by its objective's metric, and a loss per byte, for any tokenizer."""
    saved = list(sweep.glob("*/best/lmexp.json"))

    def rank(file: Path) -> tuple[bool, float]:
        unfinished = read_result(file.parents[1]).get("status") != "finished"
        origin = read_json(file)
        metric = older_runs.metric_of_model(origin)
        is_per_token = metric.name == "val_loss" and origin.get("loss_per", "token") == "token"
        value = origin.get("val_bits_per_byte" if is_per_token else metric.name)
        return unfinished, math.inf if value is None else metric.cost(value)

    return min(sorted(saved), key=rank).parents[1] if saved and not is_run(sweep) else None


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
