"""Every stored format has a version, a released file of that version, and a row in the manual."""

import importlib
import json
import re
import tarfile
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.samples import ROOT

# The module that has a format's version, and the file that it is written to.
FORMATS = {
    "lmexp.models.formats.folder": "lmexp.json",
    "lmexp.data.store.corpus": "metadata.json",
    "lmexp.tracking.runs": "run.json",
    "lmexp.tracking.sweeps": "sweep.json",
    "lmexp.training.checkpoints": "state.json",
    "lmexp.comparison.contest.outcome": "verdict.json",
    "lmexp.comparison.scaling.outcome": "scaling.json",
    "lmexp.tasks.evaluate.answer_file": ".NAME.jsonl.json",
    "lmexp.training.objectives.dpo": "reference.json",
    "lmexp.quant.journal": "journal/*.safetensors",
}


def version_in(name, content):
    if name.endswith(".safetensors"):
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return int(header["__metadata__"]["format_version"])
    stored = json.loads(content)
    return stored.get("format_version", stored.get("lmexp_format"))


@pytest.fixture(scope="module")
def released():
    """The name of a file and a version of it, for all that the releases stored."""
    # A format that is newer than the last release has a plain file beside this one.
    found = {
        (file.name, version_in(file.name, file.read_bytes())) for file in Path(__file__).parent.glob("*.json")
    }
    for file in Path(__file__).parent.glob("*/stored.tar.xz"):
        with tarfile.open(file) as archive:
            for entry in archive:
                for name in FORMATS.values():
                    if fnmatch(entry.name, f"*/{name}"):
                        found.add((name, version_in(name, archive.extractfile(entry).read())))
    return found


def test_the_table_has_every_format():
    versioned = [file for file in ROOT.glob("lmexp/**/*.py") if b"\nFORMAT_VERSION =" in file.read_bytes()]
    assert {".".join(file.relative_to(ROOT).with_suffix("").parts) for file in versioned} == FORMATS.keys()


@pytest.mark.parametrize(("module", "name"), FORMATS.items())
def test_each_version_has_a_fixture_and_the_newest_is_in_the_manual(module, name, released):
    newest = importlib.import_module(module).FORMAT_VERSION
    assert {(name, version) for version in range(1, newest + 1)} <= released
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    assert re.search(rf"\| [^|]*\b{newest}\b[^|]* \| `{re.escape(name)}` \| \[", page)
