import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest

import lmexp
from lmexp.runtime.files import disk_usage
from lmexp.tracking.runs import lock_of
from tests.plugins import stop_at_step


def files():
    return {file for file in Path("outputs").rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.fixture
def outputs(script, quick):
    finished = script("train", *quick, folder="outputs/finished")
    with stop_at_step(1):
        script("train", *quick, folder="outputs/[b]stopped")
    for name in "running", "killed", "damaged":
        shutil.copytree(finished.folder, f"outputs/{name}")
    Path("outputs/killed/result.json").unlink()
    Path("outputs/damaged/result.json").write_text("{")
    script("train", "-m", *quick, "lr=1e-3,-1", "keep_checkpoints=1", folder="outputs/sweep")
    with lock_of(Path("outputs/running")):
        yield finished


def test_runs_lists_state_headline_and_size(outputs, script):
    before = files()
    rows = {Path(row["folder"]).name: row for row in lmexp.evaluate("task=runs")["runs"]}
    assert sorted(row["state"] for row in rows.values()) == [
        "failed", "finished", "finished", "interrupted", "killed", "running", "unreadable",
    ]  # fmt: skip
    assert (rows["finished"]["headline"], rows["finished"]["value"]) == (
        "best_val_loss",
        outputs.result["best_val_loss"],
    )
    shared = Path("outputs/finished/best/model.safetensors").stat().st_size
    assert rows["finished"]["bytes"] == rows["running"]["bytes"] - shared  # the copy has no links
    shown = script("evaluate", "task=runs", folder=False).out
    assert "outputs/[b]stopped" in shown and f"best_val_loss {outputs.result['best_val_loss']:.4f}" in shown
    assert files() == before and len(list(Path("outputs").iterdir())) == 6
    assert script("evaluate", "task=runs", "task.path=gone", folder=False).refused("task.path", "gone")


def test_runs_shows_dates_the_settings_that_differ_and_a_sweep_as_one_line(script, quick):
    script("train", *quick, "seed=7", folder="outputs/first")
    sweep = script("train", "-m", *quick, "lr=1e-3,1e-2", folder="outputs/sweep")
    moment = datetime(2020, 5, 17, 9, 30).timestamp()
    os.utime("outputs/first/config.yaml", (moment, moment))
    shown = script("evaluate", "task=runs", folder=False).out
    first, second = (" ".join(line.split()) for line in shown.splitlines() if line.startswith(" outputs/"))
    assert first.startswith("outputs/first 2020-05-17 09:30 pretrain seed=7 finished best_val_loss")
    best = min(json.loads(file.read_text())["best_val_loss"] for file in sweep.folder.glob("*/result.json"))
    assert f"pretrain lr=0.001,0.01 2 finished best_val_loss {best:.4f} at best" in second
    assert "optimizer=adamw" in shown.partition("All have")[2]
    assert script("evaluate", "task=runs", "task.path=outputs/sweep", folder=False).out.count("finished") == 2


def test_clean_shows_first_and_takes_only_finished_runs_checkpoints(outputs, script):
    Path("outputs/sweep/.stale/old.1").mkdir(parents=True)
    Path("outputs/sweep/.stale/old.1/result.json").write_text("{}")
    before, size = files(), disk_usage(Path("outputs"))
    shown = script("evaluate", "task=clean", folder=False).out
    assert files() == before and "outputs/finished/checkpoints" in shown and "task.confirm=true" in shown

    result = lmexp.evaluate("task=clean", "task.confirm=true")
    assert result["bytes"] == size - disk_usage(Path("outputs")) > 0
    removed = before - files()
    assert {file.parts[1] for file in removed} == {"finished", "sweep"}
    assert all({"checkpoints", ".stale"} & set(file.parts) for file in removed)
    assert script("train", "resume=outputs/[b]stopped".replace("=", '="') + '"', folder=False).code == 0


def test_best_and_final_share_their_bytes_only_while_they_are_equal(script, quick):
    best, final = (Path("r", name, "model.safetensors") for name in ("best", "final"))
    assert script("train", *quick, folder="r").result["best_step"] == 2 and best.samefile(final)
    kept = Path("kept")
    kept.hardlink_to(best)
    content = kept.read_bytes()
    script("train", "resume=r", "max_steps=4", folder="r")
    assert kept.read_bytes() == content != final.read_bytes()

    assert script("train", *quick, "lr=5", folder="worse").result["best_step"] == 0
    assert not Path("worse/best/model.safetensors").samefile("worse/final/model.safetensors")
    assert json.loads(Path("worse/final/lmexp.json").read_text())["step"] == 2


def test_clean_leaves_a_users_files_and_follows_no_link(script, quick, monkeypatch):
    monkeypatch.setenv("LMEXP_CACHE", "cache")
    for folder in "outputs/a", "outputs/z", "elsewhere":
        script("train", *quick, folder=folder)
    Path("outputs/latest").symlink_to("a")
    Path("outputs/other").symlink_to("../elsewhere")
    Path("outputs/sweep/.stale/old.1").mkdir(parents=True)
    script("train", "-m", *quick, folder="outputs/sweep")
    notes = [
        Path(place, "note.txt")
        for place in (
            "outputs/a/checkpoints",
            "outputs/a/checkpoints/step-2",
            "outputs/sweep/.stale/old.1",
            "cache/stores",
        )
    ]
    for note in notes:
        note.write_text("mine")
    lmexp.evaluate("task=clean", "task.confirm=true", "task.cache=true")
    places = "outputs/a/checkpoints", "outputs/z/checkpoints", "outputs/sweep/.stale", "cache/stores"
    assert {file for place in places for file in Path(place).rglob("*") if file.is_file()} == set(notes)
    assert Path("elsewhere/checkpoints/step-2/state.json").exists()
    assert script("train", "resume=outputs/a", "max_steps=4", folder=False).refused("kept no checkpoint")
