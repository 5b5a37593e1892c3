"""An interrupted run equals an uninterrupted one, and a folder holds one experiment."""

import errno
import json
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lmexp import load_model
from lmexp.training.loop import Loop
from lmexp.training.trainer import Trainer
from tests.outcomes import losses, weights
from tests.samples import stories, write_stories


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture
def before_step(monkeypatch):
    """before_step({4: action}) calls action(trainer) once, when step 4 is about to run."""
    actions, step = {}, Trainer.step

    def patched(self, number, lr):
        actions.pop(number, lambda trainer: None)(self)
        return step(self, number, lr)

    monkeypatch.setattr(Trainer, "step", patched)
    return actions.update


def send(number):
    return lambda trainer: signal.raise_signal(number)


def crash(trainer):
    raise OSError("the machine went away")


def poison(trainer):
    return trainer.model.norm.register_forward_hook(lambda module, inputs, output: output * math.nan)


@pytest.fixture
def job(text_args):
    return [*text_args, "size.num_layers=1", "max_steps=12", "eval_interval=4", "log_interval=1"]


@pytest.mark.parametrize(
    "choices",
    [
        ["optimizer=luminav", "hardware.precision=pure_bf16"],
        ["optimizer=adamw", "model=llama", "hardware.precision=fp16"],
        ["optimizer=luminav", "optimizer.buffer=1"],
        ["optimizer=muon", "schedule=linear"],
    ],
)
def test_signals_save_and_the_run_ends_the_same(choices, script, chat_args, before_step):
    # 18 training conversations in batches of 4: step 5 is an epoch's short last batch.
    job = [
        *chat_args,
        *choices,
        "data.max_documents=19",
        "dropout=0.1",
        "max_steps=12",
        "log_interval=1",
        "lr=0.05",
    ]
    straight = script("train", *job)
    before_step({5: send(signal.SIGTERM), 7: send(signal.SIGINT)})
    first = script("train", *job, folder="a b=é")
    assert first.code == 143 and "resume=" in first.out and "step-5" in checkpoints(first.folder)
    assert json.loads((first.folder / "result.json").read_text())["status"] == "interrupted"
    assert script("train", *job, folder="a b=é").code == 130

    first.folder.rename("moved")
    last = script("train", "resume=moved", folder=False)
    last.folder = Path("moved")
    assert (
        losses(last) == losses(straight) and last.result["best_val_loss"] == straight.result["best_val_loss"]
    )
    assert all(weights(last.folder, name) == weights(straight.folder, name) for name in ("best", "final"))
    assert len(checkpoints(last.folder)) == 2 and not any(Path("outputs").iterdir())


def test_finished_run_returns_its_result_and_another_experiment_is_refused(script, job):
    folder = script("train", *job, folder="r").folder
    before = snapshot(folder)
    assert (
        "finished this experiment already"
        in script("train", *job, "hardware.micro_batch_tokens=64", folder="r").out
    )
    assert script("train", *job, "lr=0.5", "seed=1", folder="r").refused("lr (", "seed (0 there, 1 here)")
    assert script("train", *job, "max_steps=20", folder="r").refused("max_steps", "resume=r")
    assert script("evaluate", "model.path=r", folder="r").refused("another experiment")
    for override, word in [
        ("lr=0.5", "lr"),
        ("optimizer=adamw", "optimizer"),
        ("max_steps=5", "shrink"),
        ("lrr=1", "Did you mean lr"),
        ("model.dim=64", "model.dim"),
    ]:
        assert script("train", "resume=r", override, folder=False).refused(word)
    assert script("train", "resume=r", folder="elsewhere").refused("hydra.run.dir")
    assert script("train", "resume=nowhere", folder=False).refused("nowhere")
    with FileLock(folder / ".lock"):
        assert script("train", *job, folder="r").refused("Another job is running")
    assert snapshot(folder) == before


def test_a_folder_of_the_users_own_is_not_overwritten(script, job):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    assert script("train", *job, folder="mine").refused("config.yaml")
    assert snapshot(Path("mine")) == {Path("mine/config.yaml"): b"mine"}
    for name in "result.json", "sweep.json":
        Path(name, name).parent.mkdir()
        Path(name, name).write_text("{}")
        assert script("train", *job, folder=name).refused(f"holds {name}")


