"""docs/extending.md, as it stands on the page."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from lmexp import load_model, load_tokenizer
from lmexp.models.base import MODEL_TYPES
from tests.samples import ROOT

PAGE = (ROOT / "docs/extending.md").read_text()


def forget_the_example():
    """As a new process would not know it."""
    MODEL_TYPES.pop("conv_lm", None)
    for module in ("my_model", "my_optimizer"):
        sys.modules.pop(module, None)


@pytest.fixture
def commands():
    files = re.findall(r"^`([\w/.]+)`\n\n```\w+\n(.*?)^```", PAGE, re.M | re.S)
    assert len(files) == 4
    for name, content in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    [lines] = re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)
    yield [shlex.split(line.removeprefix("lmexp-")) for line in lines.splitlines()]
    forget_the_example()


def test_the_example_trains_evaluates_and_generates(commands, script, text_args):
    train, evaluate, generate = commands
    trained = script(*train, *text_args, "max_steps=30", "lr=1e-2", folder="outputs/mine")
    assert trained.result["best_val_loss"] < trained.metrics[0]["val_loss"] - 2
    assert script(*train, *text_args, "optimizer.beta=high").refused("optimizer.beta=high")

    forget_the_example()
    assert script("evaluate").refused("conv_lm", "plugins=")
    assert script(*evaluate).result["loss"] == pytest.approx(trained.result["best_val_loss"], abs=1e-5)

    forget_the_example()
    [generation] = script(*generate, "task.temperature=0", "task.max_new_tokens=12").result["generations"]
    prompt, new = load_tokenizer(trained.folder).encode("The"), generation["token_ids"]
    logits = load_model(trained.folder)(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :]
    assert len(new) > 7 and logits.argmax(1).tolist() == new  # past the reach, so the cache is cut
