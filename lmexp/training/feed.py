"""Each step's micro-batches, built one step ahead on another thread."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from lmexp.data.batch import Batch
from lmexp.data.sampler import Sampler, own_batches
from lmexp.data.store import is_supervised
from lmexp.runtime.hardware import Hardware


class StepData(NamedTuple):
    batches: list[Batch]  # this process's
    lengths: list[int]  # of all processes' documents
    targets: int  # supervised tokens of all processes


class Feed:
    def __init__(self, sampler: Sampler, hardware: Hardware) -> None:
        self.sampler, self.hardware = sampler, hardware
        self._worker = ThreadPoolExecutor(max_workers=1, initializer=hardware.make_current)
        self._ahead: dict[tuple[int, int], Future[StepData]] = {}

    def get(self, step: int, micro_batch_tokens: int) -> StepData:
        key, following = (step, micro_batch_tokens), (step + 1, micro_batch_tokens)
        current = self._ahead.get(key) or self._worker.submit(self._build, *key)
        self._ahead = {following: self._worker.submit(self._build, *following)}
        return current.result()

    def _build(self, step: int, micro_batch_tokens: int) -> StepData:
        split, pieces = self.sampler.split, self.sampler.pieces(step)
        batches = list(own_batches(split, pieces, micro_batch_tokens, self.hardware.sharded))
        if self.hardware.device.type == "cuda":
            batches = [batch.pin_memory() for batch in batches]
        targets = sum(
            int(is_supervised(split.labels[start + 1 : start + 1 + n]).sum()) for start, n, _ in pieces
        )
        return StepData(batches, pieces[:, 1].tolist(), targets)