def test_a_growth_can_be_taken_back_as_far_as_it_was_trained(script, quick, before_step):
    script("train", *quick, folder="r")
    before_step({4: send(signal.SIGINT)})
    assert script("train", "resume=r", "max_steps=5000", folder=False).code == 130
    assert script("train", "resume=r", "max_steps=3", folder=False).refused("shrink")
    assert script("train", "resume=r", "max_steps=6", folder="r").result["step"] == 6


def test_a_signal_during_the_last_save_ends_a_sweep(script, quick, monkeypatch):
    finish = Loop._finish
    monkeypatch.setattr(
        Loop, "_finish", lambda loop, **known: send(signal.SIGTERM)(None) or finish(loop, **known)
    )
    sweep = script("train", "-m", *quick, "seed=0,1")
    statuses = [json.loads(file.read_text())["status"] for file in sweep.folder.glob("*/result.json")]
    assert (sweep.code, statuses) == (143, ["finished"])


def test_changed_data_is_refused_but_moved_data_and_other_hardware_are_not(script, job, before_step):
    write_stories(Path("s.txt"), stories(60))
    straight = script("train", *job, "data.path=s.txt")
    before_step({6: crash})
    stopped = script("train", *job, "data.path=s.txt", folder="r")
    Path("s.txt").rename("t.txt")
    write_stories(Path("s.txt"), stories(61))
    before = snapshot(stopped.folder)
    assert script("train", "resume=r", folder=False).refused("data has changed")
    assert snapshot(stopped.folder) == before
    resumed = script(
        "train", "resume=r", "data.path=t.txt", "hardware.micro_batch_tokens=64", "hardware=cpu", folder="r"
    )
    assert "up to 64 on each" in resumed.out
    assert resumed.result["val_loss"] == pytest.approx(straight.result["val_loss"], abs=1e-4)


