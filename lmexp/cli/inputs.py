"""The model and the data that a job works on, and the components that its task is given."""

import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from lmexp.checks import UserError
from lmexp.cli.build import bind, factory
from lmexp.data.detect import detect_kind
from lmexp.data.source import DataSource
from lmexp.models.locate import locate
from lmexp.models.pretrained import Pretrained
from lmexp.runtime.hardware import Hardware
from lmexp.tasks.model_job import ModelJob, ModelSettings
from lmexp.tasks.train_job import TokenizerSettings, TrainJob
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.experiment import LOCATIONS, override_key
from lmexp.tracking.run import Launch, Run
from lmexp.training.settings import Settings

OUTPUTS = Path("outputs")
FINE_TUNING_LR = 1e-4  # as in conf/model/pretrained.yaml
FILE_SOURCES = {
    "text": "lmexp.data.TextData",
    "chat": "lmexp.data.ChatData",
    "tokens": "lmexp.data.TokenData",
}
DEFAULT_SOURCES = {
    False: "lmexp.data.StdlibText",
    True: "lmexp.data.StdlibChat",
}  # by whether the task needs chat


def train_job(run: Run, hardware: Hardware) -> TrainJob:
    config = run.config
    settings = _flat_settings(Settings, run)
    if config["optimizer"].get("lr", config["lr"]) != config["lr"] and not config.get("resume"):
        raise UserError("optimizer.lr would be ignored, since the schedule follows lr. Set lr instead.")
    model = factory(config["model"], "model")
    return TrainJob(
        run,
        hardware,
        settings,
        data=factory(config["data"], "data")(),
        tokenizer=bind(TokenizerSettings, config["tokenizer"], "tokenizer.")(),
        model=model() if model.func is Pretrained else model,
        optimizer=factory(config["optimizer"], "optimizer"),
    )


def model_job(run: Run, hardware: Hardware) -> ModelJob:
    config = run.config
    model = factory(config["model"], "model")()
    return ModelJob(
        run, hardware, _flat_settings(ModelSettings, run), model, lambda: factory(config["data"], "data")()
    )


def _flat_settings(kind: Any, run: Run) -> Any:
    names = [field.name for field in fields(kind)]
    for word in run.launch.overrides:
        key = override_key(word)
        if (
            word.startswith("+")
            and "." not in key
            and key not in (*names, *run.launch.choices, "resume", "plugins")
        ):
            console.warn(f"lmexp itself does not read {key}.")
    return bind(kind, {name: run.config[name] for name in names if name in run.config})()


def settle_inputs(config: dict[str, Any], launch: Launch, task: Any) -> None:
    """Fill in what was left to be found, and make paths absolute, so that config.yaml repeats the job."""
    if launch.script != "train" and getattr(task, "needs_model", True):
        _settle_model_and_data(config, launch, task)
    if config["task"].get("target_layers") is not None and not config.get("resume"):
        _settle_fine_tuning_rate(config, launch)
    for key in LOCATIONS:
        group, _, name = key.rpartition(".")
        node = config.get(group, {}) if group else config
        if value := node.get(name) and os.path.expanduser(str(node[name])):  # noqa: PTH111  (keeps hf://)
            is_local = os.path.exists(value) or (group == "data" and "://" not in value)  # noqa: PTH110
            node[name] = str(Path(value).absolute()) if is_local else value


def _settle_fine_tuning_rate(config: dict[str, Any], launch: Launch) -> None:
    """A draft that is cut from its target has trained weights, which the size's rate would wreck."""
    if "lr" not in map(override_key, launch.overrides) and config["lr"] in config["size"]["lr"].values():
        config["lr"] = config["optimizer"]["lr"] = FINE_TUNING_LR


def _settle_model_and_data(config: dict[str, Any], launch: Launch, task: Any) -> None:
    model, typed = config["model"], [override_key(word) for word in launch.overrides]
    if model.get("_target_") != "lmexp.Pretrained":
        raise UserError(
            f"{launch.script}.py works on a saved model. Drop model=…, and name one with model.path=."
        )
    config.pop("lr", None)  # model=pretrained brings one for fine-tuning
    if model["path"] is None:
        model["path"] = str(runs.newest_training(OUTPUTS))
        console.say(f"Using the best model of the newest training: {model['path']}")
    local = Path(str(model["path"])).expanduser().is_dir()
    origin = locate(str(model["path"])).absolute().parent if local else None
    trained = runs.read_config(origin) if origin and runs.is_run(origin) else {}
    config["seq_len"] = config["seq_len"] or trained.get("seq_len")

    data, chosen = config["data"], launch.choices.get("data") != "auto"
    if not chosen:
        given = {key: value for key, value in data.items() if value is not None}
        if path := given.get("path"):
            data = {"_target_": FILE_SOURCES[detect_kind(str(path), given)], **given}
        elif origin and "data" in trained and task.reads_data:
            data = _saved_data(trained["data"]) | given
            if "eval_max_tokens" not in typed:
                config["eval_max_tokens"] = trained.get("eval_max_tokens")
            console.say(f"Using the data of {short_path(origin)}.")
        else:
            data = {"_target_": DEFAULT_SOURCES[task.reads_data == "chat"], **given}
    # A file that is named only to be evaluated needs no part held out.
    whole = (
        launch.script == "evaluate" and "data.path" in typed and data["_target_"] != FILE_SOURCES["tokens"]
    )
    if whole and not data.get("val_path") and data.get("val_fraction") is None:
        data["val_fraction"] = 1.0
    config["data"] = data


def _saved_data(node: dict[str, Any]) -> dict[str, Any]:
    """A run may come from someone else, so its config must not make lmexp import or call what it likes."""
    module, _, name = str(node.get("_target_")).rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    nested = any(isinstance(value, dict) and "_target_" in value for value in node.values())
    if isinstance(found, type) and issubclass(found, DataSource) and not nested:
        return node
    raise UserError(
        f"The run's data came from {node.get('_target_')}. Add plugins=[{module}], or choose data=…."
    )
