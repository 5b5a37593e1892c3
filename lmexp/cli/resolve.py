"""From what Hydra composed to the config that is run and saved.

This is the last place where it matters what was typed. After it the config is the whole truth, so a saved one
repeats its job.
"""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmexp.checks import UserError, first_line
from lmexp.cli.app import CONF
from lmexp.cli.resume import resumed_config
from lmexp.cli.saved_model import resolve_saved_model
from lmexp.components import section
from lmexp.experiments.inputs import roles_of
from lmexp.experiments.run import build_task
from lmexp.tasks import Task
from lmexp.tasks.settings import TaskSettings
from lmexp.tracking import console
from lmexp.tracking.keys import LENGTH_KEYS, KeyRoles, flatten, override_key
from lmexp.tracking.launch import Launch

EVAL_MAX_TOKENS = {"quantize": 32768}  # for eval_max_tokens=auto, where the data is not a run's


def resolve_config(composed: DictConfig, launch: Launch) -> dict[str, Any]:
    config = _resolved(composed, launch)
    if config.get("resume"):
        config = resumed_config(config, launch)
    task = build_task(config)
    if task.script != launch.script:
        raise UserError(f"task={config['task']['name']} belongs to {task.script}.py, not {launch.script}.py.")

    unset = {"model"} if config.get("resume") else _unset(composed, launch)
    changes = task.settle(config, unset)
    if "lr" in changes:
        composed.lr = changes["lr"]
        config = _resolved(composed, launch)  # again, for all that is written as ${lr}
    config |= changes

    if launch.script != "train":
        config.pop("lr", None)  # model=pretrained brings one for fine-tuning
    if task.needs_model:
        resolve_saved_model(config, launch, task)
    if config.get("eval_max_tokens") == "auto":
        config["eval_max_tokens"] = EVAL_MAX_TOKENS.get(launch.script)
    _make_paths_absolute(config, roles_of(config))
    _warn_of_unused_keys(config, composed, launch, task)
    return config


def _resolved(composed: DictConfig, launch: Launch) -> dict[str, Any]:
    try:
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}. Write a literal ${{ as \\${{.") from None
    config["task"] = {"name": launch.choices.get("task") or launch.script} | section(config, "task")
    typed = {override_key(word) for word in launch.overrides}
    if any(config.get(key) for key in typed.intersection(LENGTH_KEYS)):  # it outranks a recipe's length
        config |= {key: None for key in LENGTH_KEYS if key not in typed}
    return config


def _unset(composed: DictConfig, launch: Launch) -> set[str]:
    """Which of lr and the model nobody chose, in a file or on the command line."""
    written: Any = OmegaConf.to_container(composed, resolve=False)
    default_model = yaml.safe_load((CONF / "model" / "xonelm.yaml").read_bytes())
    is_saved_config = "model" not in launch.choices
    unset = set()
    if str(written.get("lr")).startswith("${size.lr."):
        unset.add("lr")
    if is_saved_config or (launch.choices["model"] == "auto" and written.get("model") == default_model):
        unset.add("model")
    return unset


def _make_paths_absolute(node: dict[str, Any], roles: KeyRoles, prefix: str = "") -> None:
    for name, value in node.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            _make_paths_absolute(value, roles, f"{key}.")
        elif roles.is_location(key) and isinstance(value, list):
            node[name] = [_absolute(key, each) for each in value]
        elif roles.is_location(key) and value and not isinstance(value, bool):
            node[name] = _absolute(key, value)


def _absolute(key: str, value: Any) -> str:
    path = os.path.expanduser(str(value))  # noqa: PTH111  (Path would break hf://)
    is_local = os.path.exists(path) or (key.startswith("data.") and "://" not in path)  # noqa: PTH110
    return str(Path(path).absolute()) if is_local else path


def _warn_of_unused_keys(config: dict[str, Any], composed: DictConfig, launch: Launch, task: Task) -> None:
    known = {each.name for each in fields(TaskSettings)} | {*launch.choices, "resume", "plugins"}
    unused = {} if config.get("resume") else task.unused_keys(config)
    written = str(OmegaConf.to_container(composed, resolve=False))
    values = dict(flatten(config))
    for word in launch.overrides:
        key = override_key(word)
        if word.startswith("+") and "." not in key and key not in known:
            console.warn(f"lmexp itself does not read {key}.")
        elif key in unused and values.get(key) and f"${{{key}}}" not in written:
            console.warn(f"{key} is not used, since {unused[key]}.")
    lengths = [key for key in LENGTH_KEYS if config.get(key)]
    for key in lengths[1:]:
        console.warn(f"{key} is not used, since {lengths[0]} sets the length.")
