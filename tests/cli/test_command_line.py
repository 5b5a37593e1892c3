"""Flags, help, and settings that are removed or given the wrong shape."""

import re
from pathlib import Path

import pytest
import yaml

import lmexp
from lmexp.cli.app import CONF
from tests.releases import interface


@pytest.mark.parametrize("name", interface.SCRIPTS)
def test_help_fits_a_screen_and_names_every_option(name, script):
    shown = script(name, "--help", folder=False)
    lines = shown.out.splitlines()
    assert shown.code == 0 and len(lines) < 24 and max(map(len, lines)) <= 84
    groups = {"train": r"\w+", "evaluate": "task", "quantize": "quant"}[name]
    options = {
        option
        for command in interface.commands()
        for option in re.findall(rf"^{name} {groups}=(\w+)", command)
    }
    assert options - {"auto"} <= set(re.findall(r"\w+", shown.out))
    assert script(name, "--version", folder=False).out == f"{lmexp.__version__}\n"


def test_hydras_own_flags_work(script):
    assert (
        yaml.safe_load(script("train", "lr=0.5", "--cfg", "job", "--resolve", folder=False).out)["optimizer"][
            "lr"
        ]
        == 0.5
    )
    assert "size/tiny" in script("train", "--info", "defaults", folder=False).out
    assert "hydra/launcher" in script("train", "--hydra-help", folder=False).out


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--lr 3e-4", "lr=3e-4"),
        ("seed=1 --lr=3e-4 size=tiny", "lr=3e-4"),
        ("--batch-size 4", "batch_size=4"),
        ("--model llama", "model=llama"),
        ("--compile seed=1", "compile=true"),
        ("--resume outputs/a", "resume=outputs/a"),
        ("-lr 0.1", "lr=0.1"),
        ("-model llama", "model=llama"),
        ("--config-dir nowhere", "nowhere"),
    ],
)
def test_a_flag_is_answered_with_its_override(words, advice, script):
    assert script("train", *words.split(), folder=False).refused(advice)


def test_a_suggestion_is_listed_once(script):
    message = script("train", "data.path=x", folder=False).err
    options = re.findall(r"data=\w+", message)
    assert "data=text" in options and len(options) == len(set(options))


@pytest.mark.parametrize("name", interface.SCRIPTS)
def test_no_section_can_be_broken_into_a_traceback(name, script, quick, trained):
    job = (
        quick
        if name == "train"
        else [f"model.path={trained('llama')}", "calibration.samples=1"][: 1 + (name == "quantize")]
    )
    config = yaml.safe_load(script(name, "--cfg", "job", folder=False).out)
    for key in (key for key, value in config.items() if isinstance(value, dict) and key != "size"):
        # A config that the first release saved for evaluate.py has no tokenizer section.
        for word in f"{key}=null", f"{key}=3", *[f"~{key}"] * (key != "tokenizer"):
            others = [each for each in job if not each.startswith((f"{key}.", f"{key}="))]
            assert script(name, *others, word).refused(key), word


def test_a_value_has_the_same_effect_in_a_file_as_on_the_command_line(script, text_args, text_file, trained):
    def experiment(values):
        Path("mine/experiment").mkdir(parents=True, exist_ok=True)
        Path("mine/experiment/x.yaml").write_text("# @package _global_\n" + yaml.safe_dump(values))
        return "--config-dir=mine"

    def saved(outcome):
        return yaml.safe_load((outcome.folder / "config.yaml").read_text())

    cut = [
        *text_args,
        "task=distill",
        f"task.target={trained('llama')}",
        "task.target_layers=1",
        "max_steps=1",
    ]
    default = saved(script("train", *cut, "min_lr=${lr}"))
    assert default["lr"] == default["optimizer"]["lr"] == default["min_lr"] == 1e-4
    assert default["model"] == {"_target_": "lmexp.Pretrained", "path": str(trained("llama"))}
    sizes_rate = yaml.safe_load((CONF / "size/tiny.yaml").read_text())["size"]["lr"]["luminav"]
    assert saved(script("train", *cut, experiment({"lr": sizes_rate}), "experiment=x"))["lr"] == sizes_rate

    for chosen in (
        ["model=xonelm"],
        ["model.dim=64"],
        [experiment({"defaults": [{"override /model": "xonelm"}]}), "experiment=x"],
    ):
        assert script("train", *cut, *chosen).refused("a Llama", "XoneLM", "target_layers")
    assert "are not used" in script("train", *cut, "model=llama").err

    model = f"model.path={trained('llama')}"
    for values, word in (
        ({"eval_max_tokens": 64}, "eval_max_tokens=64"),
        ({"data": {"path": str(text_file)}}, f"data.path={text_file}"),
    ):
        in_file = script("evaluate", model, experiment(values), "+experiment=x").result
        assert (
            in_file["tokens"]
            == script("evaluate", model, word).result["tokens"]
            != script("evaluate", model).result["tokens"]
        )


def test_an_empty_value_names_no_plugin_and_no_benchmark(script, quick):
    outcome = script("train", "-m", *quick, "plugins=", "benchmarks=", "seed=0,1")
    assert outcome.code == 0 and "plugins=[" not in outcome.out, outcome.err
