import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lmexp.cli.app import CONF
from lmexp.data.batch import Batch
from lmexp.kernels.attention import PACKED_ATTENTION
from lmexp.training.neftune import neftune
from tests.devices.jobs import CHAT, JOBS, TEXT, ragged_log_probs, run_jobs
from tests.samples import ROOT, small_model

WITHOUT_A_MODEL = {"clean", "compare", "dashboard", "doctor", "push", "runs", "scaling"}
WITHOUT_AN_END = {"serve"}  # it has the decoding loop of task=generate


def on_pretend(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr[-3000:]
    return json.loads(Path("found.json").read_text())


def in_folder(name, monkeypatch, tmp_path):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)


def test_the_jobs_cover_every_task_and_quantization():
    words = {word for _, arguments, _ in JOBS.values() for word in arguments} | {"task=pretrain", "task=loss"}
    options = {
        f"{file.parent.name}={file.stem}" for group in ("task", "quant") for file in CONF.glob(f"{group}/*")
    }
    assert options - words == {f"task={name}" for name in WITHOUT_A_MODEL | WITHOUT_AN_END}


def test_the_pretend_accelerator_refuses_and_counts():
    program = """
import json, pytest, torch
from tests.devices.pretend import DEVICE, counts, shapes
x = torch.ones(2, 3).to(DEVICE, non_blocking=True)
for fault in lambda: x + torch.ones(3), x.double, x.numpy:
    pytest.raises((RuntimeError, TypeError), fault)
counts.clear()
(x @ torch.ones(3, 4).to(DEVICE)).sum().item()
json.dump([counts["blocking_transfers"], len(shapes)], open("found.json", "w"))
"""
    assert on_pretend("-c", program) == [2, 1]


def test_neftunes_noise_and_the_rounding_for_a_save_are_computed_on_the_accelerator():
    program = """
import json, torch
from lmexp.data.batch import Batch
from lmexp.models.formats.weights import rounded
from lmexp.training.neftune import neftune
from tests.devices.pretend import DEVICE, counts
from tests.samples import small_model
model, weight = small_model("llama").to(DEVICE), torch.randn(600, 600)
batch = Batch(torch.zeros(9, dtype=torch.long), (4, 5), origins=(0, 5))
tokens = batch.tokens.to(DEVICE)
torch.Tensor.uniform_ = None
with neftune(model, batch, alpha=5, seed=0, step=1):
    is_noisy = model.embedding(tokens).cpu().std(0).min().item() > 0
on_device = weight.to(DEVICE)
counts.clear()
is_same = torch.equal(rounded(on_device, torch.bfloat16, "w"), rounded(weight, torch.bfloat16, "w"))
json.dump([is_noisy, is_same, counts["launches"] > 10], open("found.json", "w"))
"""
    assert on_pretend("-c", program) == [True, True, True]


def test_every_task_gives_the_cpus_result_on_the_pretend_accelerator(monkeypatch, tmp_path):
    found = on_pretend("-m", "tests.devices.jobs", "jobs")
    in_folder("cpu", monkeypatch, tmp_path)
    assert found == pytest.approx(run_jobs("hardware=cpu"), rel=2e-3)


def test_a_step_waits_for_the_device_at_most_twice_and_shapes_are_bounded():
    ragged = [*CHAT, "max_steps=12", "size.dim=32"]
    runs = [
        ragged,
        [*ragged, "model=llama", "optimizer=adamw"],
        [*TEXT, "hardware.precision=fp16", "dropout=0.1"],
    ]
    for arguments, costs in on_pretend("-m", "tests.devices.jobs", "steps", *map(" ".join, runs)).items():
        # The first steps also check the fast paths, and send tables that are then kept.
        assert max(cost["blocking_transfers"] for cost in costs[2:]) <= 2, arguments
        # A size that the first step lacked comes from the data, and must be one of four for each doubling.
        new_sizes = set(costs[-1]["sizes"]) - set(costs[0]["sizes"])
        assert all(int(f"{size:b}".rstrip("0"), 2) < 8 for size in new_sizes), (arguments, new_sizes)


def test_sequences_of_unequal_lengths_decode_as_on_the_cpu():
    found = on_pretend("-m", "tests.devices.jobs", "ragged")
    for name, expected in ragged_log_probs("cpu").items():
        assert len(expected) == 12 and found[name] == pytest.approx(expected, abs=1e-5), name


def test_a_rounds_launches_and_waits_do_not_grow_from_2_sequences_to_64():
    for name, (few, many) in on_pretend("-m", "tests.devices.jobs", "rounds").items():
        assert 0 < many["blocking_transfers"] <= few["blocking_transfers"], name
        # Whether any sequence kept all of a draft's tokens decides a few launches. One for each sequence would be 62.
        assert 0 < many["launches"] <= few["launches"] + (20 if name == "drafted" else 0), name


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("auto", 5e-2)])
def test_every_task_gives_the_cpus_result_on_a_gpu(precision, tolerance, monkeypatch, tmp_path, capsys):
    found = run_jobs("hardware=auto", f"hardware.precision={precision}")
    warnings = capsys.readouterr().err
    assert "failed its check" not in warnings
    if precision == "auto" and torch.cuda.get_device_capability() >= (8, 0):
        assert "Flash attention" not in warnings  # under QLoRA too
    in_folder("cpu", monkeypatch, tmp_path)
    expected = run_jobs("hardware=cpu")
    del found["generate"], expected["generate"]  # rounding can turn a sample
    assert found == pytest.approx(expected, rel=tolerance)


@pytest.mark.gpu
def test_sequences_of_unequal_lengths_decode_on_a_gpu_as_on_the_cpu():
    found = ragged_log_probs("cuda")
    for name, expected in ragged_log_probs("cpu").items():
        assert found[name] == pytest.approx(expected, abs=1e-2), name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_flash", [True, False])
@pytest.mark.parametrize("options", [{"windows": [100, None], "max_positions": 2048}, {"chunk_size": 600}])
def test_long_windows_in_bf16_give_the_gradients_of_fp32(device, has_flash, options, monkeypatch):
    monkeypatch.setattr(PACKED_ATTENTION, "is_avoided", not has_flash)
    model = small_model("llama" if "windows" in options else "xonelm", **options)
    batch = Batch.from_documents([torch.randint(64, (length,)).tolist() for length in (1300, 700, 1)])
    probe, gradients = torch.randn(2001, model.embedding.embedding_dim), []
    for place, is_mixed in ("cpu", False), (device, True):
        with torch.autocast(place, torch.bfloat16, enabled=is_mixed):
            hidden = model.to(place).hidden_states(batch.to(torch.device(place)))
        [gradient] = torch.autograd.grad(hidden, model.embedding.weight, probe.to(hidden))
        gradients.append(gradient.cpu())
    assert (gradients[1] - gradients[0]).norm() < 0.15 * gradients[0].norm()


@pytest.mark.gpu
def test_neftunes_noise_on_a_gpu_does_not_depend_on_the_micro_batch():
    model = small_model("llama").cuda()

    def embedded(lengths, origins):
        batch = Batch(torch.zeros(sum(lengths), dtype=torch.long), lengths, origins=origins)
        with neftune(model, batch, alpha=5, seed=0, step=1):
            return model.embedding(batch.tokens.cuda())

    both = embedded((4, 5), (0, 5))
    assert torch.equal(both[4:], embedded((5,), (5,))) and not torch.equal(both[0], both[1])
