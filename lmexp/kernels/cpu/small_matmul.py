"""An fp32 matmul for operands that are already in the cache, which other kernels call on their tiles."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lmexp.kernels.cpu.jit import HELPER, intrinsic
from lmexp.kernels.cpu.simd import LANES, WORD, load
from lmexp.kernels.matmul import has_avx512

FLOAT_BYTES = 4
# Six rows of sums in twelve registers are enough to keep two multiply-add units busy.
WIDE = 2 * LANES if has_avx512() else LANES


def _block(rows: int, columns: int) -> Any:
    """Generates `small_matmul` for a result of this fixed shape, which stays in registers."""
    vector = ir.VectorType(ir.FloatType(), columns)
    first_lane = ir.VectorType(WORD, columns)(None)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, c_row, a, a_row, a_column, b, b_row, depth, adds = arguments

        def moved(address: Any, count: Any, stride: Any) -> Any:
            return builder.add(address, builder.mul(builder.mul(count, stride), stride.type(FLOAT_BYTES)))

        targets = [moved(c, c.type(row), c_row) for row in range(rows)]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(rows)]
        with builder.if_then(adds):
            for target, total in zip(targets, sums, strict=True):
                builder.store(load(builder, target, vector), total)
        with cgutils.for_range(builder, depth) as loop:
            right = load(builder, moved(b, loop.index, b_row), vector)
            column = moved(a, loop.index, a_column)
            for row, total in enumerate(sums):
                entry = load(builder, moved(column, a.type(row), a_row), ir.FloatType())
                left = builder.insert_element(vector(None), entry, WORD(0))
                left = builder.shuffle_vector(left, left, first_lane)
                product = builder.fmul(left, right, flags=["contract"])
                builder.store(builder.fadd(product, builder.load(total), flags=["contract"]), total)
        for target, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), builder.inttoptr(target, vector.as_pointer()), align=4)

    @intrinsic
    def block(
        typing: Any, c: Any, c_row: Any, a: Any, a_row: Any, a_column: Any, b: Any, b_row: Any, depth: Any, adds: Any
    ) -> Any:  # fmt: skip
        return types.void(*[types.int64] * 8, types.boolean), build

    return block


def _strip(columns: int) -> Any:
    """Generates `small_matmul` for a result with this many columns."""
    six_rows, four_rows, one_row = (_block(rows, columns) for rows in (6, 4, 1))

    @numba.njit(**HELPER)
    def strip(
        c: int, c_row: int, a: int, a_row: int, a_column: int, b: int, b_row: int, rows: int, depth: int, adds: bool
    ) -> None:  # fmt: skip
        while rows:
            if rows >= 6 and rows != 8:
                six_rows(c, c_row, a, a_row, a_column, b, b_row, depth, adds)
                done = 6
            elif rows >= 4:
                four_rows(c, c_row, a, a_row, a_column, b, b_row, depth, adds)
                done = 4
            else:
                one_row(c, c_row, a, a_row, a_column, b, b_row, depth, adds)
                done = 1
            rows -= done
            c += FLOAT_BYTES * done * c_row
            a += FLOAT_BYTES * done * a_row

    return strip


_narrow_strip = _strip(LANES)
_wide_strip = _strip(WIDE) if WIDE > LANES else _narrow_strip


@numba.njit(**HELPER)
def small_matmul(
    c: int, a: int, a_row: int, a_column: int, b: int, rows: int, depth: int, columns: int, adds: bool
) -> None:
    """c = a @ b, or with `adds` c += a @ b. Each is an address.

    c (rows, columns) and b (depth, columns) are contiguous, and 16 divides `columns`. a (rows, depth) has the
    given strides, so it may be a transpose.
    """
    done = 0
    while done < columns:
        shift = FLOAT_BYTES * done
        if columns - done >= WIDE:
            _wide_strip(c + shift, columns, a, a_row, a_column, b + shift, columns, rows, depth, adds)
            done += WIDE
        else:
            _narrow_strip(c + shift, columns, a, a_row, a_column, b + shift, columns, rows, depth, adds)
            done += LANES
