"""Hydra's errors in the user's terms."""

import difflib
import re
from pathlib import Path

import yaml

from lmexp.tracking.experiment import flatten

QUOTING = (
    """Quote a value that holds spaces, commas, = or non-ASCII letters twice: 'data.path="my file.txt"'."""
)


class JobFailed(Exception):
    """Tells Hydra of a failure that has been shown to the user already."""


def suggestion(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.7) or [
        k for k in known if k.endswith(f".{key}")
    ]
    return f" Did you mean {close[0]}?" if close else ""


def explain_config_error(error: Exception, conf: Path, script: str) -> str:
    text = str(error).strip()
    if match := re.search(r"Could not override '([^']+)'", text):
        return _unknown_key(match[1], conf, script)
    if match := re.search(r"Could not find '([^/']+)/([^']*)'", text):
        options = ", ".join(getattr(error, "options", None) or [])
        return f"{match[1]}={match[2]} does not exist." + (f" Choose from: {options}." if options else "")
    if "Ambiguous value" in text:
        return f"{text.splitlines()[0]}. To sweep over the values, add -m. {QUOTING}"
    if type(error).__name__ == "OverrideParseException":
        return f"{getattr(error, 'override', '')!r} is not a key=value override ({text.splitlines()[0]}). {QUOTING}"
    return " ".join(
        filter(None, (str(each).strip().partition("\n")[0] for each in (error, error.__cause__ or "")))
    )


def _unknown_key(key: str, conf: Path, script: str) -> str:
    """Hydra suggests adding the key with +, which would only hide a typing error."""
    owners: dict[str, list[str]] = {name: [] for name in _keys(conf / f"{script}.yaml", "")}
    for file in sorted(conf.glob("*/*.yaml")):
        group = file.parent.name
        owners.setdefault(group, [])
        for name in _keys(file, f"{group}."):
            if group != "experiment" and name.startswith(f"{group}."):
                owners.setdefault(name, []).append(f"{group}={file.stem}")
    if choices := [choice for choice in owners.get(key, []) if choice != "data=auto"]:
        return f"{key} is a setting of {' or '.join(choices)}. Add that to the command."
    close = suggestion(key, [name for name in owners if name != key])
    return f"{key} is not a setting of {script}.py.{close} --help lists them all."


def _keys(file: Path, prefix: str) -> list[str]:
    text = file.read_text(encoding="utf-8")
    values = yaml.safe_load(text) or {}
    inherited = [
        base for base in values.pop("defaults", []) if prefix and isinstance(base, str) and base != "_self_"
    ]
    keys = [key for key, _ in flatten(values, "" if "@package _global_" in text else prefix)]
    return keys + [key for base in inherited for key in _keys(file.with_name(f"{base}.yaml"), prefix)]
