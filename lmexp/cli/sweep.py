"""A sweep as its launching process sees it, from before the first job."""

import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmexp.checks import UserError
from lmexp.tracking import sweeps
from lmexp.tracking.experiment import override_key

Ending = Literal["finished", "failed", "stopped"]  # unless it was stopped, every job had its turn


@dataclass(frozen=True)
class Sweep:
    folder: Path
    script: str
    overrides: list[str]  # as typed, with their lists of values
    launch_words: list[str]  # the rest of the command line, such as -m and the launcher
    hub: dict[str, Any]
    previous_handler: Any  # of SIGTERM

    def end(self, ending: Ending) -> None:
        signal.signal(signal.SIGTERM, self.previous_handler)
        if os.environ.get("RANK", "0") != "0":
            return
        if {file.name for file in self.folder.iterdir()} <= {"sweep.json", "multirun.yaml"}:
            # No job began, as after a mistyped key. This must not pass for the newest sweep.
            for file in self.folder.iterdir():
                file.unlink()
            with suppress(OSError):
                self.folder.rmdir()
            return
        from lmexp.cli.summary import summarize  # and with it torch and matplotlib

        summarize(self, ending)


class SweepWatcher(Callback):
    """Hydra tells only its callbacks where a sweep goes, and skips their end after a failure."""

    script: ClassVar[str]  # from main.py, since --config-name can be anything
    started: ClassVar[list[Sweep]] = []  # main.py takes it from here

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            self.started.append(_begin(config, self.script))
        except (UserError, OSError, OmegaConfBaseException) as error:
            raise SweepRefused(str(error).splitlines()[0]) from None


class SweepRefused(BaseException):
    """Not an Exception, which Hydra would turn into a warning and then start the jobs."""


def _begin(config: DictConfig, script: str) -> Sweep:
    hydra, typed = config.hydra, OmegaConf.to_container(config.hydra.overrides, resolve=False)
    assert isinstance(typed, dict)
    # An experiment's file can hold the lists of values; the command line outranks it.
    words = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()] + typed["task"]
    parsed = {override_key(word): OverridesParser.create().parse_override(word) for word in words}
    swept = [key for key, override in parsed.items() if override.is_sweep_override()]

    if any(key.startswith("hub.") for key in swept) or OmegaConf.is_interpolation(config.hub, "repo_id"):
        raise UserError("A sweep pushes only its winner, so give hub.repo_id one plain value.")
    folder, hub = Path(hydra.sweep.dir).absolute(), dict(config.hub)

    def prepare() -> Path:
        if hub["repo_id"]:
            from lmexp.cli.publish import check_publishing

            check_publishing(hub, script, hydra.runtime.choices.get("task"))
        sweeps.begin(folder, swept)
        return folder

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from lmexp.runtime import processes

        processes.join()
        folder = processes.on_main(prepare)  # each process has named its own
        hydra.sweep.dir = str(folder)
        hydra.overrides.hydra.append(f"hydra.sweep.dir={json.dumps(str(folder), ensure_ascii=False)}")
    else:
        prepare()
    launch = [word for word in sys.argv[1:] if word not in (*typed["task"], *typed["hydra"])]
    launch += [
        word for word in typed["hydra"] if word in sys.argv and override_key(word) != "hydra.sweep.dir"
    ]
    return Sweep(folder, script, typed["task"], launch, hub, signal.signal(signal.SIGTERM, _stop))


def _stop(number: int, frame: Any) -> None:
    """Outside the training loop, which has its own handler, SIGTERM ends a sweep as Ctrl-C does."""
    interrupt = KeyboardInterrupt()
    interrupt.exit_code = 128 + number  # type: ignore[attr-defined]
    raise interrupt
