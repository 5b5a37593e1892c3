"""Every test runs offline, in a folder of its own, with a cache that only the tests use."""

import gc
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
os.environ.pop("WANDB_API_KEY", None)

import torch
from huggingface_hub import constants

from lmexp import cli
from lmexp.data import TextData
from lmexp.data.tokenizer import Tokenizer
from tests.plugins import forget_plugins
from tests.samples import SMALL, conversations, stories, write_jsonl, write_stories
from tests.stand_ins import Hub, serving

pytest.register_assert_rewrite("tests.kernel_checks", "tests.launching")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports what is frozen as leaked


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    folders = ("LMEXP_CACHE", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    os.environ.update({name: str(home / name.lower()) for name in folders}, NETRC=str(home / "netrc"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # tests edit modules within one second
    torch.manual_seed(0)
    yield
    forget_plugins()
    # Or each full collection would scan all that the earlier tests have imported, for half a second.
    gc.collect()
    gc.freeze()


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def result(self):
        assert self.code == 0, self.err
        return json.loads((self.folder / "result.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def refused(self, *words):
        """Whether it failed with one short error that holds all of `words`."""
        assert self.code == 1 and "Traceback" not in self.err, self.out + self.err
        assert "Error executing job" not in self.err
        message = self.err[self.err.rindex("Error: ") :]
        assert len(message) < 900 and all(word in message for word in words), message
        return True


def call_script(script, arguments):
    """A script's exit code. It runs in this process, which spares each test the import of torch."""
    saved, sys.argv = sys.argv, [f"{script}.py", *map(str, arguments)]
    try:
        getattr(cli, script)()
    except SystemExit as exit:
        return exit.code
    finally:
        sys.argv = saved
    return 0


@pytest.fixture
def script(capsys, tmp_path):
    """script("train", "lr=1") runs it in a new folder, or in `folder`; folder=False leaves the choice to it."""
    counter = iter(range(10**6))

    def run(name, *arguments, folder=None):
        place = tmp_path / (folder or f"run{next(counter)}")
        key = "hydra.sweep.dir" if "-m" in arguments else "hydra.run.dir"
        capsys.readouterr()
        code = call_script(name, [*arguments, *([] if folder is False else [f'{key}="{place}"'])])
        return Outcome(code, *capsys.readouterr(), place)

    return run


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return write_stories(tmp_path_factory.mktemp("data") / "stories.txt", stories(120))


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", conversations(120))


@pytest.fixture(scope="session")
def text_args(text_file):
    """A pretraining run of a second or so."""
    return [*SMALL, "data=text", f"data.path={text_file}"]


@pytest.fixture(scope="session")
def quick(text_args):
    """The cheapest run that saves a model."""
    return [*text_args, "model=llama", "optimizer=adamw", "max_steps=2", "eval_interval=2"]


@pytest.fixture(scope="session")
def chat_args(chat_file):
    return [*SMALL, "task=sft", "data=chat", f"data.path={chat_file}"]


@pytest.fixture(scope="session")
def mixture_args(text_file):
    few = write_stories(text_file.with_name("few.txt"), stories(8, seed=1))
    sources = f'data.sources={{few: {{path: "{few}", weight: 1}}, many: {{path: "{text_file}", weight: 3}}}}'
    return [*SMALL, "data=mix", sources, "max_steps=12", "eval_interval=6"]


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.train(stories(120), 320)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, text_args, private_cache):
    """trained("llama") is the folder of a finished run, shared by all tests. Do not write to it."""
    root = tmp_path_factory.mktemp("trained")

    def run(model):
        if not (root / model).exists():
            arguments = [
                *text_args,
                f"model={model}",
                "max_steps=60",
                "lr=1e-2",
                f"hydra.run.dir={root / model}",
            ]
            assert call_script("train", arguments) == 0
        return root / model

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    with serving(hub) as hub.address:
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-login"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", hub.token)
        yield hub


@pytest.fixture(scope="module")
def texts(text_file, tokenizer):
    return TextData(str(text_file)).prepare(tokenizer, 64)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
