"""A decoding step on a CPU as one call: the threads work through a table of operations, without Python.

Each operation is cut into tasks, which the threads take as they come free. A thread waits for unfinished tasks
only, never for another thread to arrive, so the step also runs when the system gives it fewer threads.
"""

from typing import Any

import numba
import numpy as np
from numba import carray, float32

from lmexp.kernels.cpu import jit, matmul
from lmexp.kernels.cpu.attention import attend
from lmexp.kernels.cpu.jit import HELPER, add_atomically, exp, floats, load_atomically, pointer

NORM, ROTATE, STORE, ATTEND, GATE, FLOAT_MATMUL, INT8_WEIGHT_MATMUL, INT8_MATMUL, INT4_MATMUL = range(9)
TASK_WEIGHTS = 1 << 20  # of a matmul, at most
OPERATION = np.dtype(
    [
        ("kind", np.int64),
        ("waits", np.int64),  # for all operations before it
        ("source", np.int64),  # the buffer (tokens, width) that it reads
        ("target", np.int64),  # the buffer (tokens, rows) that it writes
        ("width", np.int64),
        ("rows", np.int64),
        ("adds", np.int64),  # to the target
        # Addresses. 0 is none.
        ("weight", np.int64),
        ("bias", np.int64),
        ("scales", np.int64),
        ("offsets", np.int64),
        ("row_order", np.int64),
        ("tile_bytes", np.int64),
        ("group_size", np.int64),  # entries with one scale, one norm or one head
        ("cache_index", np.int64),  # 2 × layer for keys, and one more for values
        ("kv_heads", np.int64),
        ("window", np.int64),
        ("block_tokens", np.int64),
        ("eps", np.float32),
        ("input_step", np.float32),  # 0 finds one for each block of inputs…
        ("input_levels", np.float64),  # …whose largest entry is this many steps
    ]
)
# A token's sequence: its pool (2 × layers, kv heads, slots, head_dim), its table of blocks, and its position.
TOKEN = np.dtype([("pool", np.int64), ("slots", np.int64), ("table", np.int64), ("position", np.int64)])


