"""A linear layer's matmul while decoding. A few tokens are limited by memory, and many by arithmetic.

`layer` is a row of decode.OPERATION. Each function does one of `parts` shares of the rows, for all tokens, so
the weights are read once. Integer matmuls read their inputs from `rounded`, the thread's own memory.
"""

from typing import Any

import numba
import numpy as np
from numba import carray, float32, int32

from lmexp.kernels.cpu.dots import BLOCK, block_dots, load_block
from lmexp.kernels.cpu.jit import HELPER, floats, pointer
from lmexp.kernels.cpu.simd import (
    LANES,
    add,
    load_bf16_pairs,
    load_floats,
    multiply,
    multiply_add,
    prefetch,
    spread,
    store,
    to_floats,
)
from lmexp.kernels.cpu.small_matmul import small_matmul

STRIP = 2 * LANES  # rows of an int4 layer that are summed together
AHEAD = 2048  # bytes between what is read and what is prefetched
LINE = 64
TILE_TOKENS = 2 * LANES  # that are multiplied with a weight at once
TILE_ROWS = 6  # of fp32 weights, whose sums stay in registers
FEW_TOKENS = 16  # up to here, fp32 weights take one token at a time
RESULT_BYTES = 4 * STRIP * TILE_TOKENS


def scratch_bytes(tokens: int, width: int) -> int:
    """Room for the parts of `_rounded_parts` or for what `transpose_inputs` writes, in whole cache lines."""
    inputs = max(tokens * (2 * width + 8), 4 * width * (tokens + TILE_TOKENS))
    return LINE * (3 + inputs // LINE + RESULT_BYTES // LINE)


@numba.njit(**HELPER)
def _rounded_parts(rounded: int, tokens: int, width: int, block: int) -> Any:
    """The int8 levels, and for each block its step and the sum of its levels. A strip's results come first."""
    blocks, steps = tokens * width // block, rounded + RESULT_BYTES
    sums, levels = steps + 4 * blocks, steps + 8 * blocks
    return (
        carray(pointer(levels), (blocks, block), np.int8),
        floats(steps, blocks),
        carray(pointer(sums), blocks, np.int32),
    )


@numba.njit(**HELPER)
def round_inputs(x: Any, rounded: int, block: int, fixed_step: float, most: float) -> None:
    """Without a `fixed_step`, the largest entry of each block becomes `most` steps."""
    levels, steps, sums = _rounded_parts(rounded, len(x), x.shape[1], block)
    inputs = floats(x.ctypes.data, levels.shape)
    bits = carray(pointer(x.ctypes.data), levels.shape, np.int32)
    for index in range(len(levels)):
        peak = int32(0)
        for i in range(block):  # compared as integers, which vectorizes, and keeps a NaN
            peak = max(peak, int32(bits[index, i] & int32(0x7FFFFFFF)))
        largest: Any = max(np.int32(peak).view(np.float32), np.float32(1e-30))
        step: Any = np.float32(fixed_step) or largest / np.float32(most)
        total: Any = int32(0)
        for i in range(block):
            level = np.int32(min(max(np.rint(inputs[index, i] / step), float32(-128)), float32(127)))
            levels[index, i] = level
            total = int32(total + level)
        steps[index], sums[index] = step, total


@numba.njit(inline="always", **HELPER)
def _put(layer: Any, out: Any, token: int, row: int, value: Any) -> None:
    if layer.bias:
        value += floats(layer.bias, layer.rows)[row]
    out[token, row] = out[token, row] + value if layer.adds else value


@numba.njit(inline="always", **HELPER)
def _scale(layer: Any, row: int) -> Any:
    """Of an int8 layer's row, or of an adapter."""
    return floats(layer.scales, layer.rows)[row] if layer.scales else float32(1)


@numba.njit(inline="always", **HELPER)
def _four_rows(row: int, rows: int) -> Any:
    """From the four quarters of the matrix, which are four long streams for the memory."""
    quarter, last = (rows + 3) // 4, rows - 1
    return row, min(row + quarter, last), min(row + 2 * quarter, last), min(row + 3 * quarter, last)


@numba.njit(inline="always", **HELPER)
def _put_four(layer: Any, out: Any, token: int, row: int, sums: Any, step: Any) -> None:
    for index in range(4):
        own = row + index * ((layer.rows + 3) // 4)
        if own < layer.rows:
            _put(layer, out, token, own, float32(sums[index]) * (step * _scale(layer, own)))


@numba.njit(**HELPER)
def float_matmul(layer: Any, weight: Any, x: Any, out: Any, part: int, parts: int) -> None:
    """Of fp32 inputs, with fp32 or int8 weights."""
    quarter = (layer.rows + 3) // 4
    for row in range(quarter * part // parts, quarter * (part + 1) // parts):
        a, b, c, d = _four_rows(row, layer.rows)
        for token in range(len(x)):
            sum_a = sum_b = sum_c = sum_d = float32(0)
            for i in range(x.shape[1]):
                sum_a += x[token, i] * float32(weight[a, i])
                sum_b += x[token, i] * float32(weight[b, i])
                sum_c += x[token, i] * float32(weight[c, i])
                sum_d += x[token, i] * float32(weight[d, i])
            _put_four(layer, out, token, row, (sum_a, sum_b, sum_c, sum_d), float32(1))


@numba.njit(inline="always", **HELPER)
def _transposed(own: int, tokens: int, width: int) -> Any:
    """(tiles, width, TILE_TOKENS), from the start of a cache line. A tile's results come before it."""
    start = (own + RESULT_BYTES + LINE - 1) // LINE * LINE
    return floats(start, (-(-tokens // TILE_TOKENS), width, TILE_TOKENS))


@numba.njit(**HELPER)
def transpose_inputs(x: Any, own: int) -> None:
    """A tile that is not full repeats the last token."""
    tiles = _transposed(own, len(x), x.shape[1])
    for tile in range(len(tiles)):
        for place in range(TILE_TOKENS):
            token = min(tile * TILE_TOKENS + place, len(x) - 1)
            for i in range(x.shape[1]):
                tiles[tile, i, place] = x[token, i]


@numba.njit(**HELPER)
def tiled_matmul(layer: Any, weight: Any, own: int, out: Any, part: int, parts: int) -> None:
    """In fp32, for many tokens. They lie in the lanes, so that no sum has to be gathered from a vector."""
    tiles, sums = _transposed(own, len(out), layer.width), floats(own, (TILE_ROWS, TILE_TOKENS))
    gap = -(-layer.rows // TILE_ROWS)  # between a tile's rows, so that each is a long stream for the memory
    for first in range(gap * part // parts, gap * (part + 1) // parts):
        rows, start = range(first, layer.rows, gap), weight[first].ctypes.data
        for tile in range(len(tiles)):
            inputs = tiles[tile].ctypes.data
            small_matmul(own, start, gap * layer.width, 1, inputs, len(rows), layer.width, TILE_TOKENS, False)
            for token in range(tile * TILE_TOKENS, min((tile + 1) * TILE_TOKENS, len(out))):
                for index, row in enumerate(rows):
                    _put(layer, out, token, row, sums[index, token % TILE_TOKENS] * _scale(layer, row))


@numba.njit(**HELPER)
def int8_matmul(layer: Any, weight: Any, rounded: int, out: Any, part: int, parts: int) -> None:
    """In 32-bit integers, for which the compiler finds the processor's dot product."""
    x, steps, _ = _rounded_parts(rounded, len(out), layer.width, layer.width)
    quarter = (layer.rows + 3) // 4
    for row in range(quarter * part // parts, quarter * (part + 1) // parts):
        a, b, c, d = _four_rows(row, layer.rows)
        for token in range(len(x)):
            sum_a = sum_b = sum_c = sum_d = int32(0)
            for i in range(x.shape[1]):
                sum_a = int32(sum_a + int32(x[token, i] * weight[a, i]))
                sum_b = int32(sum_b + int32(x[token, i] * weight[b, i]))
                sum_c = int32(sum_c + int32(x[token, i] * weight[c, i]))
                sum_d = int32(sum_d + int32(x[token, i] * weight[d, i]))
            _put_four(layer, out, token, row, (sum_a, sum_b, sum_c, sum_d), steps[token])


@numba.njit(**HELPER)
def int4_matmul(layer: Any, rounded: int, out: Any, part: int, parts: int) -> None:
    """On torch's tiles: for each column, `tile_bytes` bytes of two rows each. A strip is 16 of those bytes."""
    strips_in_tile = layer.tile_bytes // LANES
    tiles = -(-layer.rows // (STRIP * strips_in_tile))
    rows = carray(pointer(layer.row_order), (tiles * strips_in_tile, STRIP), np.int32)
    for strip in range(tiles * part // parts * strips_in_tile, tiles * (part + 1) // parts * strips_in_tile):
        tile, place = divmod(strip, strips_in_tile)
        weights = layer.weight + tile * layer.width * layer.tile_bytes + place * LANES
        for first in range(0, len(out), TILE_TOKENS):
            count = min(len(out) - first, TILE_TOKENS)
            if count == 1 and strips_in_tile == 1:  # with the stride as a constant, two columns are one load
                _int4_strip(layer, rounded, len(out), first, strip, weights, LANES)
            elif count == 1:
                _int4_strip(layer, rounded, len(out), first, strip, weights, 2 * LANES)
            else:
                _int4_tile(layer, rounded, len(out), first, count, strip, weights)
            _put_strip(layer, out, first, count, rows[strip], rounded)


@numba.njit(inline="always", **HELPER)
def _put_strip(layer: Any, out: Any, first: int, count: int, rows: Any, results: int) -> None:
    for lane in range(0, STRIP, LANES):
        row, last = rows[lane], rows[lane + LANES - 1]
        is_one_vector = last == row + LANES - 1 and last < layer.rows
        for token in range(first, first + count):
            own = results + 4 * ((token - first) * STRIP + lane)
            if is_one_vector:
                values, target = load_floats(own), out.ctypes.data + 4 * (token * layer.rows + row)
                if layer.bias:
                    values = add(values, load_floats(layer.bias + 4 * row))
                store(target, add(values, load_floats(target)) if layer.adds else values)
                continue
            for index in range(LANES):
                if rows[lane + index] < layer.rows:
                    _put(layer, out, token, rows[lane + index], floats(own, LANES)[index])


@numba.njit(**HELPER)
def _int4_tile(
    layer: Any, rounded: int, tokens: int, first: int, count: int, strip: int, weights: int
) -> None:
    """As `_int4_strip`, for several tokens. Their sums stay in memory, and a block of weights in registers."""
    levels, steps, sums = _rounded_parts(rounded, tokens, layer.width, BLOCK)
    blocks, stride = layer.width // BLOCK, layer.tile_bytes
    group, in_group = strip * (layer.width // layer.group_size), 0
    for lane in range(0, count * STRIP, LANES):
        store(rounded + 4 * lane, spread(0.0))
    for column in range(blocks):
        block = load_block(weights + column * BLOCK * stride, stride)
        for line in range(BLOCK * stride // LINE):
            prefetch(weights + column * BLOCK * stride + AHEAD + line * LINE)
        prefetch(layer.scales + LINE * (group + 8))
        low_scales, high_scales = load_bf16_pairs(layer.scales + LINE * group)
        for token in range(count):
            index, low = np.uint64((first + token) * blocks + column), rounded + 4 * STRIP * token
            inputs, high = levels.ctypes.data + np.int64(index) * BLOCK, low + 4 * LANES
            low_dots, high_dots = block_dots(block, inputs, -8 * sums[index])
            step = spread(steps[index])
            store(low, multiply_add(to_floats(low_dots), multiply(low_scales, step), load_floats(low)))
            store(high, multiply_add(to_floats(high_dots), multiply(high_scales, step), load_floats(high)))
        if layer.offsets:
            low_offsets, high_offsets = load_bf16_pairs(layer.offsets + LINE * group)
            for token in range(count):
                index, low = np.uint64((first + token) * blocks + column), rounded + 4 * STRIP * token
                input_sum, high = spread(float32(sums[index]) * steps[index]), low + 4 * LANES
                store(low, multiply_add(low_offsets, input_sum, load_floats(low)))
                store(high, multiply_add(high_offsets, input_sum, load_floats(high)))
        in_group += BLOCK
        if in_group == layer.group_size:
            group, in_group = group + 1, 0


@numba.njit(inline="always", **HELPER)
def _int4_strip(
    layer: Any, rounded: int, tokens: int, token: int, strip: int, weights: int, stride: int
) -> None:
    """A weight is (nibble − 8)·scale + offset."""
    levels, steps, sums = _rounded_parts(rounded, tokens, layer.width, BLOCK)
    groups = layer.width // layer.group_size
    block = token * (layer.width // BLOCK)
    # A tile of two strips is passed over twice, and each pass asks for half of the next tile.
    ahead = layer.weight + strip * layer.width * LANES + (AHEAD if stride == LANES else layer.width * stride)
    low = high = zero = spread(0.0)
    for group in range(strip * groups, (strip + 1) * groups):
        low_sum, high_sum, input_sum = zero, zero, float32(0)
        for _ in range(layer.group_size // BLOCK):
            inputs, start = levels.ctypes.data + block * BLOCK, -8 * sums[block]
            low_dots, high_dots = block_dots(load_block(weights, stride), inputs, start)
            for line in range(BLOCK * LANES // LINE):
                prefetch(ahead + line * LINE)
            weights, ahead = weights + BLOCK * stride, ahead + BLOCK * LANES
            low_sum = multiply_add(to_floats(low_dots), spread(steps[block]), low_sum)
            high_sum = multiply_add(to_floats(high_dots), spread(steps[block]), high_sum)
            input_sum += float32(sums[block]) * steps[block]
            block += 1
        prefetch(layer.scales + LINE * (group + 8))
        low_scales, high_scales = load_bf16_pairs(layer.scales + LINE * group)
        low, high = multiply_add(low_scales, low_sum, low), multiply_add(high_scales, high_sum, high)
        if layer.offsets:
            low_offsets, high_offsets = load_bf16_pairs(layer.offsets + LINE * group)
            low = multiply_add(low_offsets, spread(input_sum), low)
            high = multiply_add(high_offsets, spread(input_sum), high)
    store(rounded, low)
    store(rounded + 4 * LANES, high)
