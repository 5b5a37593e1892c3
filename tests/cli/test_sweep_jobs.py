import json
import sys
from pathlib import Path

import pytest
import torch
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from lmexp.training.trainer import Trainer


def wandb_records(folder):
    """The records of a run's offline file: a log in LevelDB's framing, after a 7-byte header."""
    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, payload = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(payload)
            payload = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_run(folder):
    records = list(wandb_records(folder))
    run = next(record.run for record in records if record.HasField("run"))
    history = [values(record.history.item) for record in records if record.HasField("history")]
    return run, values(run.config.update), history, [r.exit.exit_code for r in records if r.HasField("exit")]


@pytest.fixture
def with_wandb(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    yield
    wandb.teardown()


def test_each_job_has_a_folder_and_a_wandb_run(script, text_args, with_wandb):
    sweep = script(
        "train", "-m", *text_args, "lr=1e-3,3e-3", "optimizer=luminav,adamw", "max_steps=20", "previews=null"
    )
    assert sweep.code == 0 and sweep.out.count("wandb sync") == 1 and "/*/wandb/offline-run-*" in sweep.out
    seen = set()
    for folder in (path for path in sweep.folder.iterdir() if path.is_dir()):
        run, config, history, exits = wandb_run(folder)
        seen.add((run.run_id, config["lr"], config["optimizer"]["_target_"]))
        optimizer = config["optimizer"]["_target_"].removeprefix("lmexp.").lower()
        assert run.display_name == f"lr={config['lr']},optimizer={optimizer}"
        assert run.run_group == sweep.folder.name
        metrics = [record.metric for record in wandb_records(folder) if record.HasField("metric")]
        assert "validation/loss" in [metric.name for metric in metrics if metric.summary.min]
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        for ours, theirs in [
            ("train_loss", "train/loss"),
            ("val_loss", "validation/loss"),
            ("lr", "train/lr"),
        ]:
            assert [(r["step"], r[ours]) for r in rows if ours in r] == [
                (r["step"], r[theirs]) for r in history if theirs in r
            ]
        assert {
            "train/z_loss",
            "train/grad_norm",
            "train/epoch",
            "train/tokens",
            "speed/tokens_per_second",
        } <= history[-1].keys()
        assert len(list(folder.glob("wandb/offline-run-*/files/media/table/previews/*"))) == 5
        assert exits == [0] and not list(folder.glob("checkpoints/*"))
    assert len(seen) == len({entry[0] for entry in seen}) == len({entry[1:] for entry in seen}) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak memory")
def test_failed_jobs_are_all_shown_and_leave_nothing_to_the_next(script, text_args, with_wandb, monkeypatch):
    step = Trainer.step

    def greedy_then_failing(self, number, lr):
        if self.settings.lr == 0.5:
            self.held = torch.ones(400_000_000, dtype=torch.uint8)
            raise RuntimeError("a fault of its own")
        return step(self, number, lr)

    monkeypatch.setattr(Trainer, "step", greedy_then_failing)
    sweep = script("train", "-m", *text_args, "lr=0.001,-1,0.5,0.002", "max_steps=2", "keep_checkpoints=1")
    assert sweep.code == 1 and "greater than 0" in sweep.err and "a fault of its own" in sweep.err
    folders = [next(sweep.folder.glob(f"*lr={lr},*")) for lr in (0.001, -1, 0.5, 0.002)]
    results = [json.loads((folder / "result.json").read_text()) for folder in folders]
    assert [result["status"] for result in results] == ["finished", "failed", "failed", "finished"]
    assert results[3]["peak_memory_bytes"] < results[0]["peak_memory_bytes"] + 200e6
    assert [wandb_run(folder)[3] for folder in folders[2:]] == [[1], [0]]
    assert (folders[3] / "checkpoints/step-2").exists()


@pytest.mark.parametrize("failing", ["wandb.init", "wandb.Run.log"])
def test_failing_wandb_never_ends_training(failing, script, text_args, with_wandb, monkeypatch):
    monkeypatch.setattr(failing, lambda *arguments, **options: 1 / 0)
    outcome = script("train", *text_args, "max_steps=3")
    assert outcome.result["step"] == 3 and outcome.err.count("wandb failed") == 1


def test_a_key_selects_online_and_is_never_stored(script, text_args, with_wandb, monkeypatch):
    key, modes, init = "k" * 40, [], wandb.init

    def unreachable(mode, **options):
        modes.append(mode)
        if mode == "online":
            raise ConnectionError("no route")
        return init(mode=mode, **options)

    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setattr(wandb, "init", unreachable)
    outcome = script("train", *text_args, "max_steps=2")
    assert modes == ["online", "offline"] and outcome.code == 0
    assert not any(key.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())
