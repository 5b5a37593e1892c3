"""Layers that compute on quantized weights, and keep no float copy of them.

A few tokens are limited by memory traffic, and go through a kernel that reads the packed weights. Many
tokens are limited by arithmetic: for them, and wherever there is no kernel, the portable path dequantizes
a slice of rows at a time for a float matmul.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.kernels import packed
from lmexp.kernels.matmul import linear, matmul_dtype
from lmexp.models.grids import GROUP_SIZES, Fp8Grid, Int4Grid, Int8Grid, QuantizedWeight, fitting_group
from lmexp.runtime.hardware import DTYPES

# Up to this many tokens, the packed kernels beat dequantizing; see benchmarks/quantize_speed.py.
INT4_KERNEL_TOKENS = {"cpu": 64, "cuda": 256, "mps": 32}  # those of the GPUs are estimates
INT8_KERNEL_TOKENS = 16
SLICE_WEIGHTS = {"cpu": 1 << 20, "gpu": 1 << 26}  # dequantized at once
INPUT_LEVELS = 127.5  # an input's largest magnitude in steps, as compressed-tensors has it
COMPUTE_DTYPES = {"auto": None, **DTYPES}


class QuantizedLinear(nn.Module):
    """`compute_dtype` is that of the float matmuls. None is bf16 in the packed kernels, else the input's."""

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, compute_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.grid, self.compute_dtype = weight.grid, compute_dtype
        self.out_features, self.in_features = weight.values.shape
        self.num_packed_weights = weight.values.numel()  # for LanguageModel.num_parameters
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
        self.has_kernel = False
        self._hold(weight)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self.forward(x.reshape(-1, self.in_features)).unflatten(0, x.shape[:-1])
        is_training = x.requires_grad and torch.is_grad_enabled()
        dtype = matmul_dtype(x)  # as a float layer gives; flash attention would decline fp32
        output = _FrozenMatmul.apply(x, self) if is_training else self._multiply(x).to(dtype)
        return output if self.bias is None else (output + self.bias).to(dtype)

    def unpack(self, rows: slice | Tensor | None = None) -> QuantizedWeight:
        """All rows, those at some indices, or a slice that starts and ends at multiples of 64."""
        rows = slice(None) if rows is None else rows
        return QuantizedWeight(self.grid, self.values[rows], self.scales[rows, None])

    def extra_repr(self) -> str:
        return f"{self.in_features} → {self.out_features}, {self.grid}"

    def _hold(self, weight: QuantizedWeight) -> None:
        """Keep the weight as its device's kernel wants it."""
        self.values: Tensor = nn.Buffer(weight.values.clone(memory_format=torch.contiguous_format))
        self.scales: Tensor = nn.Buffer(weight.scales.flatten().clone())

    def _multiply(self, x: Tensor) -> Tensor:
        x = x.to(self.compute_dtype or x.dtype)
        return self._by_slices(x, lambda rows: self.unpack(rows).dequantize().to(x.dtype))

    def _by_slices(self, x: Tensor, float_rows: Callable[[slice], Tensor]) -> Tensor:
        count = self._slice_rows(x)
        if count >= self.out_features:
            return linear(x, float_rows(slice(0, count)))
        output = x.new_empty(len(x), self.out_features)
        for start in range(0, self.out_features, count):
            output[:, start : start + count] = linear(x, float_rows(slice(start, start + count)))
        return output

    def _slice_rows(self, x: Tensor) -> int:
        budget = SLICE_WEIGHTS["cpu" if x.is_cpu else "gpu"] // self.in_features
        return max(budget - budget % packed.TILE_ROWS, packed.TILE_ROWS)

    def _input_gradient(self, grad: Tensor) -> Tensor:
        count, total = self._slice_rows(grad), None
        for start in range(0, self.out_features, count):
            rows = slice(start, start + count)
            part = linear(grad[:, rows], self.unpack(rows).dequantize().to(grad.dtype).T)
            total = part if total is None else total.add_(part)
        assert total is not None
        return total

    def _suits_bf16(self, *ranges: Tensor) -> bool:
        """The packed kernels take bf16. Another tool's finer scales would be changed by that."""
        exact = all(torch.equal(each.bfloat16().float(), each) for each in ranges)
        return exact and self.compute_dtype in (None, torch.bfloat16)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to()` must not round the scales, and must lay the weights out anew for another device."""
        device = fn(self.values.new_empty(0)).device
        if device != self.values.device:
            self._hold(self.unpack().map(lambda tensor: tensor.to(device)))
        held, self._buffers = self._buffers, {}
        super()._apply(fn, recurse)
        self._buffers = {name: None if each is None else each.to(device) for name, each in held.items()}
        return self


class _FrozenMatmul(torch.autograd.Function):
    """Unpacks the weights again in backward instead of keeping them. Gradients pass straight through rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        return layer._multiply(x).to(matmul_dtype(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer._input_gradient(grad), None


class Fp8Linear(QuantizedLinear):
    """torch's fp8 kernels would round the inputs to fp8 as well, so this always takes the portable path."""


class Int8Linear(QuantizedLinear):
    """Inputs are rounded to int8 with a scale for each token (`dynamic`), with `input_scale`, or not at all."""

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        compute_dtype: torch.dtype | None = None,
        dynamic: bool = False,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__(weight, bias, compute_dtype)
        self.dynamic = dynamic
        if input_scale is not None:
            input_scale = input_scale.float().view(1).clone()
        self.input_scale: Tensor | None
        self.register_buffer("input_scale", input_scale)

    def _hold(self, weight: QuantizedWeight) -> None:
        super()._hold(weight)
        self._integer_matmul = packed.int8_matmul(self.values)
        self._has_mixed_kernel = packed.has_int8_weight_kernel(self.values) and self._suits_bf16(self.scales)
        self.has_kernel = self._has_mixed_kernel or self._integer_matmul is not None

    def _multiply(self, x: Tensor) -> Tensor:
        few = self._has_mixed_kernel and len(x) <= INT8_KERNEL_TOKENS
        step = self.input_scale
        if self.dynamic:
            step = x.abs().amax(1, keepdim=True).float().clamp_(min=1e-30).div_(INPUT_LEVELS)
        if step is None:
            return self._mixed_matmul(x) if few else super()._multiply(x)
        levels = (x / step).round_().clamp_(-128, 127)
        if self._integer_matmul:
            return (self._integer_matmul(levels.to(torch.int8), self.values) * self.scales).mul_(step)
        if few:  # bf16 holds these integers exactly
            return self._mixed_matmul(levels) * step
        with torch.autocast(x.device.type, enabled=False):  # the sums would overflow fp16
            sums = self._by_slices(levels, lambda rows: self.values[rows].float())
            return sums.mul_(self.scales).mul_(step)

    def _mixed_matmul(self, x: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(x.bfloat16().contiguous(), self.values, self.scales.bfloat16())


class Int4Linear(QuantizedLinear):
    grid: Int4Grid

    @classmethod
    def from_float(
        cls,
        layer: nn.Linear,
        group_size: int = 128,
        symmetric: bool = True,
        double_quant: bool = False,
        compute_dtype: torch.dtype | None = None,
    ) -> "Int4Linear":
        """Rounded to nearest. A width that `group_size` does not divide takes the next smaller group that does."""
        size = fitting_group(layer.in_features, group_size)
        if group_size not in GROUP_SIZES or size is None:
            raise UserError(
                f"Int4Linear needs a group_size among {GROUP_SIZES} and a width that 32 divides, "
                f"not {group_size} and {layer.in_features}."
            )
        weight = Int4Grid(size, symmetric, double_quant).nearest(layer.weight.detach().float())
        return cls(weight, layer.bias, compute_dtype)

    def unpack(self, rows: slice | Tensor | None = None) -> QuantizedWeight:
        if isinstance(rows, Tensor):
            values, ranges = self.layout.gather(self.values, rows), self.ranges[:, rows]
        else:
            rows = rows or slice(0, self.ranges.shape[1])
            real = slice(rows.start, min(rows.stop, self.out_features))
            values = self.layout.unpack(self.values, rows)[: real.stop - real.start]
            ranges = self.ranges[:, real]
        scales = ranges[..., 0].float().T
        zeros = None if self.grid.symmetric else (ranges[..., 1].T / -scales).round_().to(torch.int8)
        return QuantizedWeight(self.grid, values, scales, zeros)

    def _hold(self, weight: QuantizedWeight) -> None:
        padded = weight.map(lambda tensor: F.pad(tensor, (0, 0, 0, -len(tensor) % packed.TILE_ROWS)))
        offsets = torch.zeros_like(padded.scales) if padded.zeros is None else -padded.scales * padded.zeros
        ranges = torch.stack([padded.scales.T, offsets.T], dim=2).contiguous()  # (groups, rows, 2)
        suits = self._suits_bf16(ranges)
        self.layout = packed.int4_layout(ranges.device) if suits else packed.Nibbles()
        self.has_kernel = not isinstance(self.layout, packed.Nibbles)
        self.values = nn.Buffer(self.layout.pack(padded.values))
        self.ranges: Tensor = nn.Buffer(ranges.bfloat16() if suits else ranges)
        self._kernel_tokens = INT4_KERNEL_TOKENS.get(ranges.device.type, 0)

    def _multiply(self, x: Tensor) -> Tensor:
        if isinstance(self.layout, packed.Nibbles) or not 0 < len(x) <= self._kernel_tokens:
            return super()._multiply(x)
        x = x.bfloat16().contiguous()
        output = self.layout.multiply(x, self.values, self.grid.group_size, self.ranges)
        if self.out_features % packed.TILE_ROWS:  # drop the rows that padded the last tile
            return output[:, : self.out_features].contiguous()
        return output


class QuantizedEmbedding(nn.Module):
    """Looks up the rows of `table`, which may also be the model's head."""

    def __init__(self, table: QuantizedLinear, like: Tensor) -> None:
        super().__init__()
        self.table, self.num_embeddings, self.embedding_dim = table, table.out_features, table.in_features
        self.like: Tensor = nn.Buffer(like.new_empty(0), persistent=False)  # follows the model's dtype

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.table.unpack(tokens.flatten()).dequantize()
        return rows.to(self.like.dtype).contiguous().view(*tokens.shape, self.embedding_dim)


LAYERS: dict[type, Any] = {Int4Grid: Int4Linear, Int8Grid: Int8Linear, Fp8Grid: Fp8Linear}


def build_layer(
    weight: QuantizedWeight, bias: Tensor | None, compute_dtype: torch.dtype | None, **inputs: Any
) -> QuantizedLinear:
    """The layer for the weight's grid. `inputs` say how an int8 layer rounds its inputs."""
    return LAYERS[type(weight.grid)](weight, bias, compute_dtype, **inputs)


def install_layer(model: nn.Module, name: str, layer: QuantizedLinear) -> None:
    """In place of the float one. A head that was tied to this embedding stays tied."""
    old = model.get_submodule(name)
    if not isinstance(old, nn.Embedding):
        model.set_submodule(name, layer)
        return
    if getattr(model.head, "weight", None) is old.weight:
        model.head = layer
    model.set_submodule(name, QuantizedEmbedding(layer, old.weight))


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    """By the name of the float layer that each replaced. A tied head is there as the embedding only."""
    return {
        name.removesuffix(".table"): module
        for name, module in model.named_modules()
        if isinstance(module, QuantizedLinear)
    }
