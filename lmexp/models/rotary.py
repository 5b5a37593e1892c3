"""Rotary positions, with the scalings that pretrained checkpoints use."""

import math
from typing import Any

import torch
from torch import Tensor

from lmexp.checks import UserError


def rotary_frequencies(head_dim: int, theta: float, scaling: dict[str, Any] | None) -> tuple[Tensor, float]:
    """(head_dim / 2,) radians per position, and the factor that YaRN puts on queries and keys."""
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
    if scaling is None:
        return frequencies, 1.0
    kind, factor = scaling["rope_type"], scaling.get("factor", 1.0)
    context = scaling.get("original_max_position_embeddings", 0)
    amplitude = 1.0
    # Each scaling keeps a share of every frequency as it is, and slows the rest by `factor`.
    if kind == "linear":
        kept = torch.zeros_like(frequencies)
    elif kind == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    elif kind == "yarn" and not scaling.get("mscale"):
        turns = scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1
        first, last = (
            head_dim * math.log(context / (n * 2 * math.pi)) / (2 * math.log(theta)) for n in turns
        )
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        kept = 1 - ((torch.arange(head_dim // 2, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)
        amplitude = scaling.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    else:
        name = "yarn with mscale" if kind == "yarn" else kind
        raise UserError(f"rope_scaling {name!r} is not supported; lmexp has linear, llama3 and yarn.")
    return frequencies * kept + frequencies / factor * (1 - kept), amplitude


def rotation_at(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    """(tokens, 2, 1, head_dim): the cosines, and the sines with the sign that `rotate` needs."""
    angles = positions[:, None].float() * frequencies.to(positions.device)
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    return torch.cat([cos, cos, -sin, sin], dim=1).view(len(positions), 2, 1, -1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """x is (tokens, heads, head_dim); entry i is paired with entry i + head_dim / 2, as in transformers."""
    cos, sin = rotation.unbind(1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)
