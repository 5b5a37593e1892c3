"""A sweep's small jobs, side by side in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from omegaconf import OmegaConf

from lmexp.cli import workers
from lmexp.runtime import hardware
from tests.samples import ROOT, stories, write_stories

pytestmark = pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="needs two cores")


@pytest.mark.parametrize(
    ("changes", "jobs", "share"),
    [
        ([], 12, (8, 1)),
        ([], 3, (3, 2)),
        (["hardware.threads=4"], 12, (2, 4)),
        (["hardware.threads=8"], 12, None),
        (["hardware.tier=pro"], 12, None),
        (["model.dim=512", "model.num_layers=12"], 12, None),
        (["model.dim=null"], 12, None),
        (["max_steps=10"], 12, None),
        ([], 1, None),
    ],
)
def test_which_jobs_share_eight_cores(changes, jobs, share, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(hardware, "machine_memory_bytes", lambda: 32 << 30)
    config = OmegaConf.from_dotlist(["model.dim=128", "model.num_layers=4", "hardware.tier=cpu", *changes])
    found = workers._share(config, jobs)
    assert found == share if share else found[0] < 2


def start(*words):
    command = [sys.executable, ROOT / "train.py", "-m", *words, "hydra.sweep.dir=sweep"]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    return subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def logged_steps():
    """A sweep's jobs are quiet, so their files tell how far they are. A row is one step."""
    return {file: file.read_bytes().count(b"train_loss") for file in Path("sweep").glob("*/metrics.jsonl")}


def until_both_train(sweep):
    before = logged_steps()
    while sum(count > before.get(file, 1) for file, count in logged_steps().items()) < 2:
        assert sweep.poll() is None, sweep.communicate()[0]
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="signals")
def test_they_stop_with_the_sweep_and_end_as_they_would_alone(script, quick):
    job = [*quick, "max_steps=200", "save_interval=5", "eval_interval=200", "log_interval=1"]
    words = [*job, "lr=0.01,0.02,-1"]

    for number in signal.SIGINT, signal.SIGHUP:
        sweep = start(*words)
        until_both_train(sweep)
        os.killpg(sweep.pid, number)  # as a terminal does
        out = sweep.communicate()[0]
        assert sweep.returncode == 128 + number and "Traceback" not in out, out
        assert out.count("Stopped and saved") == 2, out

    sweep = start(*words)
    until_both_train(sweep)
    children = psutil.Process(sweep.pid).children()
    next(each for each in children if "spawn_main" in str(each.cmdline())).kill()
    out = sweep.communicate(timeout=60)[0]
    assert sweep.returncode == 1 and "A job's process was killed" in out and "Traceback" not in out, out

    sweep = start(*words)
    until_both_train(sweep)
    children = psutil.Process(sweep.pid).children()
    sweep.kill()
    sweep.communicate(timeout=30)  # the pipe closes with the last worker
    _, alive = psutil.wait_procs(children, timeout=5)
    assert all(each.status() == "zombie" for each in alive)

    sweep = start(*words)
    out = sweep.communicate()[0]
    assert sweep.returncode == 1 and "2 finished, 1 failed" in out and "Traceback" not in out, out
    [folder] = Path("sweep").glob("lr=0.02,*")
    alone = script("train", *job, "lr=0.02").folder
    assert len({(each / "final/model.safetensors").read_bytes() for each in (folder, alone)}) == 1
    assert "threads: 1" in (folder / "config.yaml").read_text()
    assert json.loads((folder / "result.json").read_text())["step"] == 200


@pytest.mark.slow
def test_a_contests_runs_print_a_line_each(quick):
    contest = "search=contest", "search.tune=[]", "search.max_seeds=3", "max_steps=50", "eval_interval=50"
    leaky = f"data.val_path={write_stories(Path('val.txt'), stories(10))}"
    printed = start(*quick, *contest, leaky, "lr=1e-3,1e-2").communicate(timeout=300)[0]
    results = {file.parent.name: json.loads(file.read_text()) for file in Path("sweep").glob("*/result.json")}
    assert len(results) >= 6 and "is better than" in printed and "Finished at step" not in printed
    assert all(
        f"] best_val_loss {result['best_val_loss']:.4f}  sweep/{name}" in printed
        for name, result in results.items()
    )
    assert printed.count("also occurs in training, so") == 1  # for all workers
