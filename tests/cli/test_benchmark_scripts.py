"""The scripts in benchmarks/ take too long for a test, so a renaming could break one unnoticed."""

import ast
import importlib
import runpy
from pathlib import Path

import pytest

from tests.samples import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda file: file.name)
def test_what_a_script_imports_from_lmexp_exists(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lmexp"):
            names = [each.name for each in node.names]
            module = importlib.__import__(node.module, fromlist=names)
            assert [name for name in names if not hasattr(module, name)] == []


def test_the_gpu_targets_go_on_after_a_failure_or_a_hang_and_keep_what_they_have():
    run_in_time = runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["run_in_time"]
    commands = [
        (60, ["-c", "print(6 * 7); exit(3)"]),
        (0.1, ["-c", "while True: pass"]),
        (60, ["-c", "print(7 * 8)"]),
    ]
    assert not run_in_time(commands, 600, Path("outputs/log.txt"))
    results = [line for line in Path("outputs/log.txt").read_text().splitlines() if line and line[0] != "$"]
    assert results == ["42", "Failed with exit code 3.", "Stopped after 0 s.", "56"]
    assert run_in_time(commands, 0, Path("log.txt")) and Path("log.txt").read_text().count("Not run") == 3
