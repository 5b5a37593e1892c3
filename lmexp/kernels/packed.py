"""torch's int4 and int8 kernels: which of them a device has, and how each wants its weights laid out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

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
        place, half = rows % self.rows, self.rows // 2
        byte, high = (place // 2, place % 2) if self.adjacent else (place % half, place // half)
        both = self.tiles(packed)[rows // self.rows, :, byte]
        return (both >> (4 * high[:, None]).to(torch.uint8) & 15).view(torch.int8).sub_(8)

    def multiply(self, x: Tensor, packed: Tensor, group_size: int, ranges: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, ranges)

    def tiles(self, packed: Tensor) -> Tensor:
        return packed.view(len(packed) // self.rows, -1, self.rows // 2)


@dataclass(frozen=True)
class CudaTiles:
    """The tensor cores' layout, which is private: it is read back by multiplying with the identity."""

    def pack(self, values: Tensor) -> Tensor:
        high_first = pack_nibbles(values.unflatten(1, (-1, 2)).flip(2).flatten(1))
        return torch._convert_weight_to_int4pack(high_first, 2)  # (rows / 8, width / 32, 32, 1)

    def unpack(self, packed: Tensor, rows: slice) -> Tensor:
        packed = packed[rows.start // 8 : rows.stop // 8]
        count, width = 8 * len(packed), 32 * packed.shape[1]
        identity = torch.eye(width, dtype=torch.bfloat16, device=packed.device)
        unit_ranges = identity.new_tensor([1, 0]).repeat(width // 32, count, 1)
        return self.multiply(identity, packed, 32, unit_ranges).T.to(torch.int8)

    def multiply(self, x: Tensor, packed: Tensor, group_size: int, ranges: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, packed, group_size, ranges)


Int4Layout = Nibbles | CpuTiles | CudaTiles


def int4_layout(device: torch.device) -> Int4Layout:
    if device.type == "cpu":
        return _cpu_int4_layout()
    is_ampere = (
        device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    return CudaTiles() if is_ampere else Nibbles()


@cache
def _cpu_int4_layout() -> Int4Layout:
    """torch's layout follows the instruction set and is not documented, so it is tried, not assumed."""
    probe = torch.randint(-8, 8, (TILE_ROWS, 32), dtype=torch.int8, generator=torch.Generator(), device="cpu")
    for layout in CpuTiles(64, False), CpuTiles(32, False), CpuTiles(32, True):
        if torch.equal(layout.unpack(layout.pack(probe), slice(None)), probe):
            return layout
    return Nibbles()


def int8_product(weight: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The exact int8 × int8 → int32 product x @ weight.T, where it is fast."""
    if weight.is_cuda and weight.shape[0] % 8 == weight.shape[1] % 8 == 0:
        return _cuda_int8_product if torch.cuda.get_device_capability(weight.device) >= (8, 0) else None
    return _cpu_int8_product if weight.is_cpu and _cpu_sums_int8_exactly() else None


def has_int8_weight_kernel(weight: Tensor) -> bool:
    """Whether `torch._weight_int8pack_mm` can multiply it with bf16 activations."""
    return weight.is_cpu and weight.shape[1] % 32 == 0


@cache
def _cpu_sums_int8_exactly() -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, and they saturate."""
    extreme = torch.full((64, 64), 127, dtype=torch.int8, device="cpu")
    return torch.cpu._is_vnni_supported() and bool((_cpu_int8_product(extreme, extreme) == 64 * 127**2).all())


def _cpu_int8_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(x, weight.T)


def _cuda_int8_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(F.pad(x, (0, 0, 0, -len(x) % CUDA_INT8_ROWS)), weight.T)[: len(x)]


def pack_nibbles(values: Tensor) -> Tensor:
    """(rows, columns) of −8…7 to (rows, columns / 2) bytes that hold value + 8, low nibble first."""
    unsigned = (values + 8).to(torch.uint8)
    return (unsigned[:, 0::2] | unsigned[:, 1::2] << 4).contiguous()


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).view(torch.int8).sub_(8)
