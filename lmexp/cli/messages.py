"""Hydra's errors in the user's terms."""

import re
import traceback
from pathlib import Path

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from lmexp.checks import how_to_install, suggestion
from lmexp.tracking.keys import flatten, override_key

QUOTING = (
    """Quote a value that holds spaces, commas, = or non-ASCII letters twice: 'data.path="my file.txt"'."""
)


class JobFailed(Exception):
    """Tells Hydra of a failure that has been shown to the user already."""


def is_config_error(error: Exception) -> bool:
    """Hydra refuses some overrides with a plain ValueError."""
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    is_hydras = isinstance(error, ValueError) and Path(raised_in).is_relative_to(Path(hydra.__file__).parent)
    return is_hydras or isinstance(error, HydraException | OmegaConfBaseException)


def explain_flag(flag: str, words: list[str]) -> str:
    """For a setting that is written as other programs take it."""
    name, _, value = flag.lstrip("-").partition("=")
    following = words[words.index(flag) + 1] if flag in words[:-1] else "--"
    if not value:
        value = "true" if following.startswith("--") or "=" in following else following
    return f"{flag} is not a flag. Settings take no dashes: write {name.replace('-', '_')}={value}"


def explain_config_error(error: Exception, conf: Path, script: str, overrides: list[str]) -> str:
    text = str(error).strip()
    if re.search("Could not find 'hydra/launcher/(joblib|submitit_local|submitit_slurm)'", text):
        return f"This launcher is in the cluster extra. {how_to_install('cluster')}"
    if match := re.search(r"Could not override '([^']+)'", text):
        return _unknown_key(match[1], conf, script)
    if match := re.search(r"Could not find '([^/']+)/([^']*)'", text):
        options = ", ".join(getattr(error, "options", None) or [])
        return f"{match[1]}={match[2]} does not exist." + (f" Choose from: {options}." if options else "")
    if "Config group override must be" in text:
        return _not_an_option(conf, overrides)
    if "Ambiguous value" in text:
        return f"{text.splitlines()[0]}. To sweep over the values, add -m. {QUOTING}"
    if type(error).__name__ == "OverrideParseException":
        return f"{getattr(error, 'override', '')!r} is not a key=value override ({text.splitlines()[0]}). {QUOTING}"
    lines = [str(each).strip().partition("\n")[0] for each in (error, error.__cause__) if each]
    return " ".join(line for line in lines if line)


def _not_an_option(conf: Path, overrides: list[str]) -> str:
    """Hydra does not say which group was given null or a number."""
    for word in overrides:
        group, value = override_key(word), word.partition("=")[2]
        options = [file.stem for file in sorted(conf.glob(f"{group}/*.yaml"))]
        if options and not set(value.split(",")) <= set(options):
            return f"{word} is not valid. Leave it out, or choose from: {', '.join(options)}."
    return "A config group takes the name of an option, not null or a number."


def _unknown_key(key: str, conf: Path, script: str) -> str:
    """Hydra suggests adding the key with +, which would only hide a typing error."""
    owners: dict[str, list[str]] = {name: [] for name in _keys(conf / f"{script}.yaml", "")}
    for file in sorted(conf.glob("*/*.yaml")):
        group = file.parent.name
        owners.setdefault(group, [])
        for name in _keys(file, f"{group}."):
            if group != "experiment" and name.startswith(f"{group}."):
                owners.setdefault(name, []).append(f"{group}={file.stem}")
    if choices := [choice for choice in dict.fromkeys(owners.get(key, [])) if not choice.endswith("=auto")]:
        return f"{key} is a setting of {' or '.join(choices)}. Add that to the command."
    close = suggestion(key, [name for name in owners if name != key])
    return f"{key} is not a setting of {script}.py.{close} --cfg job lists them all."


def _keys(file: Path, prefix: str) -> list[str]:
    text = file.read_text(encoding="utf-8")
    values = yaml.safe_load(text) or {}
    inherited = [
        base for base in values.pop("defaults", []) if prefix and isinstance(base, str) and base != "_self_"
    ]
    keys = [key for key, _ in flatten(values, "" if "@package _global_" in text else prefix)]
    return keys + [key for base in inherited for key in _keys(file.with_name(f"{base}.yaml"), prefix)]
