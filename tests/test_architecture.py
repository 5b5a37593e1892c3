"""What docs/architecture.md says of the source, beyond the import rules of `make lint`."""

import graphlib
import re

import grimp
import pytest

from tests.samples import ROOT


def test_no_modules_import_one_another_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("lmexp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_the_reading_order_has_the_files_sizes():
    listed = re.findall(
        r"`([\w/]+\.py)` \((\d+)\)", (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    )
    sizes = {name: len((ROOT / "lmexp" / name).read_bytes().splitlines()) for name, _ in listed}
    assert len(sizes) > 20 and sizes == pytest.approx({name: int(size) for name, size in listed}, abs=25)
