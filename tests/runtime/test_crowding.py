"""Giving way to other programs. benchmarks/busy.py measures what it gains."""

import itertools
import subprocess
import sys
import threading
import time

import psutil
import pytest

from lmexp.runtime import crowding

pytestmark = pytest.mark.skipif(not crowding._gnu_openmp(), reason="needs GNU's OpenMP")


def test_another_programs_load_is_seen():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            loads = crowding._others_load(psutil.Process().cpu_affinity(), threading.Event())
            assert any(load > crowding.SLACK for load in itertools.islice(loads, 40))
        finally:
            other.kill()


def test_openmp_has_more_threads_than_cores_only_while_they_are_crowded(monkeypatch):
    process, has_spare = psutil.Process(), []
    cores = len(process.cpu_affinity())

    def loads(*_):
        before = {thread.id for thread in process.threads()}
        for load, is_crowded in (0.3, False), (1.0, True), (0.9, True), (0.0, False), (1.0, True):
            yield load
            for _ in range(500):  # threads start and end in their own time
                found = len({thread.id for thread in process.threads()} - before) > cores
                if found == is_crowded:
                    break
                time.sleep(0.01)
            has_spare.append(found)

    monkeypatch.setattr(crowding, "_others_load", loads)
    crowding._watch(crowding._gnu_openmp(), cores, threading.Event())
    assert has_spare == [False, True, True, False, True]
