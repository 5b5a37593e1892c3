"""A model that something was trained from stays usable."""

import shutil
from pathlib import Path

import pytest

import lmexp
from tests.plugins import forget_plugins, stop_at_step


@pytest.fixture
def adapt(script, text_args):
    words = [*text_args, "model=pretrained", "adapter=lora", "max_steps=4", "lr=0.01"]
    return lambda base, folder: script("train", *words, f"model.path='{base}'", folder=folder)


def loss(path):
    return lmexp.evaluate("hardware=cpu", model={"path": path})["loss"]


@pytest.mark.parametrize("base", ["finished", "stopped"])
def test_an_adapter_outlives_the_extension_of_its_base(base, script, quick, adapt, monkeypatch):
    with stop_at_step(3 if base == "stopped" else 0):
        script("train", *quick, "max_steps=4", folder="base")
    expected = adapt("base", "adapter").result["val_loss"]
    with stop_at_step(2):
        adapt("base", "halfway")
    if base == "finished":
        monkeypatch.setenv("LMEXP_CACHE", "elsewhere")  # as for an adapter of an earlier release
    assert script("train", "resume=base", "max_steps=12", folder="base").result["best_step"] == 12
    assert loss("adapter/final") == pytest.approx(expected, abs=1e-5)
    assert script("train", "resume=halfway", folder="halfway").result["val_loss"] == expected


def test_a_stopped_run_that_nothing_came_from_keeps_no_earlier_model(script, quick):
    with stop_at_step(3):
        script("train", *quick, "max_steps=6", "seed=77", folder="alone")
    assert script("train", "resume=alone", folder="alone").code == 0 and not list(
        Path("alone").glob("*-step-*")
    )


def test_a_copy_of_both_folders_uses_its_own_base(script, quick, adapt):
    script("train", *quick, folder="work/base")
    expected = adapt("work/base", "work/adapter").result["val_loss"]
    shutil.copytree("work", "copy")
    shutil.rmtree("work/base")
    script("train", *quick, "seed=1", folder="work/base")
    assert loss("copy/adapter/final") == pytest.approx(expected, abs=1e-5)
    with pytest.raises(lmexp.UserError, match="has changed since the adapter"):
        loss("work/adapter/final")


@pytest.mark.parametrize("place", ["outputs/adapter", "far/away"])
def test_clean_spares_a_base_that_its_sweep_set_aside(place, script, quick, adapt, monkeypatch):
    Path("my_plugin.py").write_text("")
    sweep = ["-m", *quick, "plugins=[my_plugin]", "seed=31,32"]
    script("train", *sweep, folder="outputs/sweep")
    [base] = Path("outputs/sweep").glob("*seed=31*")
    expected = adapt(base, place).result["val_loss"]
    Path("my_plugin.py").write_text("EDITED = True\n")
    forget_plugins()
    script("train", *sweep, folder="outputs/sweep")
    shutil.rmtree(base)
    if place.startswith("outputs"):
        monkeypatch.setenv("LMEXP_CACHE", "elsewhere")  # the adapter's own run tells what it needs
    lmexp.evaluate("task=clean", "task.confirm=true")
    assert [job.name for job in Path("outputs/sweep/.stale").iterdir()] == [f"{base.name}.1"]
    assert loss(f"{place}/final") == pytest.approx(expected, abs=1e-5)
