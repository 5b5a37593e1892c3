"""The CPU's threads: how many a job has, and two pieces of work at once."""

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
LANES = 2  # more would mostly wait for Python's lock


@contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads >= before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `map`, but two items at a time, each with half of torch's threads.

    Threads that share every small product spend much of their time on meeting. These meet once for each item.
    """
    pool = _lanes(torch.get_num_threads())
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > LANES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])  # after an error, nothing runs on


@cache
def _lanes(threads: int) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(LANES)
    started = threading.Barrier(LANES)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets it up, which would undo the next line
        torch.set_num_threads(max(threads // LANES, 1))
        started.wait()

    list(pool.map(start, range(LANES)))
    torch.set_num_threads(threads)  # each thread keeps its own count; this is the one for new threads
    return pool
