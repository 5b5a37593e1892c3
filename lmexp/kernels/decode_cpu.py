"""The arithmetic of a decoding step on a CPU, in fp32. Each x is (tokens, width), for a few tokens."""

from typing import Any

import numba
import numpy as np
from numba import float32, uint64

from lmexp.kernels import jit
from lmexp.kernels.lanes import LANES, load_bf16_pairs, load_nibbles, multiply_add, prefetch, spread, store

COMPILE: dict[str, Any] = jit.COMPILE | {"fastmath": {"contract", "nsz", "reassoc"}}  # so that sums vectorize
AHEAD = 4096  # bytes between what is read and what is prefetched


@numba.njit(**COMPILE)
def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    """Over each run of len(weight) entries: a token, or one of its heads."""
    runs = x.reshape(-1, len(weight))
    normed = np.empty_like(runs)
    for run in range(len(runs)):
        squares = float32(0)
        for i in range(len(weight)):
            squares += runs[run, i] * runs[run, i]
        scale = float32(1 / np.sqrt(squares / len(weight) + eps))
        for i in range(len(weight)):
            normed[run, i] = runs[run, i] * scale * weight[i]
    return normed.reshape(x.shape)


@numba.njit(parallel=True, **COMPILE)
def product(x: Any, weight: Any) -> Any:
    """x @ weight.T for fp32 or int8 weights, in four streams of rows. Memory is read once for all tokens."""
    last, out = len(weight) - 1, np.empty((len(x), len(weight)), np.float32)
    quarter = last // 4 + 1
    for row in numba.prange(quarter):
        a: Any = np.int64(row)
        b, c, d = min(a + quarter, last), min(a + 2 * quarter, last), min(a + 3 * quarter, last)
        for token in range(len(x)):
            sum_a = sum_b = sum_c = sum_d = float32(0)
            for i in range(x.shape[1]):
                sum_a += x[token, i] * float32(weight[a, i])
                sum_b += x[token, i] * float32(weight[b, i])
                sum_c += x[token, i] * float32(weight[c, i])
                sum_d += x[token, i] * float32(weight[d, i])
            out[token, a], out[token, b], out[token, c], out[token, d] = sum_a, sum_b, sum_c, sum_d
    return out


@numba.njit(**COMPILE)
def round_to_int8(x: Any, fixed_step: float, levels: float) -> Any:
    """x as an int8 layer sees it. Without a `fixed_step`, each token's largest entry is `levels` steps."""
    rounded = np.empty_like(x)
    for token in range(len(x)):
        peak = float32(1e-30)
        for i in range(x.shape[1]):
            peak = max(peak, abs(x[token, i]))
        step = float32(fixed_step) if fixed_step else peak / float32(levels)
        for i in range(x.shape[1]):
            rounded[token, i] = min(max(np.rint(x[token, i] / step), float32(-128)), float32(127)) * step
    return rounded


