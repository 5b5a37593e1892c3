"""One token's attention over keys and values that lie in blocks."""

from typing import Any

import numba
import numpy as np
from numba import float32

from lmexp.kernels.cpu import jit
from lmexp.kernels.cpu.jit import HELPER, exp, floats
from lmexp.kernels.cpu.simd import prefetch

LINE = 64


def attend_all(
    queries: np.ndarray,
    stored: np.ndarray,
    tables: np.ndarray,
    positions: np.ndarray,
    block: int,
    window: int,
) -> None:
    """The results take the place of the (tokens, heads, head_dim) queries."""
    sharing = queries.shape[1] // stored.shape[1]
    scratch = np.empty((jit.use_torch_threads(), sharing * (positions.max() + 1) + LINE), np.float32)
    _attend_all(queries, stored, tables, positions, block, window, scratch)


@numba.njit(parallel=True, **jit.COMPILE)
def _attend_all(
    queries: Any, stored: Any, tables: Any, positions: Any, block: int, window: int, scratch: Any
) -> None:
    tokens, heads, size = queries.shape
    kv_heads = stored.shape[1]
    sharing = heads // kv_heads
    for thread in numba.prange(len(scratch)):
        own = scratch[thread].ctypes.data
        for task in range(thread, tokens * kv_heads, len(scratch)):
            token, head = divmod(task, kv_heads)
            query = floats(queries[token, head * sharing].ctypes.data, (sharing, size))
            attend(
                query, stored[0, head], stored[1, head], tables[token], positions[token], block, window, own
            )


@numba.njit(**HELPER)
def attend(
    queries: Any, keys: Any, values: Any, table: Any, position: int, block: int, window: int, scratch: int
) -> None:
    """For the (heads, head_dim) queries that share these (slots, head_dim) keys. The results take their place."""
    heads, size = queries.shape
    end = position + 1
    start = max(end - window, 0) if window else 0
    weights = floats(scratch, (heads, end))
    for index in range(start // block, position // block + 1):
        first, shift = index * block, (table[index] - index) * block
        following = table[min(index + 1, position // block)] * block - first
        for place in range(max(first, start), min(first + block, end)):
            for line in range(0, 4 * size, LINE):
                prefetch(keys.ctypes.data + 4 * size * (place + following) + line)
                prefetch(values.ctypes.data + 4 * size * (place + shift) + line)
            for head in range(heads):
                weights[head, place] = _dot(queries[head], keys[place + shift])
    for head in range(heads):
        _softmax(weights[head, start:], float32(1 / np.sqrt(size)))
        for i in range(size):
            queries[head, i] = 0
    for index in range(start // block, position // block + 1):
        first, shift = index * block, (table[index] - index) * block
        for place in range(max(first, start), min(first + block, end)):
            for head in range(heads):
                _add_scaled(queries[head], values[place + shift], weights[head, place])


@numba.njit(inline="always", **HELPER)
def _dot(first: Any, second: Any) -> Any:
    total = float32(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@numba.njit(inline="always", **HELPER)
def _add_scaled(total: Any, values: Any, weight: Any) -> None:
    for i in range(len(total)):
        total[i] += weight * values[i]


@numba.njit(**HELPER)
def _softmax(scores: Any, scale: Any) -> None:
    peak, total = float32(-np.inf), float32(0)
    for i in range(len(scores)):
        peak = max(peak, scores[i])
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - peak) * scale)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total
