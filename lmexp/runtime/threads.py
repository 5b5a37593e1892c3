"""The CPU's threads: how many a job has, and two pieces of work at once."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
POOL_THREADS = 2  # the threads of `side_by_side`; more would mostly wait for the GIL


def usable_cores() -> int:
    """Slurm and containers may allow a process fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `map`, but two items at a time, each with half of torch's threads.

    For small matmuls, synchronizing threads costs more than the arithmetic. This synchronizes once for each item.
    """
    pool = _pool(torch.get_num_threads())
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > POOL_THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])  # leave nothing running after an error


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(POOL_THREADS)
    started = threading.Barrier(POOL_THREADS)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets it up, which would undo the next line
        torch.set_num_threads(max(threads // POOL_THREADS, 1))
        started.wait()

    list(pool.map(start, range(POOL_THREADS)))
    torch.set_num_threads(threads)  # each thread keeps its own count; this is the one for new threads
    return pool
