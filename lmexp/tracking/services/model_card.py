"""A model's README.md: where it came from, what was measured, and the settings that made it."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from lmexp import __version__
from lmexp.runtime.files import read_json
from lmexp.tracking import runs
from lmexp.tracking.console import cell, printable
from lmexp.tracking.keys import flatten

PRIVATE_KEYS = ("wandb", "hub", "resume")
NOT_MEASURES = ("format_version", "headline", "metric")
TRANSFORMERS_TYPES = ("llama", "mistral", "qwen2", "qwen3", "arcee", "nanochat")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
MARKUP = re.compile(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])")
LOCAL_PATH = re.compile(r"~?[/\\]|[A-Za-z]:[/\\]")
LONGEST_LINEAGE = 20


def model_card(folder: Path, repo_id: str) -> str:
    lineage = list(_lineage(folder))
    model_type = "lora" if runs.is_adapter(folder) else read_json(folder / "config.json").get("model_type")
    config, result = _run_of(folder)
    metadata: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["lmexp", str(model_type)]}
    if model_type in TRANSFORMERS_TYPES:
        metadata["library_name"] = "transformers"
    elif runs.is_adapter(folder):
        metadata["library_name"] = "peft"
    if isinstance(base := lineage[-1], str) and HUB_ID.fullmatch(base):
        metadata["base_model"] = base.partition("@")[0]

    stages = [f"{number}. {_text(_stage(each))}" for number, each in enumerate(reversed(lineage), start=1)]
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_text(repo_id)}",
        f"A {_text(model_type)} language model, pushed with lmexp {__version__}.",
        _block(
            "python",
            "from lmexp import InferenceEngine, load_model, load_tokenizer\n\n"
            f'engine = InferenceEngine(load_model("{repo_id}"), load_tokenizer("{repo_id}"))\n'
            'print(engine.generate("Once upon a time"))\n',
        ),
        "## Lineage",
        "\n".join(stages),
    ]
    for title, values in (("This model", _origin(folder)), ("Its run, at the end", result)):
        measured = {key: value for key, value in values.items() if key not in NOT_MEASURES}
        numbers = {key: value for key, value in flatten(measured) if isinstance(value, int | float)}
        if rows := [f"| {_text(key)} | {cell(value)} |" for key, value in numbers.items()]:
            if "## Metrics" not in parts:
                parts.append("## Metrics")
            parts += [f"### {title}", "\n".join(["| name | value |", "|---|---|", *rows])]
    if config:
        shared = without_local_paths({key: value for key, value in config.items() if key not in PRIVATE_KEYS})
        parts += ["## Config", _block("yaml", yaml.safe_dump(shared, sort_keys=False, allow_unicode=True))]
    return "\n\n".join(parts) + "\n"


def without_local_paths(value: Any) -> Any:
    """A path would tell strangers the user's name and folders, so only its last part stays."""
    if isinstance(value, dict):
        return {key: without_local_paths(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [without_local_paths(entry) for entry in value]
    return PureWindowsPath(value).name if isinstance(value, str) and LOCAL_PATH.match(value) else value


def _lineage(folder: Path) -> Iterator[Path | str]:
    """`folder`, then the models before it: folders while they are at hand, and at last perhaps a name."""
    for _ in range(LONGEST_LINEAGE):
        yield folder
        if not (source := _origin(folder).get("source")):
            return
        place = Path(source)
        earlier = place if runs.holds_model(place) else runs.model_of(runs.best_run(place) or place)
        if not place.is_absolute() or earlier is None:
            yield without_local_paths(source)
            return
        folder = earlier


def _stage(model: Path | str) -> str:
    if isinstance(model, str):
        return f"The weights of {model}"
    origin, (config, result) = _origin(model), _run_of(model)
    if not config and "run" in origin:
        return f"The model of the run {origin['run']}"
    if not config:
        return f"The model folder {model.name}"
    data = config.get("data") or {}
    source = without_local_paths(data.get("path")) or str(data.get("_target_")).rpartition(".")[2]
    start = "" if origin.get("source") else " from random weights"
    step = f", taken at step {origin['step']:,}" if "step" in origin else ""
    return f"{result.get('task') or config['task'].get('name')}{start}, with the data {source}{step}"


def _origin(folder: Path) -> dict[str, Any]:
    return read_json(folder / "lmexp.json") if (folder / "lmexp.json").exists() else {}


def _run_of(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and the result; empty for a model that has left its run."""
    run = folder.absolute().parent
    return (runs.read_config(run), runs.read_result(run)) if runs.is_run(run) else ({}, {})


def _text(value: Any) -> str:
    return MARKUP.sub(lambda match: f"\\{match[0]}", " ".join(printable(value).split()))


def _block(language: str, code: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{code}{fence}"
