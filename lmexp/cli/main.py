"""The scripts: a command line in, and an exit code out."""

import gc
import os
import sys
from functools import partial
from typing import Any

from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig

from lmexp import __version__
from lmexp.checks import UserError
from lmexp.cli.app import CommandLine, compose, hydra_app, run_one
from lmexp.cli.help import HELP
from lmexp.cli.messages import JobFailed
from lmexp.cli.sweep import run_sweep
from lmexp.runtime.terminal import harmless_output


def train() -> None:
    _main("train")


def evaluate() -> None:
    _main("evaluate")


def quantize() -> None:
    _main("quantize")


@harmless_output()
def _main(script: str) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare torch most of its page faults
    gc.set_threshold(100_000)  # the default spends a fifth of the start-up scanning what imports create
    words = sys.argv[1:]
    try:
        if "--version" in words:
            print(__version__)
        elif "--help" in words or "-h" in words:
            print(HELP[script])
        else:
            _dispatch(CommandLine.parse(script, words))
    except JobFailed:
        sys.exit(1)  # each job has shown its own error
    except (UserError, OSError) as error:
        if os.environ.get("RANK", "0") == "0":
            print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt as interrupt:
        sys.exit(getattr(interrupt, "exit_code", 130))


def _dispatch(line: CommandLine) -> None:
    flags, job = line.flags, partial(_job, line.script)
    with hydra_app(line) as app:
        if flags.cfg:
            app.show_cfg(line.config_name, line.overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            app.show_info(flags.info, line.config_name, line.overrides)
        elif flags.hydra_help:
            app.hydra_help(line.config_name, get_args_parser(), flags)
        elif flags.shell_completion:
            app.shell_completion(line.config_name, line.overrides)
        else:
            config, is_sweep = compose(app, line)
            if is_sweep:
                run_sweep(app, line, config, job)
            else:
                run_one(app, line, config, job, line.configures_logging)


def _job(script: str, config: DictConfig) -> Any:
    from lmexp.cli.job import run_for_hydra  # torch is imported only for a config that composes

    return run_for_hydra(script, config)
