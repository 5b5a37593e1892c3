import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from lmexp.runtime import gpus, hardware
from lmexp.runtime.hardware import (
    Card,
    Hardware,
    is_out_of_memory,
    micro_batch_tokens_of,
    precision_of,
    tier_of,
)

MIB = 2**20


@pytest.mark.parametrize(
    ("card", "tier", "precision", "sequences"),
    [
        (Card("GTX 1080", 8114 * MIB, (6, 1)), "budget", "fp32", 1),
        (Card("RTX 2080 Ti", 11004 * MIB, (7, 5)), "budget", "fp16", 1),
        (Card("T4", 15095 * MIB, (7, 5)), "entry", "fp16", 2),
        (Card("RTX 3060", 11919 * MIB, (8, 6)), "entry", "bf16", 2),
        (Card("RTX 4090", 24111 * MIB, (8, 9)), "pro", "bf16", 4),
        (Card("A100 40GB", 40339 * MIB, (8, 0)), "high", "bf16", 8),
        (Card("A100 80GB", 81037 * MIB, (8, 0)), "ultra", "bf16", 16),
        (Card("H100", 81008 * MIB, (9, 0)), "ultra", "bf16", 16),
    ],
)
def test_described_cards(card, tier, precision, sequences, monkeypatch):
    assert (tier_of(card), precision_of(card)) == (tier, precision)
    assert micro_batch_tokens_of(tier, width=1280, layers=24) == sequences * 2048
    assert micro_batch_tokens_of(tier, width=512, layers=12) > sequences * 2048

    monkeypatch.setattr(hardware, "probe_card", lambda index: card)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    auto = Hardware()
    assert (auto.tier, auto.precision, auto.device.type) == (tier, precision, "cuda")


@pytest.mark.parametrize(("has_mps", "tier"), [(True, "mps"), (False, "cpu")])
def test_without_a_card(has_mps, tier, monkeypatch):
    monkeypatch.setattr(hardware, "probe_card", lambda index: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert (Hardware().tier, Hardware().precision) == (tier, "fp32")
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        Hardware("pro")


def test_recognizes_the_cpu_allocators_own_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("shapes differ"))


def test_a_tiny_model_stays_on_a_macs_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "probe_card", lambda index: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    tiny, small = Hardware(model_size=128 * 4), Hardware(model_size=256 * 8)
    assert (tiny.tier, small.tier, Hardware("mps", model_size=1).tier) == ("cpu", "mps", "mps")
    assert "hardware=mps" in tiny.note


@pytest.mark.parametrize(
    ("cuda", "driver", "card", "words"),
    [
        (None, "581.2", None, ["for CPUs only", "RTX"]),
        ("13.0", "535.104.05", None, ["needs driver 580", "535.104.05", "CUDA 12.6"]),
        ("13.0", "581.2", Card("V100", 16000 * MIB, (7, 0)), ["no kernels for the V100", "CUDA 12.6"]),
    ],
)
def test_a_job_says_why_a_gpu_is_unused(cuda, driver, card, words, script, quick, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(gpus, "driver", lambda: ("RTX", driver))
    monkeypatch.setattr(gpus, "card_at", lambda index: card)
    described = {
        "is_available": lambda: bool(card),
        "device_count": lambda: 1,
        "get_arch_list": lambda: ["sm_75", "sm_120"],
    }
    described = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**described)})
    monkeypatch.setattr(gpus, "torch", described)
    monkeypatch.setattr(hardware, "torch", described)
    outcome = script("train", *quick, "hardware=auto")
    assert outcome.code == 0 and all(word in outcome.err for word in words)
    assert script("train", *quick, "hardware=pro").refused(*words)


@pytest.mark.parametrize(
    ("system", "release", "expandable"),
    [
        ("Linux", "6.8.0-generic", True),
        ("Linux", "5.15.167.4-microsoft-standard-WSL2", False),
        ("Windows", "11", False),
    ],
)
def test_expandable_segments_are_for_plain_linux(system, release, expandable, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(gpus, "platform", SimpleNamespace(system=lambda: system, release=lambda: release))
    gpus.configure_allocator()
    assert bool(os.environ) == expandable


def test_jobs_that_run_side_by_side_get_their_own_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with ExitStack() as running:
        first = running.enter_context(gpus.free_gpu(tmp_path))
        with gpus.free_gpu(tmp_path) as second:
            third = running.enter_context(gpus.free_gpu(tmp_path))
        later = [running.enter_context(gpus.free_gpu(tmp_path)) for _ in range(2)]
    assert [first, second, third, *later] == [0, 1, 2, 1, 0]
