"""On Linux, idle threads spin while the cores are free, and sleep at once while other programs want them.

Either choice, made for good, is slow on the other kind of machine. Neither changes a result.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import psutil

POLL_SECONDS = 0.25
SLACK = 0.5  # of a core; less than that is no competition


def giving_way(threads: int) -> AbstractContextManager[None]:
    """For a job that computes on this many threads."""
    if threads < 2 or not (openmp := _gnu_openmp()):
        return nullcontext()
    return _in_background(partial(_watch, openmp, threads))


@contextmanager
def _in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Runs `work` on a thread, with an event that is set when the block ends."""
    ended = threading.Event()
    thread = threading.Thread(target=work, args=(ended,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _gnu_openmp() -> ctypes.CDLL | None:
    """If torch has loaded it."""
    if sys.platform != "linux":
        return None
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def _watch(openmp: ctypes.CDLL, threads: int, ended: threading.Event) -> None:
    cores = psutil.Process().cpu_affinity()
    polls = (threads + others > len(cores) + SLACK for others in _others_load(cores, ended))
    for is_crowded in polls:
        if is_crowded:
            with _in_background(partial(_hold_spare_threads, openmp, len(cores) + 1)):
                while next(polls, False):  # wait until the cores are free again
                    pass


def _others_load(cores: list[int], ended: threading.Event) -> Iterator[float]:
    """How many of these cores the other processes have kept busy since the last poll."""
    own = psutil.Process()
    psutil.cpu_percent(percpu=True)
    own.cpu_percent()
    while not ended.wait(POLL_SECONDS):
        busy = sum(load for core, load in enumerate(psutil.cpu_percent(percpu=True)) if core in cores)
        yield (busy - own.cpu_percent()) / 100


def _hold_spare_threads(openmp: ctypes.CDLL, count: int, released: threading.Event) -> None:
    """GNU's OpenMP has no call to turn spinning off, but it hardly spins while it has more threads than cores.

    A team's threads stay, asleep, until the thread that started them ends.
    """
    openmp.GOMP_parallel(openmp.omp_get_thread_num, None, count, 0)  # any function that does nothing
    released.wait()
