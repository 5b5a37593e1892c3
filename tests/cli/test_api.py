"""lmexp from Python."""

import json
import logging
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

import lmexp
from lmexp.experiments.run import run
from tests.plugins import stop_at_step
from tests.samples import ROOT, small_model, stories, write_stories


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    hydra = GlobalHydra.instance().is_initialized(), HydraConfig.initialized()
    environment = {key: value for key, value in os.environ.items() if key.startswith(("HYDRA", "THP"))}
    python = list(sys.path), list(sys.argv), sys.stderr, list(logging.root.handlers)
    return handlers, hydra, environment, python, Path.cwd(), torch.get_rng_state().tolist()


def weights(folder):
    return Path(folder, "final/model.safetensors").read_bytes()


@pytest.mark.parametrize("task", ["pretrain", "sft", "distill"])
def test_every_way_in_gives_the_same_run(task, script, text_args, chat_args, trained):
    job = {
        "pretrain": text_args,
        "sft": [*chat_args, "dropout=0.1"],
        "distill": [*text_args, "task=distill", f"task.target={trained('llama')}", "task.target_layers=1"],
    }[task]
    # The size's own rate, which a default must not replace once it is in a saved config.
    typed = script("train", *job, "max_steps=4", "lr=6e-3")
    saved = script("train", f"--config-path={typed.folder}", "--config-name=config")
    before = process_state()
    first, second = (lmexp.train(*job, max_steps=4, lr=6e-3) for _ in range(2))
    assert process_state() == before
    direct = run(yaml.safe_load((typed.folder / "config.yaml").read_text()), Path("direct").absolute())

    assert (
        len(
            {
                weights(each)
                for each in (typed.folder, saved.folder, first["folder"], second["folder"], "direct")
            }
        )
        == 1
    )
    assert first["best_val_loss"] == direct["best_val_loss"] == typed.result["best_val_loss"]
    assert first["folder"] != second["folder"]
    assert first == json.loads(Path(first["folder"], "result.json").read_text()) | {"folder": first["folder"]}


def test_results_lead_from_one_call_to_the_next(quick):
    path = write_stories(Path('a "b", ${c}=é.txt'), stories(40))
    trained = lmexp.train(*quick, "size.dim=64", data={"path": path, "fields": {"text": "body"}}, min_lr=None)
    assert yaml.safe_load(Path(trained["folder"], "config.yaml").read_text())["data"]["path"] == str(
        path.absolute()
    )
    model = {"path": trained["folder"]}
    assert lmexp.evaluate(model=model)["loss"] == pytest.approx(trained["best_val_loss"], abs=1e-5)
    quantized = lmexp.quantize(quant="int4_rtn", model=model)
    assert quantized["headline"] == {"name": "kl", "higher_is_better": False}
    prompts = ["1, 2", "null", "back\\"]
    generated = lmexp.evaluate(
        "task=generate", "task.max_new_tokens=2", model=model, task={"prompts": prompts}
    )
    assert [each["prompt"] for each in generated["generations"]] == prompts


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        ([], {"lrr": 1}, "Did you mean lr"),
        ([], {"lr": -1}, "greater than 0"),
        (["--lr", "1"], {}, "write lr=1"),
        (["-m", "seed=0,1"], {}, "one job"),
        (["experiment=study"], {}, "one job"),
        (["data=text", "data.path=gone.txt"], {}, "gone.txt"),
        ([{"lr": 1}], {}, "keywords"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(words, settings, message, capsys):
    before = process_state()
    with pytest.raises(lmexp.UserError, match=message):
        lmexp.train(*words, **settings)
    assert process_state() == before and not list(Path().glob("outputs/*")) and not capsys.readouterr().err


def test_a_signal_saves_and_raises(quick):
    before = process_state()
    with stop_at_step(1), pytest.raises(KeyboardInterrupt):
        lmexp.train(*quick, "hydra.run.dir=r")
    assert process_state() == before
    assert lmexp.train(resume="r")["step"] == 2


def test_a_program_keeps_its_own_hydra(quick):
    Path("mine.yaml").write_text("answer: 42")
    with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        assert lmexp.train(*quick)["step"] == 2
        assert compose("mine").answer == 42


def test_save_model_replaces_only_a_model(tokenizer):
    model, ids = small_model("llama", 320, dim=64), torch.arange(9)[None]
    for each in model, lmexp.quantize_model(model, "int4_rtn"):
        lmexp.save_model(each, tokenizer, "deep/my-model")
        torch.testing.assert_close(lmexp.load_model("deep/my-model")(ids).logits, each(ids).logits)
    Path("deep/my-model/notes.txt").write_text("mine")
    for path, message in {
        "deep/my-model": "notes.txt",
        "deep": "my-model",
        "deep/my-model/notes.txt": "a file",
    }.items():
        with pytest.raises(lmexp.UserError, match=message):
            lmexp.save_model(model, tokenizer, path)
    assert Path("deep/my-model/notes.txt").read_text() == "mine"


def test_chat_continues_the_whole_conversation(tokenizer):
    tokenizer = tokenizer.for_chat()
    engine = lmexp.InferenceEngine(small_model("llama", len(tokenizer)), tokenizer)
    hello = [{"role": "user", "content": "Hi"}]
    answer = engine.chat(hello, max_new_tokens=12, seed=1)
    assert (
        answer
        == engine.generate("Hi", 12, seed=1, chat=True)
        == "".join(engine.chat(hello, 12, seed=1, stream=True))
    )
    assert engine.chat([{"role": "system", "content": "The owl."}, *hello], 12, seed=1) != answer
    with pytest.raises(lmexp.UserError, match="list of messages"):
        engine.chat("Hi")


def test_the_example_notebook_runs():
    cells = json.loads((ROOT / "docs/example.ipynb").read_text())["cells"]
    names = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["again"]["loss"] == pytest.approx(names["best"]["best_val_loss"], abs=1e-4)
    assert isinstance(names["answer"], str) and Path("outputs/my-model/model.safetensors").exists()
