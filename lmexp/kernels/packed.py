"""torch's int4 and int8 kernels: which of them a device has, and how each wants its weights laid out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable, sample

TILE_ROWS = 64  # int4 rows are padded to a multiple of this, which every layout divides
CUDA_INT8_ROWS = 32  # cuBLAS takes no fewer than 17


@dataclass(frozen=True)
class Nibbles:
    """Row by row, as in the file. It has no kernel."""

    def pack(self, values: Tensor) -> Tensor:
        return pack_nibbles(values)

    def unpack(self, packed: Tensor, rows: slice) -> Tensor:
        return unpack_nibbles(packed[rows])

    def gather(self, packed: Tensor, rows: Tensor) -> Tensor:
        return unpack_nibbles(packed[rows])


@dataclass(frozen=True)
class CpuTiles:
    """Tiles of `rows` rows, column by column. A byte holds adjacent rows, or rows half a tile apart."""

    rows: int
    adjacent: bool

    def pack(self, values: Tensor) -> Tensor:
        convert = torch._convert_weight_to_int4pack_for_cpu
        return torch.cat(
            [convert(part.int().add_(8).contiguous(), 1) for part in values.split(8 * TILE_ROWS)]
        )

    def unpack(self, packed: Tensor, rows: slice) -> Tensor:
        """`rows` are whole tiles. The result stays column-major, since a transpose would cost the most."""
        tiles = self.tiles(packed[rows]).transpose(0, 1)
        both = torch.stack([tiles & 15, tiles >> 4], dim=3 if self.adjacent else 2)
        return both.flatten(1).view(torch.int8).sub_(8).T

    def gather(self, packed: Tensor, rows: Tensor) -> Tensor:
        """In numpy, whose calls cost less: a decoded token's embedding comes from here."""
        tile, place = np.divmod(rows.numpy(), self.rows)
        high, byte = (place % 2, place // 2) if self.adjacent else np.divmod(place, self.rows // 2)
        both = self.tiles(packed).numpy()[tile, :, byte]
        return torch.from_numpy((both >> 4 * high[:, None].astype(np.uint8) & 15).view(np.int8) - 8)

    def multiply(self, x: Tensor, packed: Tensor, group_size: int, ranges: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, ranges)

    def rows_of_bytes(self, rows: int) -> Tensor:
        """(rows / 2, 2): the rows in the low and the high half of each byte of a column, tile after tile."""
        tiles = torch.arange(rows).view(-1, self.rows)
        return tiles.view(-1, 2) if self.adjacent else tiles.unflatten(1, (2, -1)).mT.reshape(-1, 2)

    def tiles(self, packed: Tensor) -> Tensor:
        return packed.view(len(packed) // self.rows, -1, self.rows // 2)


@dataclass(frozen=True)
class GpuLayout:
    """torch packs for CUDA and for MPS into (rows / 8, width / 32, 32, 1) words, but each in its own order."""

    def pack(self, values: Tensor) -> Tensor:
        high_first = pack_nibbles(values.unflatten(1, (-1, 2)).flip(2).flatten(1))
        return torch._convert_weight_to_int4pack(high_first, 2)

    def multiply(self, x: Tensor, packed: Tensor, group_size: int, ranges: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, packed, group_size, ranges)


class MpsRows(GpuLayout):
    """In spite of their shape, the bytes lie as in `Nibbles`."""

    def unpack(self, packed: Tensor, rows: slice | Tensor) -> Tensor:
        return unpack_nibbles(packed.view(torch.uint8).view(8 * len(packed), -1)[rows])

    gather = unpack


class CudaTiles(GpuLayout):
    """Tiles of 8 rows by 32 columns, whose nibbles lie in the order that the tensor cores want."""

    def unpack(self, packed: Tensor, rows: slice) -> Tensor:
        return self._unpack_tiles(packed[rows.start // 8 : rows.stop // 8]).flatten(0, 1)

    def gather(self, packed: Tensor, rows: Tensor) -> Tensor:
        eight_rows = self._unpack_tiles(packed[rows // 8])
        return eight_rows[torch.arange(len(rows), device=rows.device), rows % 8]

    def _unpack_tiles(self, packed: Tensor) -> Tensor:
        """(len(packed), 8, width)"""
        nibbles = _nibbles_of_tiles(packed).index_select(1, _places_in_a_tile(packed.device))
        return nibbles.view(*packed.shape[:2], 8, 32).transpose(1, 2).flatten(2)


def _nibbles_of_tiles(packed: Tensor) -> Tensor:
    return unpack_nibbles(packed.view(torch.uint8).view(-1, 8 * 32 // 2))


@cache
def _places_in_a_tile(device: torch.device) -> Tensor:
    """Where each weight's nibble lies. That is not documented, so a tile of its own indices is packed."""
    indices = torch.arange(8 * 32, device=device).view(8, 32)
    halves = torch.cat([indices // 16, indices % 16]) - 8
    high, low = _nibbles_of_tiles(CudaTiles().pack(halves)).long() + 8
    return (16 * high + low).argsort()


Int4Layout = Nibbles | CpuTiles | CudaTiles | MpsRows


def int4_layout(device: torch.device) -> Int4Layout:
    return _kernel_layout(device) if INT4_KERNEL.works(device) else Nibbles()


@cache
def _kernel_layout(device: torch.device) -> CpuTiles | CudaTiles | MpsRows:
    """On a CPU, torch's layout follows the instruction set and is not documented, so it is tried, not assumed."""
    if device.type == "mps":
        return MpsRows()
    if device.type != "cpu":
        _check_ampere(device)
        return CudaTiles()
    probe = _integers(device, (TILE_ROWS, 32), 8)
    for layout in CpuTiles(64, False), CpuTiles(32, False), CpuTiles(32, True):
        if torch.equal(layout.unpack(layout.pack(probe), slice(None)), probe):
            return layout
    raise Unavailable("torch lays its weights out in a way that lmexp does not know")


def _try_int4(device: torch.device) -> Pairs:
    layout = _kernel_layout(device)
    values = _integers(device, (TILE_ROWS, 256), 8)
    held, pairs = layout.pack(values), []
    for group_size in 32, 128:
        x, ranges = sample(device, torch.bfloat16, (3, 256), (256 // group_size, TILE_ROWS, 2))
        scales, offsets = ranges.float().repeat_interleave(group_size, dim=0).unbind(2)
        expected = x.float() @ (values.T * scales + offsets)
        pairs.append((layout.multiply(x, held, group_size, ranges), expected.bfloat16()))
    rows = torch.tensor([9, 0, TILE_ROWS - 1]).to(device)
    pairs.append((layout.gather(held, rows), values[rows]))
    return [*pairs, (layout.unpack(held, slice(0, TILE_ROWS)), values)]


def int8_matmul(weight: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The exact int8 × int8 → int32 matmul x @ weight.T, where it is fast."""
    fits = weight.is_cpu or weight.shape[0] % 8 == weight.shape[1] % 8 == 0
    if not (fits and INT8_KERNEL.works(weight.device)):
        return None
    return _cpu_int8_matmul if weight.is_cpu else _cuda_int8_matmul


def _try_int8(device: torch.device) -> Pairs:
    if device.type != "cpu":
        _check_ampere(device)
    elif not torch.cpu._is_vnni_supported():
        raise Unavailable("without VNNI, oneDNN adds pairs of products in 16 bits, and they saturate")
    weight = torch.cat(
        [_integers(device, (62, 64), 128), torch.full((2, 64), 127, dtype=torch.int8, device=device)]
    )
    matmul = _cpu_int8_matmul if device.type == "cpu" else _cuda_int8_matmul
    return [(matmul(weight[-5:], weight), weight[-5:].cpu().int() @ weight.cpu().int().T)]


def has_int8_weight_kernel(weight: Tensor) -> bool:
    """Whether `torch._weight_int8pack_mm` can multiply it with bf16 activations."""
    fits = weight.shape[1] % 32 == 0 and (weight.is_cpu or len(weight) % 32 == 0)
    return fits and INT8_WEIGHT_KERNEL.works(weight.device)


def _try_int8_weights(device: torch.device) -> Pairs:
    if device.type not in ("cpu", "mps"):
        raise Unavailable("it is for CPUs and Apple's GPUs")
    rows = 40 if device.type == "cpu" else 96
    weight = _integers(device, (rows, 64), 128)
    x, scales = sample(device, torch.bfloat16, (3, 64), (rows,))
    return [
        (torch._weight_int8pack_mm(x, weight, scales), (x.float() @ weight.float().T * scales).bfloat16())
    ]


INT4_KERNEL = FastPath("The int4 kernel", _try_int4, missed_on=("cuda",))
INT8_KERNEL = FastPath("The int8 kernel", _try_int8, missed_on=("cuda",))
INT8_WEIGHT_KERNEL = FastPath("The kernel for int8 weights", _try_int8_weights)


def _check_ampere(device: torch.device) -> None:
    if not (
        device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    ):
        raise Unavailable("it needs a CPU, or an NVIDIA GPU from Ampere on")


def _integers(device: torch.device, shape: tuple[int, int], limit: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-limit, limit, shape, dtype=torch.int8, generator=generator, device="cpu").to(device)


def _cpu_int8_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(x, weight.T)


def _cuda_int8_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(F.pad(x, (0, 0, 0, -len(x) % CUDA_INT8_ROWS)), weight.T)[: len(x)]


def pack_nibbles(values: Tensor) -> Tensor:
    """(rows, columns) of −8…7 to (rows, columns / 2) bytes that hold value + 8, low nibble first."""
    unsigned = (values + 8).to(torch.uint8)
    return (unsigned[:, 0::2] | unsigned[:, 1::2] << 4).contiguous()


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).view(torch.int8).sub_(8)
