"""Grids: the values that a quantized weight can take. Choosing among them is the job of lmexp.quant.

Scales are rounded before any integer is chosen, to numbers that bf16 (torch's kernels) and fp16 (GGUF)
both hold exactly. So every kernel and every file has the very weights that the solver chose.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

GROUP_SIZES = (32, 64, 128, 256)  # those that torch's int4 kernels take
CLIP_RATIOS = tuple(1 - step / 40 for step in range(17))  # 1.0 … 0.6
SEARCH_WEIGHTS = {"cpu": 1 << 17, "gpu": 1 << 25}  # at once; on a CPU they stay in cache
FP8_MAX = 448.0
FP16_STEP = 2.0**-24
# Significant bits of a scale: bf16's; few enough that scale × zero point fits bf16 too; e4m3's.
SCALE_BITS, ASYMMETRIC_SCALE_BITS, DOUBLE_QUANT_BITS = 8, 5, 4


@dataclass(frozen=True)
class QuantizedWeight:
    """The weight is (values − zeros) × scales, group by group along each row."""

    grid: "Grid"
    values: Tensor  # (out, in): int8, or for fp8 its bytes as int8
    scales: Tensor  # (out, groups), fp32
    zeros: Tensor | None = None  # (out, groups), int8

    def dequantize(self) -> Tensor:
        levels = _decode_fp8(self.values) if isinstance(self.grid, Fp8Grid) else self.values.float()
        groups = levels.unflatten(1, (self.scales.shape[1], -1))
        if self.zeros is not None:
            groups.sub_(self.zeros[..., None])
        groups.mul_(self.scales[..., None])
        return levels

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """With each tensor changed alike, as when rows are picked or moved to a device."""
        zeros = None if self.zeros is None else change(self.zeros)
        return QuantizedWeight(self.grid, change(self.values), change(self.scales), zeros)


@dataclass(frozen=True)
class Int4Grid:
    """−8…7, with a scale for each group. A symmetric group's scale takes the sign that puts its extreme at −8."""

    group_size: int
    symmetric: bool = True
    double_quant: bool = False

    def nearest(self, weight: Tensor, importance: Tensor | None = None) -> QuantizedWeight:
        scales, zeros = self.ranges(weight, importance)
        values = _int4_levels(weight.unflatten(1, (-1, self.group_size)), scales, zeros)
        return QuantizedWeight(self, values.flatten(1).to(torch.int8), scales, zeros)

    def ranges(self, weight: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Scales and zero points. Given each input's `importance`, groups are clipped to least weighted error."""
        groups = weight.unflatten(1, (-1, self.group_size))
        low = groups.amin(2).clamp(max=0)
        high = groups.amax(2).clamp(min=0)
        full = torch.where(high > -low, high, low) / -8 if self.symmetric else (high - low) / 15
        ratios = weight.new_tensor((1.0,) if importance is None else CLIP_RATIOS)[:, None, None]
        scales = self.round_scales(full * ratios)  # (ratios, out, groups)
        zeros = None if self.symmetric else (-8 - low * ratios / scales).round().clamp(-8, 7).to(torch.int8)
        if importance is None:
            return scales[0], None if zeros is None else zeros[0]

        errors = torch.empty_like(scales)
        importance = importance.view(-1, self.group_size)
        count = max(SEARCH_WEIGHTS["cpu" if weight.is_cpu else "gpu"] // weight.shape[1], 1)
        for rows in (slice(start, start + count) for start in range(0, len(weight), count)):
            for index, scale in enumerate(scales[:, rows]):
                zero = None if zeros is None else zeros[index, rows]
                levels = _int4_levels(groups[rows], scale, zero)
                error = (levels if zero is None else levels.sub_(zero[..., None])).mul_(scale[..., None])
                errors[index, rows] = error.sub_(groups[rows]).square_().mul_(importance).sum(2)
        best = errors.min(0, keepdim=True).indices
        return scales.gather(0, best)[0], None if zeros is None else zeros.gather(0, best)[0]

    def bytes_of(self, rows: int, width: int) -> int:
        each_group = (1 if self.double_quant else 2) + (0 if self.symmetric else 0.5)
        return int(rows * (width / 2 + width // self.group_size * each_group))

    def round_scales(self, scales: Tensor) -> Tensor:
        if self.double_quant:  # e4m3 spans 2⁻⁹…448 units; a spare octave lets the largest scale round up
            return _round_scales(scales, DOUBLE_QUANT_BITS, max(scale_unit(scales) * 2.0**-8, FP16_STEP))
        return _round_scales(scales, SCALE_BITS if self.symmetric else ASYMMETRIC_SCALE_BITS, FP16_STEP)


@dataclass(frozen=True)
class Int8Grid:
    """−127…127, with a scale for each row."""

    def nearest(self, weight: Tensor) -> QuantizedWeight:
        scales = _row_scales(weight, 127)
        return QuantizedWeight(self, (weight / scales).round_().to(torch.int8), scales)

    def bytes_of(self, rows: int, width: int) -> int:
        return rows * (width + 2)


@dataclass(frozen=True)
class Fp8Grid:
    """e4m3, with a scale for each row."""

    def nearest(self, weight: Tensor) -> QuantizedWeight:
        scales = _row_scales(weight, FP8_MAX)
        levels = (weight / scales).clamp_(-FP8_MAX, FP8_MAX).cpu()  # not every device has the type
        return QuantizedWeight(
            self, levels.to(torch.float8_e4m3fn).view(torch.int8).to(scales.device), scales
        )

    def bytes_of(self, rows: int, width: int) -> int:
        return Int8Grid().bytes_of(rows, width)


Grid = Int4Grid | Int8Grid | Fp8Grid


def fitting_group(width: int, wanted: int) -> int | None:
    """The largest group up to `wanted` that divides the width."""
    return max((size for size in GROUP_SIZES if size <= wanted and width % size == 0), default=None)


def scale_unit(scales: Tensor) -> float:
    """The power of two in whose units `double_quant` stores a layer's scales as e4m3."""
    return 2.0 ** math.ceil(math.log2(max(scales.abs().max().item(), FP16_STEP) / FP8_MAX))


def _int4_levels(groups: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    levels = (groups / scales[..., None]).round_()
    return (levels if zeros is None else levels.add_(zeros[..., None])).clamp_(-8, 7)


def _row_scales(weight: Tensor, largest: float) -> Tensor:
    """Rounded up, so that nothing is clipped."""
    return _round_scales(weight.abs().amax(1, keepdim=True) / largest, SCALE_BITS, FP16_STEP, torch.ceil)


def _round_scales(
    scales: Tensor, bits: int, least: float, rounding: Callable[[Tensor], Tensor] = torch.round
) -> Tensor:
    """To `bits` significant bits and a multiple of `least`. Never to zero, so a group of zeros divides."""
    octave = (scales.view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent alone
    step = (octave * 2.0 ** (1 - bits)).clamp(min=least)
    return (rounding(scales.abs() / step).clamp(min=1) * step).copysign(scales)


def _decode_fp8(values: Tensor) -> Tensor:
    """An e4m3 byte, moved into fp16's fields, is its value / 256. This is far faster than torch's cast."""
    bits = (values.to(torch.int16) << 7).bitwise_and_(~0x4000)  # sign extension had set that bit
    return bits.view(torch.float16).float().mul_(256)
