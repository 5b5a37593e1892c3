"""The real wandb client against a stand-in server."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import wandb

from lmexp.tracking.services import wandb_run
from tests.stand_ins import Wandb, serving


@pytest.fixture
def server(monkeypatch):
    stand_in = Wandb()
    with serving(lambda *request: stand_in.answer(*request)) as address:
        stand_in.answer = stand_in
        monkeypatch.setenv("WANDB_BASE_URL", address)
        monkeypatch.setenv("WANDB_API_KEY", Wandb.key)
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setattr(wandb_run, "_unreachable", set())
        wandb.teardown()
        yield stand_in
        wandb.teardown()


def trained_steps(run):
    return [row["step"] for row in map(json.loads, run["wandb-history.jsonl"]) if "train/lr" in row]


def test_wandbs_own_variables_are_honoured_below_lmexps_settings(server, script, quick, monkeypatch):
    variables = {
        "PROJECT": "p",
        "ENTITY": "team",
        "NAME": "n",
        "TAGS": "a,b",
        "RUN_GROUP": "g",
        "NOTES": "hi",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb.teardown()
    outcome = script("train", *quick)
    assert script("train", *quick, "wandb.project=mine", "wandb.name=own", "wandb.tags=[c]").code == 0
    keys = "project", "entity", "displayName", "tags", "groupName", "notes"
    assert [[run["settings"][key] for key in keys] for run in server.runs.values()] == [
        ["p", "team", "n", ["a", "b"], "g", "hi"],
        ["mine", "team", "own", ["c"], "g", "hi"],
    ]
    assert not any(
        Wandb.key.encode() in file.read_bytes() for file in outcome.folder.rglob("*") if file.is_file()
    )


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_continued_run_is_one_run_whose_summary_has_the_lowest_loss(
    mode, server, script, quick, monkeypatch
):
    monkeypatch.setattr(wandb.Settings, "timespec", "20260101_000000")  # both parts start in one second
    job = [*quick, "log_interval=1", "lr=3", "warmup_ratio=1", f"wandb.mode={mode}"]  # so the loss rises
    first = script("train", *job)
    later = script("train", f"resume={first.folder}", "max_steps=4", folder=first.folder)
    for command in re.findall("wandb sync [^&\n]+", later.out):
        subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True, capture_output=True)
    [run] = server.runs.values()
    losses = [row["val_loss"] for row in later.metrics if "val_loss" in row]
    assert trained_steps(run) == [1, 2, 3, 4] and min(losses) < min(losses[2:])
    summary = json.loads(run["wandb-summary.json"][-1])
    assert summary["validation/loss"]["min"] == min(losses)
    assert summary["domains/stories"]["min"] == pytest.approx(min(losses))


def test_a_server_that_does_not_answer_is_waited_for_once_and_the_runs_are_offline(
    server, script, quick, monkeypatch
):
    server.answer = lambda *request: (503, {})
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    sweep = script("train", "-m", *quick, "seed=0,1")
    assert sweep.code == 0 and sweep.err.count("logged offline") == 1 and sweep.out.count("wandb sync") == 1


def test_a_server_that_takes_nothing_more_does_not_hold_the_job(server, script, quick, monkeypatch):
    server.stalled = True
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    outcome = script("train", *quick)
    assert outcome.result["status"] == "finished" and len(server.runs) == 1
    server.stalled = False


def test_the_doctor_tells_whether_the_key_is_accepted(server, monkeypatch):
    from lmexp.tasks.evaluate.doctor import _wandb

    assert _wandb(network=True) == "logged in"
    server.answer = lambda *request: (401, {"errors": [{"message": "user is not logged in"}]})
    wandb.teardown()
    assert "wandb login" in _wandb(network=True)
