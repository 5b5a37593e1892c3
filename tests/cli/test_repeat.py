"""`repeat=`: an earlier run's command, with a change."""

from pathlib import Path

import pytest

import lmexp
from lmexp.tracking.runs import read_config
from tests.outcomes import weights


def test_it_gives_the_run_that_the_whole_command_would(script, quick):
    first = script("train", *quick, "lr=1e-2", "weight_decay=0.3", "wandb.name=first")
    assert weights(script("train", f"repeat={first.folder}").folder) == weights(first.folder)

    changed = script("train", "optimizer=muon", f"repeat={first.folder}", "~lr", "max_tokens=800")
    others = [word for word in quick if not word.startswith(("optimizer", "max_steps"))]
    typed = script("train", *others, "weight_decay=0.3", "optimizer=muon", "max_tokens=800")
    assert read_config(changed.folder) == read_config(typed.folder)
    assert "weight_decay=0.3" in changed.out.splitlines()[0]
    assert lmexp.train(repeat=changed.folder, seed=1)["step"] == typed.result["step"]


def test_it_finds_the_users_files_and_sweeps_and_takes_an_extended_length(script, quick):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text(
        "# @package _global_\ngrad_clip: 0.5\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '3,4'}}}"
    )
    sweep = script("train", "-m", "--config-dir=own", "experiment=mine", *quick)
    assert script("train", f"repeat={sweep.folder}").refused("name one of its runs")
    [job] = sweep.folder.glob("*seed=4*")
    again = script("train", f"repeat={job}")
    assert weights(again.folder) == weights(job) and read_config(again.folder)["grad_clip"] == 0.5

    plain = script("train", *quick)
    script("train", f"resume={plain.folder}", "max_steps=3", folder=plain.folder)
    swept = script("train", "-m", f"repeat={plain.folder}", "lr=1e-3,1e-2")
    assert [read_config(file.parent)["max_steps"] for file in swept.folder.glob("*/result.json")] == [3, 3]


@pytest.mark.parametrize(
    ("name", "place", "message"), [("train", "gone", "path"), ("evaluate", "r", "train.py")]
)
def test_what_cannot_be_repeated_is_refused(name, place, message, script, quick):
    script("train", *quick, folder="r")
    assert script(name, f"repeat={place}").refused("repeat:", message)
