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
INERT_KEYS = {"rope_type", "finetuned"}
ORIGINAL = "original_max_position_embeddings"
LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def complete_scaling(given: dict[str, Any] | None, max_positions: int) -> dict[str, Any] | None:
    """Checks `rope_scaling`, and fills in what it leaves out as transformers would for this context.

    The result no longer depends on `max_positions`, so raising that later leaves the frequencies as they are.
    """
    if not given:
        return None
    scaling = dict(given)
    older_name = scaling.pop("type", None)
    kind = scaling["rope_type"] = scaling.get("rope_type") or older_name
    if kind == "default":
        return None
    if not isinstance(kind, str):
        raise UserError("rope_scaling needs a rope_type, as in {rope_type: yarn, factor: 4}.")
    if kind not in SCALING_KEYS:
        raise UserError(f"rope_scaling {kind!r} is not supported; lmexp has {', '.join(SCALING_KEYS)}.")
    if scaling.get("partial_rotary_factor") == 1:
        del scaling["partial_rotary_factor"]
    for key, value in scaling.items():
        if value is None or key in INERT_KEYS:
            continue
        if key not in SCALING_KEYS[kind] | {ORIGINAL}:
            raise UserError(f"rope_scaling {kind!r} with {key} is not supported.")
        is_number = isinstance(value, int | float) and 0 <= value < math.inf
        if not is_number or (value == 0 and key in ("factor", ORIGINAL)):
            raise UserError(f"rope_scaling: {key}={value} is not valid. Give a positive number.")
    if kind != "linear":
        scaling[ORIGINAL] = scaling.get(ORIGINAL) or max_positions
    if scaling.get("factor") is None:
        if kind != "yarn":
            raise UserError(f"rope_scaling {kind!r} needs a factor, as in {{rope_type: {kind}, factor: 4}}.")
        scaling["factor"] = max_positions / scaling[ORIGINAL]
    scaling["factor"] = float(scaling["factor"])
    if kind == "llama3":
        for key, default in LLAMA3_DEFAULTS.items():
            scaling[key] = float(scaling.get(key) or default)
        if scaling["high_freq_factor"] < scaling["low_freq_factor"]:
            raise UserError("rope_scaling: high_freq_factor is below low_freq_factor. Raise it.")
    return scaling


def extended_scaling(
    given: dict[str, Any], max_positions: int | None, current: dict[str, Any] | None, context: int
) -> tuple[dict[str, Any] | None, int]:
    """The scaling that replaces a trained model's `current` one, and the context that the model then has.

    A factor counts from the context that the model had before any scaling. It follows from `max_positions`, or
    the other way round, where only one of them is given.
    """
    unscaled = context
    if current:
        unscaled = current.get(ORIGINAL) or round(context / current["factor"])
    if given.get("factor") is None:
        if not max_positions and given.get("rope_type") != "default":
            raise UserError("model.rope_scaling needs a factor, or model.max_positions to take one from.")
        original = given.get(ORIGINAL) if isinstance(given.get(ORIGINAL), int) else None
        given = given | {"factor": (max_positions or unscaled) / (original or unscaled)}
    scaling = complete_scaling(given, unscaled)
    if scaling is None:
        return None, max_positions or unscaled
    return scaling, max_positions or round(scaling["factor"] * (scaling.get(ORIGINAL) or unscaled))


def rotary_frequencies(head_dim: int, theta: float, scaling: dict[str, Any] | None) -> tuple[Tensor, float]:
    """(head_dim / 2,) radians per position, and the factor that YaRN puts on queries and keys.

    `scaling` is what `complete_scaling` gave.
    """
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
    if scaling is None:
        return frequencies, 1.0
    kind, factor, context = scaling["rope_type"], scaling["factor"], scaling.get(ORIGINAL, 0)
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
