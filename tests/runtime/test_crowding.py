"""Giving way to other programs. benchmarks/busy.py measures what it gains."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from lmexp.runtime import crowding

pytestmark = pytest.mark.skipif(not crowding._gnu_openmp(), reason="needs GNU's OpenMP")


def test_the_load_of_others_is_that_of_our_cores_less_our_own(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_percent", lambda percpu: [100.0, 70.0, 90.0])
    monkeypatch.setattr(psutil.Process, "cpu_percent", lambda self: 120.0)
    answers = iter([False, True])
    ended = SimpleNamespace(wait=lambda seconds: next(answers))
    assert list(crowding._others_load([0, 2], ended)) == pytest.approx([0.7])


def test_spare_threads_are_held_only_while_the_cores_are_crowded(monkeypatch):
    cores, held, seen = len(psutil.Process().cpu_affinity()), [], []

    @contextmanager
    def holding(work):
        held.append(work.args[1])
        yield
        held.pop()

    def loads(*_):
        for load in 0.3, 1.0, 0.9, 0.0, 1.0:
            yield load
            seen.append(list(held))

    monkeypatch.setattr(crowding, "_in_background", holding)
    monkeypatch.setattr(crowding, "_others_load", loads)
    crowding._watch(crowding._gnu_openmp(), cores, threading.Event())
    assert seen == [[], [cores + 1], [cores + 1], [], [cores + 1]] and not held


def test_openmp_has_started_the_spare_threads_when_the_holder_begins_to_wait():
    def ids():
        return {thread.id for thread in psutil.Process().threads()}

    before, started = ids(), []
    released = SimpleNamespace(wait=lambda: started.extend(ids() - before))
    holder = threading.Thread(target=crowding._hold_spare_threads, args=(crowding._gnu_openmp(), 5, released))
    holder.start()
    holder.join()
    assert len(started) >= 5
