"""Run folders with results of the test's choosing, so that the right answer is known."""

import json
from pathlib import Path

import yaml

from lmexp.comparison.saved_runs import SavedRun

FINGERPRINTS = {"data": "d" * 16, "tokenizer": "t" * 16}


def made_up(loss, settings, *, result=(), fingerprints=(), defaults=(), sweep="sweep"):
    """A finished training run, in memory. `settings` were typed, and `defaults` were not."""
    words = [f"{key}={value}" for key, value in settings.items()]
    choices = {key: value for key, value in settings.items() if key in ("optimizer", "model")}
    config = {"task": {"name": "pretrain"}, "seed": 0, **settings, **dict(defaults)}
    config |= {group: {"_target_": f"made.{name}"} for group, name in choices.items()}
    record = {"format_version": 1, "script": "train", "overrides": words, "choices": choices, "sweep": sweep}
    record["fingerprints"] = FINGERPRINTS | dict(fingerprints)
    outcome = {"status": "finished", "task": "pretrain", "best_val_loss": loss, "step": 10, "tokens": 1000}
    return SavedRun(Path(sweep, ",".join(words)).absolute(), config, outcome | dict(result), record)


def save(run, history=(), previews=None):
    run.folder.mkdir(parents=True)
    (run.folder / "config.yaml").write_text(yaml.safe_dump(run.config))
    (run.folder / "run.json").write_text(json.dumps(run.record))
    (run.folder / "result.json").write_text(json.dumps(run.result))
    (run.folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in history))
    if previews:
        (run.folder / "previews.json").write_text(json.dumps(previews))
    return run


def falling(start, end, seconds=10.0):
    """Eleven evaluations on a straight line, over 1,000 tokens."""
    losses = [start + (end - start) * step / 10 for step in range(11)]
    return [
        {"step": n, "tokens": 100 * n, "seconds": seconds * n / 10, "val_loss": loss, "train_loss": loss}
        for n, loss in enumerate(losses)
    ]
