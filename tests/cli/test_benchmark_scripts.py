"""The scripts in benchmarks/ take too long for a test, so a renaming could break one unnoticed."""

import ast
import importlib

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
