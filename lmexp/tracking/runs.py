"""Reading run folders, and finding the run that a user means."""

import math
from pathlib import Path
from typing import Any

import yaml

from lmexp.checks import UserError
from lmexp.runtime.files import check_format, read_json

FORMAT_VERSION = 1
SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # sweeps read hundreds of configs


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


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
    return config


def read_result(run: Path) -> dict[str, Any]:
    """Empty while the run goes on, and after it was killed."""
    return read_json(run / "result.json") if (run / "result.json").exists() else {}


def model_of(run: Path) -> Path | None:
    return next(
        (run / name for name in ("best", "model", "final") if (run / name / "config.json").exists()), None
    )


def best_run(sweep: Path) -> Path | None:
    """The finished job with the best model: by KL if distilled, else by bits per byte, for any tokenizer."""
    saved = list(sweep.glob("*/best/lmexp.json"))

    def rank(file: Path) -> tuple[bool, float]:
        unfinished = read_result(file.parents[1]).get("status") != "finished"
        measured = read_json(file)
        return unfinished, measured.get("val_kl", measured.get("val_bits_per_byte") or math.inf)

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
