"""Each step's micro-batches, built one step ahead on another thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from lmexp.data.batch import Batch, rank_micro_batches
from lmexp.data.sampler import Sampler
from lmexp.data.spans import Spans
from lmexp.runtime.hardware import Hardware


class StepData(NamedTuple):
    batches: list[Batch]  # this process's
    spans: Spans  # of all processes
    divisor: int  # what the loss is divided by, over all processes


class Feed:
    def __init__(
        self, sampler: Sampler, hardware: Hardware, count: Callable[[Batch], int], parts: int = 1
    ) -> None:
        """Each micro-batch comes in that many `parts`."""
        self.sampler, self.hardware, self.count, self.parts = sampler, hardware, count, parts
        self._worker = ThreadPoolExecutor(max_workers=1, initializer=hardware.make_current)
        self._ahead: dict[tuple[int, int], Future[StepData]] = {}

    def get(self, step: int, micro_batch_tokens: int) -> StepData:
        key, following = (step, micro_batch_tokens), (step + 1, micro_batch_tokens)
        current = self._ahead.get(key) or self._worker.submit(self._build, *key)
        self._ahead = {following: self._worker.submit(self._build, *following)}
        return current.result()

    def _build(self, step: int, micro_batch_tokens: int) -> StepData:
        split, spans = self.sampler.split, self.sampler.spans(step)
        batches = list(
            rank_micro_batches(split, spans, micro_batch_tokens, self.hardware.sharded, self.parts)
        )
        if self.hardware.device.type == "cuda":
            batches = [batch.pin_memory() for batch in batches]
        # Every process counts the whole step, so none has to wait for another before its backward pass.
        count = self.count(Batch.from_spans(split, spans))
        return StepData(batches, spans, max(count, 1))
