"""Flash attention (Dao et al., 2022) on a CPU, forward and backward, over only the keys that a tile can see.

A row is one head of one query. A tile is consecutive rows of the heads that share their keys. Its scores are laid
out as (keys, rows), so the softmax runs down each SIMD lane. Scores and biases are logarithms to base 2.
"""

import math
import threading
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import float32

from lmexp.kernels.cpu import jit
from lmexp.kernels.cpu.jit import HELPER, add_atomically, floats
from lmexp.kernels.cpu.simd import (
    LANES,
    add,
    exp2,
    load_floats,
    maximum,
    multiply,
    spread,
    store,
    subtract,
)
from lmexp.kernels.cpu.small_matmul import FLOAT_BYTES, small_matmul

TILE_ROWS, TILE_KEYS = 96, 48
LOG2_E = math.log2(math.e)
VECTOR_BYTES = LANES * FLOAT_BYTES
_PARALLEL = threading.Lock()  # without OpenMP, as on a Mac, numba aborts if two threads start its workers


class Problem(NamedTuple):
    """Sizes, and the addresses of contiguous tensors. Those of the gradients are 0 in the forward pass."""

    documents: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    hub_size: int
    reach: int
    scale: float
    parts: int  # the tiles of one document and kv head are dealt into so many tasks
    edges: int  # (documents + 1, 2) in int64: where each one's queries and keys start
    bias: int  # from `bias_table`
    query: int  # (queries, heads, head_dim), as are `output` and their gradients
    key: int  # (kv_heads, keys, head_dim), as is `value`
    value: int
    output: int
    logsumexp: int  # (queries, heads)
    output_grad: int = 0
    query_grad: int = 0
    key_grad: int = 0  # (parts, kv_heads, keys, head_dim), as is `value_grad`. Both are added to.
    value_grad: int = 0


class Tile(NamedTuple):
    first_row: int  # within its document, counting only the heads of its kv head
    rows: int
    lanes: int  # the rows, rounded up to whole vectors
    kv_head: int
    first_query: int  # of its document
    first_key: int  # of its document, in all (kv_heads × keys) rows
    earlier: int  # its document's keys before that of the first query, with the hub
    start: int  # it sees the hub's keys, and those from `start` to `end` of its document
    end: int


def bias_table(by_distance: np.ndarray, hub_bias: float, kv_heads: int) -> np.ndarray:
    """Lays (heads, reach) out so that one key's bias on a tile's rows is contiguous, with the mask in it.

    For each kv head it holds `TILE_ROWS` times the hub's bias, and then (distances, heads that share it).
    """
    masked = np.pad(by_distance, [(0, 0), (TILE_ROWS, TILE_ROWS)], constant_values=-np.inf)
    by_row = masked.reshape(kv_heads, -1, masked.shape[1]).transpose(0, 2, 1).reshape(kv_heads, -1)
    table = np.pad(by_row, [(0, 0), (TILE_ROWS, 0)], constant_values=hub_bias)
    return np.ascontiguousarray(table * LOG2_E, np.float32)


def solve(problem: Problem, threads: int) -> None:
    """The result does not depend on which thread takes which task."""
    taken = np.zeros(1, np.int64)
    if threads == 1 or not _PARALLEL.acquire(blocking=False):
        _work(problem, taken)
        return
    try:
        _work_in_parallel(problem, taken, jit.use_torch_threads())
    finally:
        _PARALLEL.release()


@numba.njit(parallel=True, **jit.COMPILE)
def _work_in_parallel(problem: Problem, taken: Any, threads: int) -> None:
    for _ in numba.prange(threads):
        _work(problem, taken)


