import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from lmexp.cli.app import CONF
from lmexp.cli.folders import fresh_name
from lmexp.components import factory
from lmexp.data import DataSource
from lmexp.models.formats.empty import build_empty
from tests.samples import ROOT, stories, write_stories


def config(*overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return OmegaConf.to_container(compose("train", list(overrides)), resolve=True)


def test_combinations_bring_defaults_and_the_command_line_wins():
    sft = config("task=sft")
    assert (sft["data"]["_target_"], sft["neftune_alpha"]) == ("lmexp.data.StdlibChat", 5)
    assert config("model=pretrained")["optimizer"]["lr"] < sft["lr"] / 5
    recipe = config("experiment=sft_500m", "data=chat", "lr=1e-5")
    assert (recipe["data"]["_target_"], recipe["optimizer"]["_target_"]) == (
        "lmexp.data.ChatData",
        "lmexp.AdamW",
    )
    assert (recipe["optimizer"]["lr"], recipe["batch_size"], recipe["seq_len"], recipe["epochs"]) == (
        1e-5,
        128,
        2048,
        3,
    )
    published = config("experiment=xonelm_tinystories")
    assert (published["model"]["dim"], published["lr"], published["max_tokens"]) == (512, 8e-4, 32_000_000)


@pytest.mark.parametrize("model", ["xonelm", "llama"])
@pytest.mark.parametrize(("size", "millions"), [("tiny", 1.1), ("small", 9), ("base", 54), ("500m", 540)])
def test_sizes(size, millions, model):
    settings = config(f"size={size}", f"model={model}")
    built = build_empty(
        factory(settings["model"], "model"), {"vocab_size": settings["tokenizer"]["vocab_size"]}
    )
    assert built.num_parameters() / 1e6 == pytest.approx(millions, rel=0.08)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("lrr=1", ["lrr", "Did you mean lr?"]),
        ("model.dimm=1", ["Did you mean model.dim?"]),
        ("+model.width=1", ["model.width is not a setting"]),
        ("lr=-1", ["lr=-1", "greater than 0"]),
        ("lr=fast", ["lr=fast", "number"]),
        ("lr=1e-3,3e-3", ["add -m"]),
        ("min_lr=1", ["min_lr", "above lr"]),
        ("batch_size=0", ["batch_size=0"]),
        ("dropout=1", ["dropout=1"]),
        ("model.dim=130", ["model.dim (130)", "num_heads (4)"]),
        ("model=llama model.num_kv_heads=3", ["num_kv_heads"]),
        ("model=gpt", ["model=gpt", "llama"]),
        ("model.path=x", ["model=pretrained"]),
        ("model=pretrained", ["model.path="]),
        ("model=pretrained model.path=./gone", ["no folder ./gone"]),
        ("data.path=x", ["data=text"]),
        ("data=text", ["data.path="]),
        ("data=text data.path=gone.txt", ["data.path", "gone.txt"]),
        ("data=text data.path=é.txt", ["Quote"]),
        ("data=text data.path=x data.encoding=klingon", ["data.encoding"]),
        ("data=stdlib_chat", ["task=sft"]),
        ("task=loss", ["evaluate.py"]),
        ("optimizer=adamw hardware.precision=pure_bf16", ["rounded away", "luminav"]),
        ("optimizer.buffer=3", ["optimizer.buffer=3"]),
        ("hardware.precision=fp64", ["hardware.precision", "bf16"]),
        ("plugins=[absent]", ["plugins", "absent"]),
        ("init_weights=gone.pt", ["init_weights", "gone.pt"]),
        ("task=sft scorers=[absent.f]", ["scorers", "absent"]),
        ("previews=[{text:a}]", ["previews", "prompt"]),
    ],
)
def test_mistakes_get_a_short_error_before_any_long_work(overrides, words, script, monkeypatch):
    monkeypatch.setattr(DataSource, "tokenizer", None)
    assert script("train", *overrides.split(), folder=False).refused(*words)
    assert not list(Path().glob("outputs/*"))


def test_the_script_itself_exits_non_zero():
    done = subprocess.run([sys.executable, ROOT / "train.py", "lrr=1"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1


def test_odd_paths_and_a_config_that_repeats_the_run(script, text_args):
    path = write_stories(Path("my tales=é.txt"), stories(20))
    outcome = script("train", *text_args, f'data.path="{path}"', "max_steps=2", folder="run ü=1")
    saved = yaml.safe_load((outcome.folder / "config.yaml").read_text())
    assert saved["data"]["path"] == str(path.absolute()) and saved["optimizer"]["lr"] == saved["lr"]
    assert "'model.path=\"run ü=1\"'" in outcome.out
    Path("run ü=1").rename("saved")
    # In a process of its own: with this config, Hydra installs its default log handlers.
    flags = f"--config-path={Path('saved').absolute()}", "--config-name=config"
    subprocess.run([sys.executable, ROOT / "train.py", *flags, "hydra.run.dir=again"], check=True)
    first, again = (json.loads(Path(name, "result.json").read_text()) for name in ("saved", "again"))
    assert again["val_loss"] == first["val_loss"]


def test_a_typed_length_outranks_a_recipes_and_an_ignored_rate_is_refused(script, text_args):
    assert (
        script("train", *text_args, "experiment=xonelm_tinystories", "size=tiny", "epochs=0.1").result["step"]
        < 50
    )
    assert script("train", *text_args, "optimizer.lr=0.5").refused("Set lr")


def test_evaluating_warns_that_the_runs_data_has_changed(script, quick):
    path = write_stories(Path("s.txt"), stories(40))
    model = f"model.path={script('train', *quick, 'data.path=s.txt').folder}"
    assert "has changed" not in script("evaluate", model).err
    write_stories(path, stories(41))
    assert "has changed" in script("evaluate", model).err


def test_runs_started_in_one_second_get_folders_of_their_own():
    assert len({fresh_name("train") for _ in range(5)}) > 1
