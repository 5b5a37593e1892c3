"""`lmexp.train`, `evaluate` and `quantize`: the scripts as functions.

Each takes the words of a command line, and more settings as keywords. It gives the keys of result.json and
"folder". What the script would end with, it raises: a `UserError`, or `KeyboardInterrupt` after saving.
"""

from functools import partial
from typing import Any

from lmexp.checks import UserError
from lmexp.cli.app import CommandLine, compose, hydra_app, run_one
from lmexp.cli.job import run_composed
from lmexp.cli.values import spell


def train(*overrides: str, **settings: Any) -> dict[str, Any]:
    """As train.py: `lmexp.train("model=llama", "data=text", "data.path=stories/", lr=3e-3)`."""
    return _call("train", overrides, settings)


def evaluate(*overrides: str, **settings: Any) -> dict[str, Any]:
    """As evaluate.py: `lmexp.evaluate(model={"path": result["folder"]})`."""
    return _call("evaluate", overrides, settings)


def quantize(*overrides: str, **settings: Any) -> dict[str, Any]:
    """As quantize.py: `lmexp.quantize("quant=int8_dynamic", model={"path": result["folder"]})`."""
    return _call("quantize", overrides, settings)


def _call(script: str, overrides: tuple[str, ...], settings: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(word, str) for word in overrides) or "--version" in overrides:
        raise UserError(f'lmexp.{script} takes overrides such as "model=llama", and keywords such as seed=1.')
    words = list(overrides)
    for name, value in settings.items():
        if isinstance(value, dict):
            words += [f"{name}.{key}={spell(entry)}" for key, entry in value.items()]
        else:
            words.append(f"{name}={spell(value)}")
    line = CommandLine.parse(script, words)
    with hydra_app(line) as app:
        config, is_sweep = compose(app, line)
        if is_sweep:
            raise UserError(
                f"lmexp.{script} runs one job. For a sweep, call it in a loop, or use {script}.py -m."
            )
        return run_one(app, line, config, partial(run_composed, script), configures_logging=False)
