import json
from pathlib import Path

import pytest

from lmexp.runtime.files import recover, staged, to_json


class Killed(BaseException):
    pass


def write(folder, text):
    with staged(folder) as stage:
        (stage / "a").write_text(text)
        (stage / "b").write_text(text)


@pytest.mark.parametrize("survived", [0, 1])
def test_a_folder_is_whole_wherever_its_replacement_stops(survived, tmp_path, monkeypatch):
    write(tmp_path / "best", "old")
    rename, allowed = Path.replace, iter(range(survived))

    def dying(self, target):
        if next(allowed, None) is None:
            raise Killed
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", dying)
        write(tmp_path / "best", "new")
    recover(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["best"]
    assert [path.read_text() for path in (tmp_path / "best").iterdir()] == ["old", "old"]


def test_json_is_strict():
    assert json.loads(to_json({"a": [float("nan"), 1.5], "b": float("inf")})) == {"a": [None, 1.5], "b": None}
