import pytest
import torch

from lmexp.runtime import hardware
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

    monkeypatch.setattr(hardware, "probe_card", lambda: card)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    auto = Hardware()
    assert (auto.tier, auto.precision, auto.device.type) == (tier, precision, "cuda")


@pytest.mark.parametrize(("has_mps", "tier"), [(True, "mps"), (False, "cpu")])
def test_without_a_card(has_mps, tier, monkeypatch):
    monkeypatch.setattr(hardware, "probe_card", lambda: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert (Hardware().tier, Hardware().precision) == (tier, "fp32")
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        Hardware("pro")


def test_recognizes_the_cpu_allocators_own_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("shapes differ"))
