"""On Linux, idle threads spin while the cores are free, and sleep at once while other programs want them.

Either choice, made for good, is slow on the other kind of machine. Neither changes a result.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

LOOK_SECONDS = 0.25
SLACK = 0.5  # of a core; less than that is no competition


@contextmanager
def giving_way(threads: int) -> Iterator[None]:
    """For a job that computes on so many threads."""
    if threads < 2 or not (openmp := _gnu_openmp()):
        yield
        return
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(openmp, threads, ended), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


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
    looks = (threads + others > len(cores) + SLACK for others in _others_load(cores, ended))
    for is_crowded in looks:
        if is_crowded:
            with _spare_threads(openmp, len(cores) + 1):
                all(looks)  # until it is not


def _others_load(cores: list[int], ended: threading.Event) -> Iterator[float]:
    """How many of these cores the other processes have kept busy since the last look."""
    own = psutil.Process()
    psutil.cpu_percent(percpu=True)
    own.cpu_percent()
    while not ended.wait(LOOK_SECONDS):
        busy = sum(load for core, load in enumerate(psutil.cpu_percent(percpu=True)) if core in cores)
        yield (busy - own.cpu_percent()) / 100


@contextmanager
def _spare_threads(openmp: ctypes.CDLL, count: int) -> Iterator[None]:
    """GNU's OpenMP has no call to change its spinning, but all but stops it while it has more threads than cores.

    A team's threads stay, asleep, until the thread that started them ends.
    """
    released = threading.Event()

    def hold() -> None:
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, count, 0)  # any function that does nothing
        released.wait()

    holder = threading.Thread(target=hold, daemon=True)
    holder.start()
    try:
        yield
    finally:
        released.set()
        holder.join()
