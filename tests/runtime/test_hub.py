"""The real Hub client against a stand-in server."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from lmexp import load_model
from lmexp.checks import UserError
from lmexp.data import TextData
from tests.stand_ins import HubDownloads, serving


@pytest.fixture
def hub(monkeypatch, tmp_path, trained):
    stand_in = HubDownloads()
    stand_in.repositories["me/model"] = {
        "main": {f.name: f.read_bytes() for f in (trained("llama") / "best").iterdir()}
    }
    with serving(stand_in) as address:
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's attempts
        yield stand_in


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("me/model", "gated", "is gated"),
        ("me/other", None, "has no model 'me/other'"),
        ("me/model@v9", None, "no revision 'v9'"),
        ("me/model", "limited", "limiting your requests"),
        ("me/model", "cut", "broke off"),
    ],
)
def test_each_fault_has_its_own_message_and_spoils_nothing(name, fault, message, hub):
    hub.fault = fault
    with pytest.raises(UserError, match=message):
        load_model(name)
    hub.fault = None
    assert load_model("me/model").model_type == "llama"


def test_a_cache_that_cannot_be_written_names_its_setting(hub):
    Path("hub").write_text("a file, where even root can make no folder")
    with pytest.raises(UserError, match="HF_HOME"):
        load_model("me/model")


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"model_type": "nobody_has_this"}, "nobody_has_this"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        (
            {"rope_scaling": {"rope_type": "yarn", "factor": 2, "llama_4_scaling_beta": 0.1}},
            "llama_4_scaling_beta",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_model_that_cannot_load_is_refused_before_its_weights_are_fetched(change, word, hub, script):
    files = hub.repositories["me/model"]["main"]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | change).encode()
    assert script("train", "model=pretrained", "model.path=me/model").refused(word)
    assert script("evaluate", "task=generate", "model.path=me/model").refused(word)
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def texts(path):
    source = TextData(f"hf://datasets/me/data{path}")
    return [
        [record.content for record in records] for records in (source.records(), source.validation_records())
    ]


def test_a_published_data_set_is_read_by_its_splits(hub):
    files = {f"data/{split}-00000-of-00001.txt": split.encode() for split in ("train", "validation", "test")}
    hub.repositories["me/data"] = {"main": files | {"README.md": b"About"}}
    assert texts("") == texts("/data") == texts("@main/data/*.txt") == [["train"], ["validation"]]


def test_a_data_set_that_a_script_makes_is_read_from_the_hubs_conversion(hub):
    converted = {f"en/{split}/0000.txt": split.encode() for split in ("train", "validation", "test")}
    hub.repositories["me/data"] = {
        "main": {"data.py": b"", "README.md": b"About"},
        "refs/convert/parquet": converted,
    }
    for path in "", "/en", "@refs/convert/parquet/en", "@refs%2Fconvert%2Fparquet", "@~parquet/en":
        assert texts(path) == [["train"], ["validation"]]
    hub.repositories["me/two"] = hub.repositories["me/data"] | {
        "refs/convert/parquet": converted | {"de/train/0.txt": b"Zug"}
    }
    with pytest.raises(UserError, match="subsets de, en"):
        TextData("hf://datasets/me/two")


def test_a_cached_model_draws_no_bar_on_a_terminal(hub, capsys, monkeypatch):
    load_model("me/model")
    capsys.readouterr()
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("tqdm.std.time", lambda: 0.0)  # however slow this machine is
    load_model("me/model")
    assert capsys.readouterr().err.strip() == ""