def test_length_may_grow_and_is_recorded(script, job):
    assert not script("train", *job, folder="r").result["schedule_changed"]
    grown = script("train", "resume=r", "max_tokens=4096", folder="r")
    assert "Continuing from step 12" in grown.out and grown.result["schedule_changed"]
    assert [row["step"] for row in grown.metrics] == list(range(17))


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "state"])
def test_damaged_checkpoint_falls_back(damage, script, job, before_step):
    straight = script("train", *job)
    before_step({11: crash})
    newest = script("train", *job, folder="r").folder / "checkpoints" / "step-8"
    file = newest / "state.json" if damage == "state" else next(newest.glob("*.distcp"))
    data = file.read_bytes()
    changed = {
        "flip": data[:9000] + b"\x55" * 4 + data[9004:],
        "cut": data[:100],
        "state": data.replace(b'"step": 8', b'"step": 9'),
    }
    file.write_bytes(changed[damage]) if damage in changed else file.unlink()
    with Path("r/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 11, "tra')
    resumed = script("train", *job, folder="r")
    assert "step-8 is damaged" in resumed.err and "from step 4" in resumed.out
    assert weights(resumed.folder) == weights(straight.folder) and losses(resumed) == losses(straight)


def test_full_disk_keeps_the_previous_checkpoint(script, job, before_step, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_step({6: lambda trainer: patch.setattr(torch, "save", full)})
        stopped = script("train", *job, "keep_checkpoints=1", folder="r")
    assert stopped.refused("No space left", "resume=r") and checkpoints(stopped.folder) == ["step-4"]
    assert weights(script("train", *job, folder="r").folder) == weights(script("train", *job).folder)


def test_disk_space_is_checked_first(script, job, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=500_000))
    refused = script("train", *job)
    assert refused.refused("disk space", "keep_checkpoints") and not any(refused.folder.iterdir())


def test_non_finite_steps_are_skipped_and_counted(script, job, before_step):
    hooks = []
    before_step({2: lambda trainer: hooks.append(poison(trainer)), 4: lambda trainer: hooks.pop().remove()})
    outcome = script("train", *job)
    assert outcome.result["skipped_steps"] == 2
    assert [row["step"] for row in outcome.metrics[1:] if row["train_loss"] is None] == [2, 3]


def test_a_stop_among_skipped_steps_saves_as_it_says(script, job, before_step):
    before_step({2: poison, 3: send(signal.SIGINT)})
    stopped = script("train", *job)
    assert "Stopped and saved" in stopped.out and checkpoints(stopped.folder) == ["step-3"]


def test_a_stop_during_the_final_scoring_leaves_a_result_and_continues(script, chat_args, monkeypatch):
    words = [*chat_args, "max_steps=2", "score_samples=2", "task.max_new_tokens=2"]
    with monkeypatch.context() as patch:
        patch.setattr("lmexp.evaluation.scoring.Scoring.run", lambda *_: signal.raise_signal(signal.SIGTERM))
        stopped = script("train", *words, folder="run")
    result = json.loads(Path("run/result.json").read_text())
    assert stopped.code == 143 and "resume=run" in stopped.out and result["status"] == "interrupted"
    finished = script("train", "resume=run", folder="run").result
    assert finished["val_loss"] == result["val_loss"] and "rouge_l" in finished


def test_a_run_of_them_stops_with_the_last_good_checkpoint(script, job, before_step):
    before_step({6: poison})
    stopped = script("train", *job, "max_steps=60")
    assert stopped.refused("diverged", "Lower lr") and checkpoints(stopped.folder) == ["step-4"]
    assert json.loads((stopped.folder / "result.json").read_text())["status"] == "failed"
    assert all(param.isfinite().all() for param in load_model(stopped.folder).parameters())


def test_non_finite_weights_never_reach_a_checkpoint(script, job, before_step):
    before_step({8: lambda trainer: trainer.model.norm.weight.data.fill_(math.inf)})
    stopped = script("train", *job)
    assert stopped.refused("weights are not finite") and checkpoints(stopped.folder) == ["step-4"]


def test_halved_micro_batch_is_remembered(script, job, before_step):
    used = []
    before_step(
        {
            2: lambda trainer: setattr(trainer, "micro_batch_tokens", 64),
            5: crash,
            6: lambda t: used.append(t.micro_batch_tokens),
        }
    )
    script("train", *job, folder="r")
    assert script("train", *job, folder="r").code == 0 and used == [64]


def test_final_never_overwrites_best_and_patience_stops_early(script, job, before_step):
    before_step({5: lambda trainer: trainer.model.norm.weight.data.mul_(-5), 11: crash})
    arguments = [*job, "max_steps=40", "early_stopping_patience=2", "lr=1e-3"]
    script("train", *arguments, folder="r")
    outcome = script("train", *arguments, folder="r")
    result = outcome.result
    assert (result["step"], result["best_step"], result["stopped_early"]) == (12, 4, True)
    for name, key in [("best", "best_val_loss"), ("final", "val_loss")]:
        assert script("evaluate", f"model.path=r/{name}").result["loss"] == pytest.approx(
            result[key], abs=1e-6
        )


def test_previews_change_nothing_and_cannot_end_the_run(script, job, monkeypatch):
    job = [*job, "dropout=0.1"]
    expected = weights(script("train", *job).folder)
    shown = script("train", *job, "previews=[{label: mine, prompt: 'The fox', length: 5}]")
    assert shown.out.count("mine: The fox") == 1 and weights(shown.folder) == expected
    monkeypatch.setattr("lmexp.training.previews.InferenceEngine", None)
    failing = script("train", *job, "previews=null")
    assert "previews failed" in failing.err and weights(failing.folder) == expected


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ([], ["data.fields={text:body}"]),
        (["data.fields={text:body}"], []),
        (["data.fields={text:body}"], ["data.fields={text:body,domain:kind}"]),
        ([], ["+optimizer.seed=3"]),
    ],
)
def test_a_changed_dict_or_an_added_key_is_another_experiment(first, then, script, quick):
    job = [*quick, "optimizer=luminav"]
    script("train", *job, *first, folder="r")
    assert script("train", *job, *then, folder="r").refused("another experiment")
    assert not then or script("train", "resume=r", *then, folder="r").refused()


def test_a_mixture_continues_exactly(script, mixture_args, before_step):
    straight = script("train", *mixture_args)
    before_step({5: send(signal.SIGTERM)})
    assert script("train", *mixture_args, folder="stopped").code == 143
    assert weights(script("train", "resume=stopped", folder="stopped").folder) == weights(straight.folder)
