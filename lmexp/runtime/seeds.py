"""Random numbers as a function of (seed, purpose, step), so that no generator state is ever stored."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # of a 32-bit xorshift-multiply hash


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def uniform_at(counters: Tensor) -> Tensor:
    """For each integer, a number in [0, 1) with 16 random bits. It is the same on every device."""
    noise = counters & 0xFFFFFFFF
    for shift, multiplier in zip((16, 15), HASH_MULTIPLIERS, strict=True):
        noise = ((noise ^ (noise >> shift)) * multiplier) & 0xFFFFFFFF
    return (noise >> 16) / 65536


@contextmanager
def seeded(device: torch.device, *parts: int | str) -> Iterator[None]:
    """Seed torch's global generators for the block, and put their state back after it."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        seed = derive_seed(*parts)
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.get_device_module(device).manual_seed(seed)
        yield
