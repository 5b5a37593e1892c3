"""The scripts. Hydra composes each job's config; this decides what the user sees when something fails."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lmexp.checks import UserError
from lmexp.cli import folders  # noqa: F401  (registers the resolvers that name run folders)
from lmexp.cli.messages import JobFailed, explain_config_error
from lmexp.cli.resume import loosen_overrides
from lmexp.cli.sweep import Ending, SweepRefused, SweepWatcher

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf" / "train.yaml").exists() else PACKAGE.parent / "conf"
NO_LAUNCHER = (
    "This launcher is in the cluster extra: pip install 'lmexp[cluster]', or '.[cluster]' in a checkout."
)


def train() -> None:
    _main("train")


def evaluate() -> None:
    _main("evaluate")


def quantize() -> None:
    _main("quantize")


def _main(script: str) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra passes errors on, in place of printing them
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare torch most of its page faults
    gc.set_threshold(100_000)  # the default spends a fifth of the start-up scanning what imports create
    # Hydra's parser takes no flag between two overrides.
    words = sorted(sys.argv[1:], key=lambda word: word not in ("-m", "--multirun"))
    sys.argv[1:] = loosen_overrides(words, CONF)
    SweepWatcher.script = script
    try:
        with _summarized():
            hydra.main(str(CONF), script, version_base="1.3")(update_wrapper(partial(_job, script), _job))()
    except JobFailed:
        sys.exit(1)  # each job has shown its own error
    except (HydraException, OmegaConfBaseException) as error:
        missing = re.search(
            "Could not find 'hydra/launcher/(joblib|submitit_local|submitit_slurm)'", str(error)
        )
        _fail(NO_LAUNCHER if missing else explain_config_error(error, CONF, script))
    except (UserError, OSError, SweepRefused) as error:
        _fail(str(error))
    except KeyboardInterrupt as interrupt:
        sys.exit(getattr(interrupt, "exit_code", 130))


@contextmanager
def _summarized() -> Iterator[None]:
    """If Hydra starts a sweep inside, end with its summary, however the sweep ends."""
    ending: Ending = "stopped"
    try:
        yield
        ending = "finished"
    except JobFailed:
        ending = "failed"  # Hydra raises a job's failure only after the last job
        raise
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in ("joblib", "submitit"):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The launcher lost a job, perhaps for lack of memory or time: {reason}") from None
    finally:
        if SweepWatcher.started:
            SweepWatcher.started.pop().end(ending)


def _job(script: str, config: DictConfig) -> Any:
    from lmexp.cli.job import run_job  # torch is imported only for a config that composes

    return run_job(script, config)


def _fail(message: str) -> NoReturn:
    if os.environ.get("RANK", "0") == "0":
        print(f"Error: {message}", file=sys.stderr)
    sys.exit(1)
