"""Jobs under a shell, a scheduler and Windows' rules."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lmexp.cli.sweep import VISIBLE_GPUS, restore_visible_gpus
from lmexp.runtime import files
from lmexp.tracking import commands
from lmexp.training.trainer import Trainer
from tests.samples import ROOT

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signal")


@pytest.fixture
def signal_at_step_one(monkeypatch):
    def arrange(name, handler):
        number, step = getattr(signal, name), Trainer.step
        previous[number] = signal.signal(number, handler)
        monkeypatch.setattr(
            Trainer, "step", lambda *arguments: signal.raise_signal(number) or step(*arguments)
        )
        return number

    previous = {}
    yield arrange
    for number, handler in previous.items():
        signal.signal(number, handler)


@posix_only
def test_a_closed_terminal_saves_the_run_unless_it_is_under_nohup(signal_at_step_one, script, quick):
    number = signal_at_step_one("SIGHUP", signal.SIG_DFL)
    stopped = script("train", *quick)
    assert stopped.code == 128 + number and (stopped.folder / "checkpoints/step-1").exists()
    signal.signal(number, signal.SIG_IGN)
    assert script("train", *quick).result["step"] == 2


@posix_only
def test_a_time_limit_saves_the_run_before_the_launcher_requeues_it(signal_at_step_one, script, quick):
    saved = []
    signal_at_step_one("SIGUSR2", lambda *_: saved.extend(Path("r/checkpoints").iterdir()))
    script("train", *quick, folder="r")
    assert [folder.name for folder in saved] == ["step-1"]


def test_a_run_finishes_into_a_closed_pipe_in_a_narrow_encoding_without_posix_modules(chat_args):
    program = (
        "import sys, torch, filelock, psutil\n"  # these choose by the platform, not by what they can import
        "sys.modules.update(dict.fromkeys(['resource', 'fcntl', 'readline', 'termios']))\n"
        "from lmexp.cli import train; train()"
    )
    command = [sys.executable, "-c", program, *chat_args, "max_steps=2", "model=xonelm", "hydra.run.dir=r"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        while b"27e6" not in (line := job.stdout.readline()) and "⟦".encode() not in line:
            assert line, job.stderr.read()
        job.stdout.close()
        assert job.stderr.read() == b"" and job.wait() == 0
    assert '"finished"' in Path("r/result.json").read_text()


@pytest.mark.parametrize(("parent", "shown"), [("2,3", "2,3"), ("all", None)])
def test_a_local_submitit_job_sees_the_gpus_of_its_launch(parent, shown, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"SUBMITIT_EXECUTOR": "local", "CUDA_VISIBLE_DEVICES": "", VISIBLE_GPUS: parent}
    )
    restore_visible_gpus()
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == shown


def test_a_rename_on_windows_waits_for_a_reader(monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], Path.replace

    def held(self, target):
        if refusals:
            raise refusals.pop()
        return replace(self, target)

    monkeypatch.setattr(files, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(Path, "replace", held)
    with files.staged(Path("model")) as stage:
        files.write_text(stage / "a", "whole")
    assert Path("model/a").read_text() == "whole" and not refusals


def test_names_and_commands_suit_windows(monkeypatch):
    assert [files.legal_name(name) for name in ("a:b?.txt", "NUL.txt", "lr=1.", "console")] == [
        "a_b_.txt",
        "_NUL.txt",
        "lr=1_",
        "console",
    ]
    monkeypatch.setattr(commands, "os", SimpleNamespace(name="nt"))
    assert commands.override("resume", "C:/runs/a") == "resume=C:/runs/a"
    assert commands.override("resume", "my runs/a=b") == "\"resume='my runs/a=b'\""
