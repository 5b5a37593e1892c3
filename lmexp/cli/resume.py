"""`resume=DIR`: the run's saved config, with only the overrides that were typed now."""

import re
from pathlib import Path
from typing import Any

from lmexp.checks import UserError, suggestion
from lmexp.tracking import runs
from lmexp.tracking.keys import LENGTH_KEYS, flatten, override_key
from lmexp.tracking.launch import Launch
from lmexp.tracking.older_runs import as_first_read

PLAIN_OVERRIDE = re.compile(r"(?!hydra[./])[A-Za-z_][\w.]*=")
COMPONENTS = ("data", "model", "optimizer", "task")


def loosen_overrides(arguments: list[str], conf: Path) -> list[str]:
    """Hydra checks keys against the default config, which may lack some that the job has.

    With `resume`, they are checked against the run's instead. Those of a swept component are checked when it is built.
    """
    is_resumed = any(word.startswith("resume=") and word != "resume=null" for word in arguments)
    lists = {override_key(word) for word in arguments if "," in word}
    # An experiment's file may choose any component.
    swept = tuple(f"{name}." for name in COMPONENTS if name in lists or "experiment" in lists)
    loosened = []
    for word in arguments:
        is_key = PLAIN_OVERRIDE.match(word) and not (conf / override_key(word)).is_dir()
        loosened.append(f"++{word}" if is_key and (is_resumed or word.startswith(swept)) else word)
    return loosened


def resumed_config(composed: dict[str, Any], launch: Launch) -> dict[str, Any]:
    folder = Path(str(composed["resume"])).expanduser().absolute()
    if not runs.is_run(folder) or runs.read_record(folder)["script"] != "train":
        hint = (
            "A sweep continues when it is repeated with the same hydra.sweep.dir."
            if any(folder.glob("*/run.json"))
            else "Check the path."
        )
        raise UserError(f"resume: {folder} is not the folder of a training run. {hint}")
    record = runs.read_record(folder)
    typed = [override_key(word) for word in launch.overrides]
    # Flat keys that a later release added take their defaults.
    config = {key: value for key, value in composed.items() if key not in typed} | runs.read_config(folder)
    config["resume"] = str(folder)
    config["data"] = as_first_read(config["data"])
    config.setdefault("diagnostics", False)
    config["hardware"].setdefault("threads", None)
    if any(key in typed for key in LENGTH_KEYS):
        config |= dict.fromkeys(LENGTH_KEYS)  # or a saved max_steps would outrank typed epochs
    if record["sweep"]:
        config["hub"]["repo_id"] = None  # that was for the sweep's winner

    _find_replaced_model(config["model"], "path", record["fingerprints"].get("source model"))
    _find_replaced_model(config["task"], "target", record["fingerprints"].get("target model"))

    for key in sorted(typed, key=lambda key: key not in launch.choices):  # a group before the keys in it
        if key == "hardware":
            config[key] = composed[key]
        elif key not in launch.choices:
            _copy_value(key, composed, config)
        elif launch.choices[key] != record["choices"].get(key):
            raise UserError(
                f"{key} cannot change on resume: {folder} has {key}={record['choices'].get(key)}."
            )
    return config


def _find_replaced_model(node: dict[str, Any], key: str, fingerprint: str | None) -> None:
    """The run that made a source may have been extended since. It then keeps the model under another name."""
    from lmexp.models.formats.adapter_base import find_model  # and with it torch

    if fingerprint and node.get(key):
        place = Path(node[key])
        found = find_model([place], fingerprint)
        if found and found != (runs.model_of(place) or place).resolve():
            node[key] = str(found)


def _copy_value(key: str, source: dict[str, Any], config: dict[str, Any]) -> None:
    known = [name for name, _ in flatten(config)]
    if not any(f"{name}.".startswith(f"{key}.") for name in known):
        raise UserError(f"{key} is not a setting of this run.{suggestion(key, known)}")
    *parents, name = key.split(".")
    for parent in parents:
        source, config = source[parent], config[parent]
    config[name] = source.get(name)