@numba.njit(parallel=True, **COMPILE)
def int4_product(x: Any, tiles: Any, ranges: Any) -> Any:
    """`tiles` (tiles, width, half) has rows j and half + j in byte j. `ranges` (groups, rows) has bf16 pairs."""
    count, width, half = tiles.shape
    out, totals = np.empty((len(x), count * 2 * half), np.float32), _group_totals(x, len(ranges))
    for task in numba.prange(count * half // LANES):
        tile, byte = divmod(np.int64(task) * LANES, half)
        row = 2 * half * tile + byte
        for token in range(len(x)):
            low, high = _int4_rows(x[token], totals[token], tiles, tile * width * half + byte, ranges, row)
            store(out, token * out.shape[1] + row, low)
            store(out, token * out.shape[1] + row + half, high)
    return out


@numba.njit(**COMPILE)
def _group_totals(x: Any, groups: int) -> Any:
    parts, totals = x.reshape(len(x) * groups, -1), np.empty(len(x) * groups, np.float32)
    for part in range(len(parts)):
        total = float32(0)
        for i in range(parts.shape[1]):
            total += parts[part, i]
        totals[part] = total
    return totals.reshape(len(x), groups)


@numba.njit(inline="always", **COMPILE)
def _int4_rows(x: Any, totals: Any, tiles: Any, place: int, ranges: Any, row: int) -> Any:
    """The products for the 32 rows whose first column is at `place`. A weight is (nibble − 8)·scale + offset."""
    half, size, one = tiles.shape[2], len(x) // len(totals), spread(1)
    low = high = spread(0)
    for group in range(len(totals)):
        # Even and odd columns are summed apart, so that no addition waits for the one before.
        low_even = high_even = spread(-8 * totals[group])
        low_odd = high_odd = spread(0)
        for column in range(uint64(group * size), uint64((group + 1) * size), uint64(2)):
            even, odd = spread(x[column]), spread(x[column + uint64(1)])
            (a, b), (c, d) = load_nibbles(tiles, place), load_nibbles(tiles, place + half)
            low_even, high_even = multiply_add(even, a, low_even), multiply_add(even, b, high_even)
            low_odd, high_odd = multiply_add(odd, c, low_odd), multiply_add(odd, d, high_odd)
            prefetch(tiles, place + AHEAD)
            place += 2 * half
        total, at = spread(totals[group]), group * ranges.shape[1] + row
        scale, offset = load_bf16_pairs(ranges, at)
        low = multiply_add(scale, multiply_add(one, low_even, low_odd), multiply_add(offset, total, low))
        scale, offset = load_bf16_pairs(ranges, at + half)
        high = multiply_add(scale, multiply_add(one, high_even, high_odd), multiply_add(offset, total, high))
        prefetch(ranges, at + 2 * half)
        prefetch(ranges, at + 3 * half)
    return low, high


@numba.njit(**COMPILE)
def rotate(x: Any, rotation: Any) -> None:
    """In place, as `rotary.rotate` does. `rotation` is (tokens, 2, head_dim)."""
    half = rotation.shape[2] // 2
    for token in range(len(x)):
        cos, sin = rotation[token, 0], rotation[token, 1]
        for start in range(0, x.shape[1], 2 * half):
            head = x[token, start:]
            for i in range(half):
                a, b = head[i], head[half + i]
                head[i], head[half + i] = a * cos[i] + b * sin[i], b * cos[i] + a * sin[half + i]


@numba.njit(parallel=True, **COMPILE)
def attend(query: Any, key: Any, value: Any, keys: Any, values: Any, length: int, window: int) -> None:
    """Stores the tokens after the `length` in the caches (kv heads, capacity, head_dim). Overwrites `query`."""
    kv_heads, _, size = keys.shape
    heads, scale = query.shape[1] // size, float32(size**-0.5)
    for token in range(len(query)):
        for i in range(kv_heads * size):
            keys[i // size, length + token, i % size] = key[token, i]
            values[i // size, length + token, i % size] = value[token, i]
    for task in numba.prange(len(query) * heads):
        token, head = divmod(np.int64(task), heads)
        end = length + token + 1
        seen, shared = slice(max(end - window, 0), end), head * kv_heads // heads
        _attend_head(query[token, head * size :], keys[shared, seen], values[shared, seen], scale)


@numba.njit(**COMPILE)
def _attend_head(query: Any, keys: Any, values: Any, scale: Any) -> None:
    count, size = keys.shape
    weights, peak, total = np.empty(count, np.float32), float32(-np.inf), float32(0)
    for place in range(count):
        score = float32(0)
        for i in range(size):
            score += query[i] * keys[place, i]
        weights[place], peak = score, max(peak, score)
    for place in range(count):
        weights[place] = np.exp((weights[place] - peak) * scale)
        total += weights[place]
    query[:size] = 0
    for place in range(count):
        weight = weights[place] / total
        for i in range(size):
            query[i] += weight * values[place, i]


@numba.njit(**COMPILE)
def gate(gates: Any, decays: Any, x: Any) -> Any:
    """silu(gates) · x, given exp(−gates), which numpy vectorizes and numba does not."""
    return gates / (float32(1) + decays) * x
