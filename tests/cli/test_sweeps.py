"""How a sweep ends, repeats and grows."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lmexp.cli.folders import job_name
from lmexp.tracking import sweeps
from lmexp.training.trainer import Trainer
from tests.outcomes import follow
from tests.samples import ROOT


@pytest.fixture
def steps(monkeypatch):
    """The (lr, seed) of each job that trains. One with lr=0.5 fails, and lr=0.25 is interrupted, once."""
    trained, step = [], Trainer.step

    def recording(self, number, lr):
        job = self.settings.lr, self.settings.seed
        if number == 1:
            trained.append(job)
            if job[0] == 0.5 and trained.count(job) == 1:
                raise RuntimeError("[red]a fault[/red]")
            if job[0] == 0.25 and trained.count(job) == 1:
                signal.raise_signal(signal.SIGTERM)
        return step(self, number, lr)

    monkeypatch.setattr(Trainer, "step", recording)
    return trained


def test_a_failure_is_reported_and_the_next_commands_do_only_what_is_left(script, quick, steps):
    first = script("train", "-m", *quick, "lr=0.5,0.001,0.01", folder="my sweep é=1")
    assert first.code == 1 and "2 finished, 1 failed" in first.out
    assert re.search(r"^ 1 +0.01 .*\n 2 +0.001 ", first.out, re.M)
    assert re.search(r"lr=0.5 +failed: RuntimeError: \[red\]a fault\[/red\]", first.out)
    winner = re.search(r"winner +(.*)", first.out)[1]
    assert "lr=0.01," in winner and Path(winner, "model.safetensors").exists()
    assert "a fault" in (first.folder / "report.html").read_text()

    grown = follow(script, first, "the best two on fresh seeds")
    assert grown.code == 0 and "6 finished, 0 failed" in grown.out
    assert (
        steps[3:] == [(lr, seed) for lr in (0.01, 0.001) for seed in (1, 2, 3)] and "retry" not in grown.out
    )
    assert "lr=0.01 is better than lr=0.001" in grown.out

    retried = follow(script, first, "retry what failed")
    assert retried.code == 0 and steps[9:] == [(0.5, 0)] and "3 finished, 0 failed" in retried.out
    assert len([entry for entry in first.folder.iterdir() if entry.is_dir()]) == 3
    assert follow(script, retried, "compare").code == follow(script, retried, "try the winner").code == 0


def test_a_stopped_sweep_says_how_to_continue(script, quick, steps):
    stopped = script("train", "-m", *quick, "lr=0.01,0.25,0.02")
    assert stopped.code == 143 and "was stopped: 1 finished" in stopped.out
    assert "interrupted at step 1" in stopped.out
    assert "3 finished" in follow(script, stopped, "continue").out
    assert steps == [(0.01, 0), (0.25, 0), (0.02, 0)]


def test_a_sweep_in_which_nothing_finishes(script, quick):
    failed = script("train", "-m", *quick, "lr=-1,-2")
    assert failed.code == 1 and "0 finished, 2 failed" in failed.out and "winner" not in failed.out
    mistyped = script("train", "-m", "lrr=1,2")
    assert mistyped.refused("Did you mean lr?") and not mistyped.folder.exists()


def test_changed_data_is_refused_and_the_old_result_kept(script, quick, text_file):
    Path("own.txt").write_text(text_file.read_text())
    words = ["-m", *quick, "data.path=own.txt", "lr=0.01"]
    [result] = script("train", *words, folder="sweep").folder.glob("*/result.json")
    before = result.read_bytes()
    Path("own.txt").write_text(text_file.read_text().replace("cat", "bat"))
    again = script("train", *words, folder="sweep")
    assert again.code == 1 and "failed: The data has changed" in again.out and result.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]], ids=min)
def test_launchers(launcher, script, quick, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    name, *options = launcher
    sweep = script("train", "-m", *quick, "lr=-1,0.01", f"hydra/launcher={name}", *options)
    assert sweep.code == 1 and "1 finished, 1 failed" in sweep.out and "greater than 0" in sweep.out
    [result] = sweep.folder.glob("lr=0.01,*/result.json")
    alone = script("train", *quick, "lr=0.01")
    assert json.loads(result.read_text())["val_loss"] == pytest.approx(alone.result["val_loss"], abs=1e-5)


def test_job_names():
    sweeps.begin(Path("sweep"), ["lr", "data.path"])

    def name(*overrides):
        return job_name(overrides, "sweep")

    assert name("task=sft", "lr=0.1", "wandb.name=x") == name("lr=0.1", "task=sft") == "lr=0.1,task=sft"
    paths = [name(f"data.path={path}") for path in ("/a/x.txt", "/b/x.txt", '"../é, x.txt"')]
    assert len(set(paths)) == 3 and all(re.fullmatch(r"data.path=x.txt,\w{6}", each) for each in paths)
    many = [f"key{n}={n}" for n in range(40)]
    long = {name(*many, "lr=0.1"), name(*many[1:], "lr=0.1")}
    assert len(long) == 2 and all(re.fullmatch(r"lr=0.1,\w{6}", each) for each in long)
    sweeps.begin(Path("sweep"), [word.partition("=")[0] for word in many])
    assert name(*many, "lr=1") != name(*many, "lr=2") and len(name(*many)) < 255


def test_a_second_launch_on_a_live_sweep_is_refused(script, quick, monkeypatch):
    step, seconds = Trainer.step, []

    def launching_again(self, number, lr):
        words = ["-m", *quick, "lr=0.02", "hydra.sweep.dir=live"]
        if number == 1:
            command = [sys.executable, ROOT / "train.py", *words]
            seconds.append(subprocess.run(command, capture_output=True, text=True))
        return step(self, number, lr)

    monkeypatch.setattr(Trainer, "step", launching_again)
    first = script("train", "-m", *quick, "lr=0.01", folder="live")
    assert first.code == 0 and "1 finished" in first.out
    assert seconds[0].returncode == 1 and "Another sweep is running" in seconds[0].stderr


def test_the_advised_grid_is_not_handed_to_another_sweeper(script, quick):
    Path("own/hydra/sweeper").mkdir(parents=True)
    # Hydra loads sweepers only from its own packages, so this is its plain one, in batches.
    Path("own/hydra/sweeper/sampling.yaml").write_text("defaults: [basic]\n")
    words = ["--config-dir=own", "hydra/sweeper=sampling", "hydra.sweeper.max_batch_size=1"]
    advised = re.search(r"on fresh seeds +(.*)", script("train", "-m", *words, *quick, "lr=0.01,0.02").out)[1]
    assert "sweeper" not in advised and "--config-dir=own" in advised and "seed=1,2,3" in advised


def test_a_swept_group_takes_keys_that_the_default_option_lacks(script, quick):
    Path("own/data").mkdir(parents=True)
    Path("own/data/cleaned.yaml").write_text("defaults: [text, _self_]\ndedup: near\n")
    words = ["-m", "--config-dir=own", *(word for word in quick if word != "data=text"), "data=text,cleaned"]
    sweep = script("train", *words)
    assert sweep.code == 0 and "2 finished" in sweep.out and "winner" in sweep.out
    assert "Did you mean data.val_path" in script("train", *words, "data.valpath=x").err
