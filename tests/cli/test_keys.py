"""docs/keys.md is what conf/ gives, and leaves nothing unexplained."""

from docs import make_keys
from tests.samples import ROOT

FILES = {file: make_keys.read(file) for file in ROOT.glob("conf/**/*.yaml")}


def test_the_page_is_current():
    written = (ROOT / "docs/keys.md").read_text(encoding="utf-8")
    assert written == make_keys.page(), "Run python docs/make_keys.py"


def test_every_group_is_on_it():
    assert {folder.name for folder in ROOT.glob("conf/*/")} == set(make_keys.GROUPS)


def test_every_option_says_what_it_is():
    silent = [file for file, (summary, _) in FILES.items() if not summary]
    assert {file.stem for file in silent} <= set(make_keys.SCRIPTS)


def test_every_key_is_explained_or_follows_one_that_is():
    keys = [key for _, keys in FILES.values() for key in keys]
    own = {key.name for key in keys if not key.value.startswith("${") and not key.name.startswith("hydra.")}
    assert own - {key.name for key in keys if key.meaning} == {
        "adapter"
    }  # a section, which none.yaml empties
