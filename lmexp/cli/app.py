"""Hydra, driven from a list of words. Nothing of it outlives the call.

Hydra's public entry points read sys.argv, print their own errors and exit, so this uses the class beneath
them. That class does not change within Hydra 1.3, which is the version that lmexp requires.
"""

import argparse
import logging
import operator
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, configure_log, run_job
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf

from lmexp.checks import UserError
from lmexp.cli import folders  # noqa: F401  (registers the resolvers that name run folders)
from lmexp.cli.messages import explain_config_error, explain_flag, is_config_error
from lmexp.cli.repeat import repeated_command
from lmexp.cli.resume import loosen_overrides

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf" / "train.yaml").exists() else PACKAGE.parent / "conf"
HYDRA_STATE: tuple[type, ...] = (GlobalHydra, HydraConfig, JobRuntime, version.VersionBase)


@dataclass(frozen=True)
class CommandLine:
    script: str
    words: list[str]
    flags: argparse.Namespace
    overrides: list[str]

    @classmethod
    def parse(cls, script: str, words: list[str]) -> "CommandLine":
        parser = get_args_parser()
        parser.error = _refuse  # type: ignore[method-assign]
        for word in words:
            if re.match(r"-[a-z_]{3}", word):  # argparse would read -model as -m
                raise UserError(explain_flag(word, words))
        flags, unknown = parser.parse_known_intermixed_args(words)
        if unknown:
            raise UserError(explain_flag(unknown[0], words))
        overrides = flags.overrides
        if paths := [word.removeprefix("repeat=") for word in overrides if word.startswith("repeat=")]:
            overrides, config_dir = repeated_command(script, paths[-1].strip("'\""), overrides)
            flags.config_dir = flags.config_dir or config_dir
            if flags.multirun:
                overrides = [word for word in overrides if word != "hydra.mode=RUN"]
        return cls(script, words, flags, loosen_overrides(overrides, CONF))

    @property
    def config_name(self) -> str:
        return self.flags.config_name or self.script

    @property
    def configures_logging(self) -> bool:
        """A run's saved config says nothing of logging, and Hydra's default would show every library's."""
        return not (self.flags.config_path and Path(self.flags.config_path, "run.json").exists())


@contextmanager
def hydra_app(line: CommandLine) -> Iterator[Hydra]:
    """Hydra's errors inside become `UserError`s. A program's own Hydra, if it has one, is put back after."""
    instances = Singleton._instances
    outer = {kind: instances.pop(kind) for kind in HYDRA_STATE if kind in instances}
    log_handlers, log_level = list(logging.root.handlers), logging.root.level
    try:
        version.setbase("1.3")
        place = _location(line.flags.config_path or str(CONF), "--config-path")
        search_path = create_config_search_path(place)
        if line.flags.config_dir:
            place = _location(line.flags.config_dir, "--config-dir")
            search_path.prepend("command-line", place, anchor=SearchPathQuery(provider="schema"))
        with redirect_stderr(_WithoutHydraNotice(sys.stderr)):
            yield Hydra.create_main_hydra2(line.script, search_path)
    except Exception as error:
        if not is_config_error(error):
            raise
        raise UserError(explain_config_error(error, CONF, line.script, line.overrides)) from None
    finally:
        for kind in HYDRA_STATE:
            instances.pop(kind, None)
        instances.update(outer)
        logging.root.handlers = log_handlers
        logging.root.setLevel(log_level)


def compose(hydra: Hydra, line: CommandLine) -> tuple[DictConfig, bool]:
    """The config, and whether -m or an experiment's file asks for a sweep. A sweep's lacks its swept keys."""
    refusal = None
    if not line.flags.multirun:
        try:
            config = hydra.compose_config(line.config_name, line.overrides, RunMode.RUN)
            if config.hydra.mode != RunMode.MULTIRUN:
                return config, False
        except HydraException as error:  # such as a=1,2, which is right if a file asks for a sweep
            refusal = error
    config = hydra.compose_config(
        line.config_name, line.overrides, RunMode.MULTIRUN, validate_sweep_overrides=False
    )
    if refusal and config.hydra.mode != RunMode.MULTIRUN:
        raise refusal
    return config, True


def run_one(
    hydra: Hydra, line: CommandLine, config: DictConfig, job: TaskFunction, configures_logging: bool
) -> Any:
    """As `Hydra.run`, which would compose the config a second time."""
    config.hydra.mode = RunMode.RUN
    if configures_logging:
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name=line.config_name)
    context = HydraContext(hydra.config_loader, callbacks)
    returned = run_job(job, config, "hydra.run.dir", None, context, configures_logging)
    callbacks.on_run_end(config=config, config_name=line.config_name, job_return=returned)
    return returned.return_value


class _WithoutHydraNotice:
    """Hydra adds a line of its own to every job's error, and has no setting against that."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if text.startswith("Error executing job with overrides") else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _location(path: str, flag: str) -> str:
    if "://" in path:
        return path
    folder = Path(path).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"{flag}: there is no folder {path}. Check the path.")
    return f"file://{folder}"


def _refuse(message: str) -> NoReturn:
    raise UserError(f"{message}. See --help.")


OmegaConf.register_new_resolver("if_set", lambda node, yes, no: yes if node else no, replace=True)
OmegaConf.register_new_resolver("times", operator.mul, replace=True)
OmegaConf.register_new_resolver("divided", lambda a, b: float(f"{a / b:.3g}"), replace=True)