def run(
    operations: np.ndarray,
    buffers: list[np.ndarray],
    tokens: np.ndarray,
    rotations: np.ndarray,
    heads: int = 0,
) -> None:
    """`rotations` is (positions, 2, head_dim). Each buffer has room for what any operation puts there."""
    threads = jit.use_torch_threads()
    scratch_bytes = matmul.scratch_bytes(len(tokens), int(operations["width"].max()))
    scratch_bytes += 4 * heads * int(tokens["position"].max() + 1)
    scratch = np.empty((threads, scratch_bytes // 64 + 1, 8), np.int64)
    addresses = np.array([buffer.ctypes.data for buffer in buffers], np.int64)
    counters = np.zeros((len(operations) + 1, 8), np.int64)  # each in a cache line of its own
    _run(operations, addresses, tokens, rotations, scratch, counters)


@numba.njit(parallel=True, **jit.COMPILE)
def _run(operations: Any, buffers: Any, tokens: Any, rotations: Any, scratch: Any, counters: Any) -> None:
    for thread in numba.prange(len(scratch)):
        _work(operations, buffers, tokens, rotations, scratch[thread], len(scratch), counters)


@numba.njit(**HELPER)
def _work(
    operations: Any, buffers: Any, tokens: Any, rotations: Any, scratch: Any, threads: int, counters: Any
) -> None:
    """`counters` has the tasks taken of each operation, and then all that are done."""
    done, due, own = counters[-1].ctypes.data, 0, scratch.ctypes.data
    for index in range(len(operations)):
        op = operations[index]
        while op.waits and load_atomically(done) < due:
            pass
        tasks, taken = _tasks(op, len(tokens), threads), counters.ctypes.data + 64 * index
        x = floats(buffers[op.source], (len(tokens), op.width))
        out = floats(buffers[op.target], (len(tokens), op.rows))
        task = first = add_atomically(taken, 1)
        finished = 0
        while task < tasks:
            if op.kind >= FLOAT_MATMUL:
                _multiply(op, x, out, own, task, tasks, task == first)
            elif op.kind == ATTEND:
                token, head = divmod(task, op.kv_heads)
                _attend(op, x, token, head, tokens[token], own)
            elif op.kind == NORM:
                _norm(op, x, out, task)
            elif op.kind == ROTATE:
                _rotate(op, x, task, rotations, tokens[task].position)
            elif op.kind == STORE:
                _store(op, x, task, tokens[task])
            else:
                _gate(x, out, task)
            finished += 1
            task = add_atomically(taken, 1)
        if finished:
            add_atomically(done, finished)
        due += tasks


@numba.njit(**HELPER)
def _tasks(op: Any, tokens: int, threads: int) -> int:
    if op.kind >= FLOAT_MATMUL:
        return threads * (1 + op.rows * op.width // (threads * TASK_WEIGHTS))
    return tokens * op.kv_heads if op.kind == ATTEND else tokens


@numba.njit(**HELPER)
def _multiply(layer: Any, x: Any, out: Any, own: int, part: int, parts: int, is_first: bool) -> None:
    """Each thread rounds the inputs for itself, which is quicker than waiting for one to do it."""
    shape = layer.rows, layer.width
    if is_first and layer.kind >= INT8_MATMUL:
        block = matmul.BLOCK if layer.kind == INT4_MATMUL else layer.width
        matmul.round_inputs(x, own, block, layer.input_step, layer.input_levels)
    if layer.kind == INT4_MATMUL:
        matmul.int4_matmul(layer, own, out, part, parts)
    elif layer.kind == INT8_MATMUL:
        matmul.int8_matmul(layer, carray(pointer(layer.weight), shape, np.int8), own, out, part, parts)
    elif layer.kind == INT8_WEIGHT_MATMUL:
        matmul.float_matmul(layer, carray(pointer(layer.weight), shape, np.int8), x, out, part, parts)
    elif len(x) <= matmul.FEW_TOKENS:
        matmul.float_matmul(layer, floats(layer.weight, shape), x, out, part, parts)
    else:
        if is_first:
            matmul.transpose_inputs(x, own)
        matmul.tiled_matmul(layer, floats(layer.weight, shape), own, out, part, parts)


@numba.njit(**HELPER)
def _norm(op: Any, x: Any, out: Any, token: int) -> None:
    """RMSNorm of the whole token, or of each of its heads."""
    weight = floats(op.weight, op.group_size)
    for start in range(0, op.width, len(weight)):
        given, normed, squares = x[token, start:], out[token, start:], float32(0)
        for i in range(len(weight)):
            squares += given[i] * given[i]
        scale = float32(1 / np.sqrt(squares / len(weight) + op.eps))
        for i in range(len(weight)):
            normed[i] = given[i] * scale * weight[i]


@numba.njit(**HELPER)
def _rotate(op: Any, x: Any, token: int, rotations: Any, position: int) -> None:
    """In place, as `rotary.rotate` does."""
    half = op.group_size // 2
    for start in range(0, op.width, 2 * half):
        first, second = x[token, start:], x[token, start + half :]
        for i in range(half):
            cos, minus_sin = rotations[position, 0, i], rotations[position, 1, i]
            first[i], second[i] = (
                first[i] * cos + second[i] * minus_sin,
                second[i] * cos - first[i] * minus_sin,
            )


@numba.njit(**HELPER)
def _cached(op: Any, sequence: Any, index: int) -> Any:
    """(kv heads, slots, head_dim) keys or values."""
    shape = op.kv_heads, sequence.slots, op.group_size
    return floats(sequence.pool + 4 * index * shape[0] * shape[1] * shape[2], shape)


@numba.njit(**HELPER)
def _table(op: Any, sequence: Any) -> Any:
    return carray(pointer(sequence.table), sequence.position // op.block_tokens + 1, np.int64)


@numba.njit(**HELPER)
def _store(op: Any, x: Any, token: int, sequence: Any) -> None:
    cached = _cached(op, sequence, op.cache_index)
    block, place = divmod(sequence.position, op.block_tokens)
    slot = _table(op, sequence)[block] * op.block_tokens + place
    for head in range(op.kv_heads):
        given, kept = x[token, head * op.group_size :], cached[head, slot]
        for i in range(len(kept)):
            kept[i] = given[i]


@numba.njit(**HELPER)
def _attend(op: Any, queries: Any, token: int, head: int, sequence: Any, own: int) -> None:
    """For the heads that share one kv head. The results take the queries' place."""
    sharing = op.width // op.group_size // op.kv_heads
    query = floats(queries[token, head * sharing * op.group_size :].ctypes.data, (sharing, op.group_size))
    keys, values = (
        _cached(op, sequence, op.cache_index)[head],
        _cached(op, sequence, op.cache_index + 1)[head],
    )
    attend(query, keys, values, _table(op, sequence), sequence.position, op.block_tokens, op.window, own)


@numba.njit(**HELPER)
def _gate(gates: Any, out: Any, token: int) -> None:
    """Multiplies `out` by silu(gates)."""
    for i in range(out.shape[1]):
        out[token, i] *= gates[token, i] / (float32(1) + exp(-gates[token, i]))
