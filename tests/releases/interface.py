"""What programs and commands can rely on, read from whichever lmexp is imported."""

import importlib
import inspect
from functools import cache
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import lmexp.cli

PUBLIC_MODULES = ("lmexp", "lmexp.cli", "lmexp.data", "lmexp.tasks")
CONF = Path(lmexp.__file__).parents[1] / "conf"
SCRIPTS = ("train", "evaluate", "quantize")


def parameters(function):
    """[name, kind, default] of each. The default is None where there is none."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Of every exported name, and of the public methods that lmexp gives its classes."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            item = getattr(module, name)
            is_class = inspect.isclass(item)
            own_init = is_class and item.__init__ is not object.__init__
            found[f"{module.__name__}:{name}"] = parameters(item.__init__ if own_init else item)
            for method, function in inspect.getmembers(item, inspect.isfunction) if is_class else ():
                if not method.startswith("_") and function.__module__.startswith("lmexp"):
                    found[f"{module.__name__}:{name}.{method}"] = parameters(function)
    return found


def dotted(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@cache
def config_values(command):
    """The dotted keys of a command such as "train model=llama", with their values."""
    script, *overrides = command.split()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return dict(dotted(OmegaConf.to_container(compose(script, overrides), resolve=True)))


def commands():
    """Each script alone, and with each option of the config groups that it has."""
    for script in SCRIPTS:
        yield script
        defaults = OmegaConf.load(CONF / f"{script}.yaml").defaults
        for group in (next(iter(entry)) for entry in defaults if not isinstance(entry, str)):
            for file in sorted(CONF.glob(f"{group}/*.yaml")):
                if _belongs(script, group, file):
                    yield f"{script} {group}={file.stem}"


def _belongs(script, group, file):
    if group == "task":
        node = OmegaConf.load(file)
        module, _, name = node.get("task", node)._target_.rpartition(".")
        return getattr(importlib.import_module(module), name).script == script
    return group != "model" or script == "train" or file.stem == "pretrained"
