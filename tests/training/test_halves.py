"""Two halves side by side give the whole micro-batch's result, and the same bytes every time."""

import threading
import time

import pytest
import torch

from lmexp.runtime.threads import side_by_side
from lmexp.training import trainer


@pytest.mark.parametrize("model", ["xonelm", "llama"])
def test_halves_give_the_same_run_and_resume_exactly(model, script, quick, two_threads, monkeypatch):
    calls, real = [], trainer.run_side_by_side
    monkeypatch.setattr(trainer, "run_side_by_side", lambda *given: calls.append(given) or real(*given))
    job = [*quick, f"model={model}", "schedule=constant", "warmup_ratio=0", "hardware.micro_batch_tokens=64"]
    whole = script("train", *job, "max_steps=4", "hardware.threads=1")
    assert not calls and torch.get_num_threads() == 2

    straight, first = script("train", *job, "max_steps=4"), script("train", *job, "max_steps=2")
    later = script("train", f"resume={first.folder}", "max_steps=4", folder=first.folder)
    assert len(calls) == 8 and all(len(batches) > 2 for *_, batches in calls)
    assert straight.result["val_loss"] == pytest.approx(whole.result["val_loss"], abs=1e-4)
    assert len({(each.folder / "final/model.safetensors").read_bytes() for each in (straight, later)}) == 1


@pytest.mark.parametrize("noise", ["dropout=0.1", "neftune_alpha=5"])
def test_a_run_that_draws_random_numbers_is_not_halved(noise, script, quick, two_threads, monkeypatch):
    monkeypatch.setattr(trainer, "run_side_by_side", None)
    assert script("train", *quick, noise).code == 0


def test_two_items_run_at_once_each_on_its_share_of_the_threads(two_threads):
    meeting = threading.Barrier(2, timeout=30)

    def work(item):
        meeting.wait()
        return item, torch.get_num_threads()

    assert list(side_by_side(work, range(6))) == [(item, 1) for item in range(6)]
    assert torch.get_num_threads() == 2


def test_nothing_runs_on_after_an_error(two_threads):
    running = set()

    def work(item):
        running.add(item)
        time.sleep(0.05 * (item + 1))
        running.remove(item)
        return 1 / item

    with pytest.raises(ZeroDivisionError):
        list(side_by_side(work, range(9)))
    assert not running
