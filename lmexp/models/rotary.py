"""Rotary positions, with the scalings that pretrained checkpoints use."""

import math
from typing import Any

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.runtime.hardware import upload

SCALING_KEYS = {
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"},
}
INERT_KEYS = {"rope_type", "original_max_position_embeddings", "partial_rotary_factor", "finetuned"}


def rotary_frequencies(head_dim: int, theta: float, scaling: dict[str, Any] | None) -> tuple[Tensor, float]:
    """(head_dim / 2,) radians per position, and the factor that YaRN puts on queries and keys."""
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
    if scaling is None:
        return frequencies, 1.0
    kind, factor = scaling["rope_type"], scaling.get("factor", 1.0)
    if kind not in SCALING_KEYS:
        raise UserError(f"rope_scaling {kind!r} is not supported; lmexp has {', '.join(SCALING_KEYS)}.")
    given = {key for key, value in scaling.items() if value is not None}
    if unknown := given - SCALING_KEYS[kind] - INERT_KEYS:
        raise UserError(f"rope_scaling {kind!r} with {min(unknown)} is not supported.")
    context = scaling.get("original_max_position_embeddings", 0)
    amplitude = 1.0
    # Each scaling keeps a share of every frequency as it is, and slows the rest by `factor`.
    if kind == "linear":
        kept = torch.zeros_like(frequencies)
    elif kind == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    else:
        turns = scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1
        first, last = (
            head_dim * math.log(context / (n * 2 * math.pi)) / (2 * math.log(theta)) for n in turns
        )
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        kept = 1 - ((torch.arange(head_dim // 2, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)
        amplitude = scaling.get("attention_factor") or _yarn_amplitude(factor, scaling)
    return frequencies * kept + frequencies / factor * (1 - kept), amplitude


def _yarn_amplitude(factor: float, scaling: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + scaling["mscale"] * growth) / (1 + scaling["mscale_all_dim"] * growth)
    return 1 + growth


def rotation_at(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    """(tokens, 2, 1, head_dim): the cosines, and the sines with the sign that `rotate` needs."""
    angles = positions[:, None].float() * upload(frequencies, positions.device)
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    return torch.cat([cos, cos, -sin, sin], dim=1).view(len(positions), 2, 1, -1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """x is (tokens, heads, head_dim); entry i is paired with entry i + head_dim / 2, as in transformers."""
    cos, sin = rotation.unbind(1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)
