"""A sweep's small jobs side by side, each in a worker process with a share of the CPU's threads.

Hydra's plain launcher calls the job function for one job after another. Here that call only hands the job to a
worker, so the sweep has to `wait` before it looks at results.
"""

import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf, open_dict

from lmexp.checks import UserError
from lmexp.cli.messages import JobFailed
from lmexp.runtime.signals import STOP_SIGNALS, handled_by, interrupt
from lmexp.runtime.terminal import LabelledLines, harmless_output
from lmexp.tracking import console, runs

LARGEST_MODEL = 256 * 8  # width × layers, as at size=small; a larger one keeps all threads busy by itself
FEWEST_STEPS = 50  # a shorter job is over before a worker has started
JOB_BYTES = 2 << 30  # of memory
IDLE_SECONDS = 10
Job = Callable[[DictConfig], Any]


@dataclass
class Workers:
    """Called as the job function. A job that would gain nothing runs in this process, alone."""

    job: Job
    jobs_at_once: int  # that the sweep has, at most
    said: Path  # see console.without_repeats
    _pool: ProcessPoolExecutor | None = None
    _stop: Any = None  # closing it asks the workers to save and stop
    _started: dict[int, Future[str | None]] = field(default_factory=dict)  # by the job's number

    def __call__(self, config: DictConfig) -> Any:
        count, threads = _share(config, self.jobs_at_once)
        if count < 2:
            self._wait_until_fewer_than(1)
            return self.job(config)
        self._wait_until_fewer_than(count)
        with open_dict(config):
            config.hardware.threads = config.hardware.get("threads") or _saved_threads() or threads
        hydra: Any = HydraConfig.instance().cfg
        started = self._pool_of(count).submit(_run, self.job, config, hydra, self.said)
        self._started[hydra.hydra.job.num] = started
        return None

    def wait(self) -> dict[int, str]:
        """For all jobs that were handed over. Gives the reasons of those that failed, by their numbers."""
        self._wait_until_fewer_than(1)
        started, self._started = self._started, {}
        return {number: reason for number, job in started.items() if (reason := job.result()) is not None}

    def close(self) -> None:
        if self._pool:
            self._stop.close()
            self._pool.shutdown(cancel_futures=True)

    def _wait_until_fewer_than(self, count: int) -> None:
        while len(running := [job for job in self._started.values() if not job.done()]) >= count:
            wait(running, timeout=1, return_when=FIRST_COMPLETED)  # Windows sees Ctrl-C only between waits
        for job in filter(Future.done, self._started.values()):
            if isinstance(job.exception(), BrokenProcessPool):
                raise LostWorker
            job.result()  # raises a worker's request to stop

    def _pool_of(self, count: int) -> ProcessPoolExecutor:
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            stop, self._stop = context.Pipe(duplex=False)
            # Python's resource tracker starts here, and guards itself against these two signals only.
            with handled_by(signal.SIG_IGN, set(STOP_SIGNALS) - {signal.SIGINT, signal.SIGTERM}):
                self._pool = ProcessPoolExecutor(count, context, _start_worker, (stop, gc.get_threshold()))
        return self._pool


class LostWorker(BaseException):
    """Not an Exception, which Hydra would take for the next job's failure."""


@contextmanager
def workers_for(job: Job, sweep: DictConfig, jobs_at_once: int) -> Iterator[Workers]:
    """Another launcher or sweeper, or a callback, expects a job to be over when its function returns."""
    hydra = sweep.hydra
    launcher, sweeper = hydra.launcher._target_, hydra.sweeper._target_
    is_plain = launcher.endswith(".BasicLauncher") and sweeper.endswith(".BasicSweeper")
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    prepares_process = hydra.callbacks or hydra.job.chdir or hydra.job.env_set
    said = tempfile.TemporaryDirectory(prefix="lmexp-")
    workers = Workers(
        job, jobs_at_once if is_plain and is_alone and not prepares_process else 1, Path(said.name)
    )
    try:
        with console.without_repeats(workers.said):
            yield workers
    except LostWorker:
        raise UserError(
            "A job's process was killed, perhaps for lack of memory. Repeat the sweep with its hydra.sweep.dir; "
            f"hardware.threads={os.cpu_count()} runs one job at a time."
        ) from None
    finally:
        workers.close()
        said.cleanup()


def _share(config: DictConfig, jobs: int) -> tuple[int, int]:
    """How many jobs like this one run at once, and with how many threads each."""
    if jobs < 2:
        return 1, 0
    import torch

    from lmexp.runtime.hardware import SMALLEST_FOR_MPS, machine_memory_bytes

    def setting(key: str) -> Any:
        return OmegaConf.select(config, key, throw_on_resolution_failure=False)

    dim, layers = setting("model.dim"), setting("model.num_layers")
    steps, asked = setting("max_steps"), setting("hardware.threads")
    if not (isinstance(dim, int) and isinstance(layers, int) and isinstance(asked, int | None)):
        return 1, 0
    uses_mps = torch.backends.mps.is_available() and dim * layers > SMALLEST_FOR_MPS
    has_gpu = torch.cuda.is_available() or uses_mps
    is_on_cpu = setting("hardware.tier") == "cpu" or (setting("hardware.tier") == "auto" and not has_gpu)
    is_short = isinstance(steps, int) and steps < FEWEST_STEPS
    if not is_on_cpu or dim * layers > LARGEST_MODEL or is_short:
        return 1, 0
    cores = torch.get_num_threads()
    count = min(jobs, cores // max(asked or 1, 1), machine_memory_bytes() // (2 * JOB_BYTES))
    return count, cores // max(count, 1) if asked is None else asked


def _saved_threads() -> int | None:
    """A job that continues computes as it began, however many jobs the sweep has now."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    return runs.read_config(folder)["hardware"].get("threads") if runs.is_run(folder) else None


def _start_worker(stop: Any, gc_threshold: tuple[int, ...]) -> None:
    """Ctrl-C reaches every process. A worker leaves it to the sweep, which then asks it to stop, once."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    setup_globals()  # Hydra's resolvers
    gc.set_threshold(*gc_threshold)
    threading.Thread(target=_watch_sweep, args=(stop,), daemon=True).start()


_stopping, _busy = threading.Event(), threading.Lock()  # in a worker


def _watch_sweep(stop: Any) -> None:
    multiprocessing.connection.wait([stop])
    _stopping.set()
    signal.raise_signal(signal.SIGTERM)
    sweep = multiprocessing.parent_process()
    assert sweep is not None
    # A killed sweep takes its jobs with it. And a pool that has lost a worker may never dismiss the others.
    sweep.join(IDLE_SECONDS)
    while sweep.is_alive() and _busy.locked():
        sweep.join(IDLE_SECONDS)
    os._exit(1)


def _run(job: Job, config: DictConfig, hydra: Any, said: Path) -> str | None:
    """In a worker. Gives the reason if the job fails."""
    HydraConfig.instance().cfg = hydra
    label = f"[{hydra.hydra.job.num + 1}] "
    try:
        with (
            _busy,
            handled_by(interrupt, [signal.SIGTERM]),
            harmless_output(),
            console.without_repeats(said),
            redirect_stdout(LabelledLines(sys.stdout, label)),
            redirect_stderr(LabelledLines(sys.stderr, label)),
        ):
            if _stopping.is_set():
                raise KeyboardInterrupt
            job(config)
    except JobFailed as failure:
        return str(failure)
    return None