@numba.njit(**jit.COMPILE)
def _work(problem: Problem, taken: Any) -> None:
    """Takes tasks until none is left. `taken` counts them for all threads."""
    sharing = problem.heads // problem.kv_heads
    edges = numba.carray(jit.pointer(problem.edges), (problem.documents + 1, 2), np.int64)
    memory = np.empty((5 * problem.head_dim + 2 * TILE_KEYS + 4) * TILE_ROWS, np.float32)
    scratch = np.int64(memory.ctypes.data) // VECTOR_BYTES * VECTOR_BYTES + VECTOR_BYTES
    while True:
        task = add_atomically(np.int64(taken.ctypes.data), 1)
        document, within = divmod(task, problem.kv_heads * problem.parts)
        if document >= problem.documents:
            break
        kv_head, part = divmod(within, problem.parts)
        first_query, first_key = edges[document, 0], kv_head * problem.keys + edges[document, 1]
        queries = edges[document + 1, 0] - first_query
        earlier = edges[document + 1, 1] - edges[document, 1] - queries
        for first_row in range(part * TILE_ROWS, queries * sharing, problem.parts * TILE_ROWS):
            rows = min(TILE_ROWS, queries * sharing - first_row)
            lanes = (rows + LANES - 1) // LANES * LANES
            start = max(earlier + first_row // sharing - problem.reach + 1, problem.hub_size)
            end = earlier + (first_row + rows - 1) // sharing + 1
            tile = Tile(first_row, rows, lanes, kv_head, first_query, first_key, earlier, start, end)
            if problem.output_grad:
                _backward(problem, tile, part, scratch)
            else:
                _forward(problem, tile, scratch)
    memory[0] = 0  # numba would otherwise free it after its address is taken


@numba.njit(**HELPER)
def _forward(problem: Problem, tile: Tile, scratch: int) -> None:
    size, rows, lanes = problem.head_dim, tile.rows, tile.lanes
    query_columns, output, scores, peaks, totals, shrinks = _carve(scratch, size, size, TILE_KEYS, 1, 1)
    _transpose(problem, tile, problem.query, query_columns, problem.scale * LOG2_E)
    _fill(output, rows * size, 0.0)
    _fill(peaks, lanes, -1e30)  # not -inf, since a row may see no key of the first block
    _fill(totals, lanes, 0.0)

    first = 0 if problem.hub_size else tile.start
    while first < tile.end:
        count, following = _next_block(problem, tile, first)
        offset = FLOAT_BYTES * (tile.first_key + first) * size
        small_matmul(scores, problem.key + offset, size, 1, query_columns, count, size, lanes, False)
        bias, bias_step = _bias_of(problem, tile, first)
        for lane in range(0, FLOAT_BYTES * lanes, VECTOR_BYTES):
            before = peak = load_floats(peaks + lane)
            for key in range(count):
                place = scores + FLOAT_BYTES * key * lanes + lane
                score = add(load_floats(place), load_floats(bias + key * bias_step + lane))
                store(place, score)
                peak = maximum(score, peak)
            shrink = exp2(subtract(before, peak))
            total = multiply(load_floats(totals + lane), shrink)
            for key in range(count):
                place = scores + FLOAT_BYTES * key * lanes + lane
                weight = exp2(subtract(load_floats(place), peak))
                store(place, weight)
                total = add(total, weight)
            store(peaks + lane, peak)
            store(totals + lane, total)
            store(shrinks + lane, shrink)
        for row in range(rows):
            row_output, factor = output + FLOAT_BYTES * row * size, floats(shrinks, rows)[row]
            if factor != 1:
                _scaled_copy(row_output, row_output, size, factor)
        small_matmul(output, scores, 1, lanes, problem.value + offset, rows, count, size, True)
        first = following

    logsumexp = floats(problem.logsumexp, problem.queries * problem.heads)
    for row in range(rows):
        index, row_total = _index_of(problem, tile, row), floats(totals, rows)[row]
        logsumexp[index] = floats(peaks, rows)[row] + np.log2(row_total)
        target = problem.output + FLOAT_BYTES * index * size
        _scaled_copy(target, output + FLOAT_BYTES * row * size, size, float32(1) / row_total)


@numba.njit(**HELPER)
def _backward(problem: Problem, tile: Tile, part: int, scratch: int) -> None:
    """With weights p, a score's gradient is p × (value · output_grad − output · output_grad)."""
    size, rows, lanes = problem.head_dim, tile.rows, tile.lanes
    query, query_columns, grad, grad_columns, query_grad, rest = _carve(scratch, size, size, size, size, size)
    weights, score_grads, logsumexp, means, _, _ = _carve(rest, TILE_KEYS, TILE_KEYS, 1, 1, 0)
    _transpose(problem, tile, problem.query, query_columns, problem.scale * LOG2_E)
    _transpose(problem, tile, problem.output_grad, grad_columns, 1.0)
    _fill(query_grad, rows * size, 0.0)
    _fill(logsumexp, lanes, 0.0)
    _fill(means, lanes, 0.0)
    for row in range(rows):
        index = _index_of(problem, tile, row)
        source, target = FLOAT_BYTES * index * size, FLOAT_BYTES * row * size
        _scaled_copy(query + target, problem.query + source, size, float32(problem.scale))
        _scaled_copy(grad + target, problem.output_grad + source, size, float32(1))
        floats(logsumexp, rows)[row] = floats(problem.logsumexp, index + 1)[index]
        floats(means, rows)[row] = _dot(problem.output + source, grad + target, size)

    first = 0 if problem.hub_size else tile.start
    while first < tile.end:
        count, following = _next_block(problem, tile, first)
        offset = FLOAT_BYTES * (tile.first_key + first) * size
        small_matmul(weights, problem.key + offset, size, 1, query_columns, count, size, lanes, False)
        small_matmul(score_grads, problem.value + offset, size, 1, grad_columns, count, size, lanes, False)
        bias, bias_step = _bias_of(problem, tile, first)
        for lane in range(0, FLOAT_BYTES * lanes, VECTOR_BYTES):
            row_logsumexp, mean = load_floats(logsumexp + lane), load_floats(means + lane)
            for key in range(count):
                place = FLOAT_BYTES * key * lanes + lane
                score = add(load_floats(weights + place), load_floats(bias + key * bias_step + lane))
                weight = exp2(subtract(score, row_logsumexp))
                store(weights + place, weight)
                store(score_grads + place, multiply(weight, subtract(load_floats(score_grads + place), mean)))
        own = offset + FLOAT_BYTES * part * problem.kv_heads * problem.keys * size
        small_matmul(problem.value_grad + own, weights, lanes, 1, grad, count, rows, size, True)
        small_matmul(problem.key_grad + own, score_grads, lanes, 1, query, count, rows, size, True)
        small_matmul(query_grad, score_grads, 1, lanes, problem.key + offset, rows, count, size, True)
        first = following

    for row in range(rows):
        target = problem.query_grad + FLOAT_BYTES * _index_of(problem, tile, row) * size
        _scaled_copy(target, query_grad + FLOAT_BYTES * row * size, size, float32(problem.scale))


@numba.njit(**HELPER)
def _carve(address: int, a: int, b: int, c: int, d: int, e: int) -> tuple[int, int, int, int, int, int]:
    """The addresses of six arrays in a row. The first five hold so many floats for each row of a tile."""
    unit = FLOAT_BYTES * TILE_ROWS
    second = address + unit * a
    third = second + unit * b
    fourth = third + unit * c
    fifth = fourth + unit * d
    return address, second, third, fourth, fifth, fifth + unit * e


@numba.njit(**HELPER)
def _next_block(problem: Problem, tile: Tile, first: int) -> tuple[int, int]:
    """The number of keys in the block from `first`, and where the next block starts."""
    is_hub = first < problem.hub_size
    count = min(TILE_KEYS, (problem.hub_size if is_hub else tile.end) - first)
    return count, tile.start if first + count == problem.hub_size else first + count


@numba.njit(**HELPER)
def _bias_of(problem: Problem, tile: Tile, key: int) -> tuple[int, int]:
    """The address of a key's bias on the tile's rows, and the bytes from there to the next key's."""
    sharing = problem.heads // problem.kv_heads
    table = problem.bias + FLOAT_BYTES * tile.kv_head * (
        TILE_ROWS + (problem.reach + 2 * TILE_ROWS) * sharing
    )
    if key < problem.hub_size:
        return table, 0
    place = TILE_ROWS + (TILE_ROWS + tile.earlier - key) * sharing + tile.first_row
    return table + FLOAT_BYTES * place, -FLOAT_BYTES * sharing


@numba.njit(**HELPER)
def _index_of(problem: Problem, tile: Tile, row: int) -> int:
    """Of a tile's row, among all (queries × heads)."""
    sharing = problem.heads // problem.kv_heads
    query, head = divmod(tile.first_row + row, sharing)
    return (tile.first_query + query) * problem.heads + tile.kv_head * sharing + head


@numba.njit(**HELPER)
def _transpose(problem: Problem, tile: Tile, source: int, target: int, factor: float) -> None:
    """Writes the tile's rows of `source` as (head_dim, lanes)."""
    size = problem.head_dim
    columns = floats(target, (size, tile.lanes))
    if tile.rows < tile.lanes:
        _fill(target, size * tile.lanes, 0.0)
    for row in range(tile.rows):
        values = floats(source + FLOAT_BYTES * _index_of(problem, tile, row) * size, size)
        for i in range(size):
            columns[i, row] = values[i] * float32(factor)


@numba.njit(**HELPER)
def _fill(target: int, count: int, value: float) -> None:
    for shift in range(0, FLOAT_BYTES * count, VECTOR_BYTES):
        store(target + shift, spread(float32(value)))


@numba.njit(**HELPER)
def _scaled_copy(target: int, source: int, count: int, factor: Any) -> None:
    for shift in range(0, FLOAT_BYTES * count, VECTOR_BYTES):
        store(target + shift, multiply(load_floats(source + shift), spread(factor)))


@numba.njit(**HELPER)
def _dot(first: int, second: int, count: int) -> Any:
    total = float32(0)
    for i in range(count):
        total += floats(first, count)[i] * floats(second, count)[i]
    return total
