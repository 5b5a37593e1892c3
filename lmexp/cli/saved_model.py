"""What evaluate.py and quantize.py find for themselves: the model, and the data that goes with it."""

from pathlib import Path
from typing import Any

from lmexp.checks import UserError, listed
from lmexp.components import section
from lmexp.data.readers.detect import FILE_SOURCES, detected_source, has_columns
from lmexp.tasks import Task
from lmexp.tasks.history import run_of, saved_data, trained_on_prompts_alone
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.keys import override_key
from lmexp.tracking.launch import Launch

OUTPUTS = Path("outputs")
DEFAULT_SOURCES = {"text": "lmexp.data.StdlibText", "chat": "lmexp.data.StdlibChat"}


def resolve_saved_model(config: dict[str, Any], launch: Launch, task: Task) -> None:
    model = section(config, "model")
    if model.get("_target_") != "lmexp.Pretrained":
        raise UserError(
            f"{launch.script}.py works on a saved model. Drop model=…, and name one with model.path=."
        )
    if model.get("path") is None:
        model["path"] = str(runs.newest_training(OUTPUTS))
        console.say(f"Using the best model of the newest training: {model['path']}")
    origin = run_of(str(model["path"]))
    trained = runs.read_config(origin) if origin else {}
    config["seq_len"] = config.get("seq_len") or trained.get("seq_len")

    data = section(config, "data")
    # A file that is named only to be evaluated needs no part held out. A data set that has an option of its
    # own, such as data=dolly, keeps the split that it trains with.
    is_own_file = launch.choices.get("data") in ("auto", *FILE_SOURCES) or "data.path" in map(
        override_key, launch.overrides
    )
    is_read_whole = launch.script == "evaluate" and data.get("path") and is_own_file
    if "_target_" not in data:
        given = {key: value for key, value in data.items() if value is not None}
        inherits = origin and "data" in trained and task.reads_data and not given.get("path")
        plugins = listed(config.get("plugins"))
        if inherits and origin and task.reads_data == "any" and trained_on_prompts_alone(origin, plugins):
            console.say(f"{short_path(origin)} was trained on prompts alone, so the default text is used.")
            inherits = False
        if given.get("path"):
            data = _own_file(given, trained.get("data") or {}, task)
        elif inherits and origin:
            data = saved_data(trained, plugins) | given
            if config.get("eval_max_tokens") == "auto":
                config["eval_max_tokens"] = trained.get("eval_max_tokens")
            console.say(f"Using the data of {short_path(origin)}.")
        else:
            data = {"_target_": DEFAULT_SOURCES["chat" if task.reads_data == "chat" else "text"], **given}
            _prefer_own_text(config)
    has_split = data["_target_"] == FILE_SOURCES["tokens"] or data.get("val_path")
    if is_read_whole and not has_split and data.get("val_fraction") is None:
        data["val_fraction"] = 1.0
    config["data"] = data
    _inherit_system(config, trained)


def _own_file(given: dict[str, Any], trained_on: dict[str, Any], task: Task) -> dict[str, Any]:
    """A test file is usually saved like the training file, so its columns need no naming again."""
    fields = trained_on.get("fields") if trained_on.get("_target_") == FILE_SOURCES["chat"] else None
    could_inherit = task.reads_data == "chat" and fields and "fields" not in given
    if could_inherit and has_columns(given, fields) and not has_columns(given, None):
        console.say("Using the data.fields that the model was trained with.")
        given = given | {"fields": fields}
    return detected_source(given)


def _prefer_own_text(config: dict[str, Any]) -> None:
    """With no data named, int4_distill would learn Python's library. That is then only measured on."""
    quant, calibration = config.get("quant"), config.get("calibration")
    is_distilling = isinstance(quant, dict) and quant.get("type") == "int4_distill"
    if is_distilling and isinstance(calibration, dict) and calibration.get("own_text") is None:
        calibration["own_text"] = True


def _inherit_system(config: dict[str, Any], trained: dict[str, Any]) -> None:
    """A model is prompted as it was trained, unless a system text is given."""
    task, given = config["task"], config["data"].get("system")
    if "system" not in task or task["system"] is not None or not task.get("chat", True):
        return
    if given is not None:
        task["system"] = given
    elif system := (trained.get("data") or {}).get("system"):
        task["system"] = system
        console.say("Using the system text that the model was trained with. task.system= replaces it.")
