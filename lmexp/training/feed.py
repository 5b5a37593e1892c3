"""From a batch source to each step's micro-batches. If the source allows it, a thread works one step ahead."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.data.batch_source import BatchSource
from lmexp.data.micro_batches import cut_batch
from lmexp.models.base import LanguageModel
from lmexp.runtime.hardware import Hardware
from lmexp.runtime.seeds import seeded


@dataclass(frozen=True)
class StepData:
    step: int
    whole: Batch  # of all processes
    divisor: int  # what the loss is divided by, over all processes
    source_metrics: dict[str, Any]
    source_state: dict[str, Any] | None  # from before the source read ahead, if it does
    micro_batch_tokens: int
    batches: list[Batch]  # this process's


class Feed:
    def __init__(
        self, source: BatchSource, hardware: Hardware, count: Callable[[Batch], int], seed: int, shards: int
    ) -> None:
        """Each micro-batch comes in that many `shards`."""
        self.source, self.hardware, self.count, self.seed, self.shards = source, hardware, count, seed, shards
        self.current: StepData | None = None
        self._thread = ThreadPoolExecutor(max_workers=1, initializer=hardware.make_current)
        self._ahead: dict[int, Future[StepData]] = {}

    def get(self, step: int, model: LanguageModel, micro_batch_tokens: int) -> StepData:
        """A step that is asked for again, after memory ran out, is only cut anew."""
        if self.current is None or self.current.step != step:
            self.current = self._next(step, model, micro_batch_tokens)
        if self.current.micro_batch_tokens != micro_batch_tokens:
            batches = self._cut(self.current.whole, micro_batch_tokens)
            self.current = replace(self.current, micro_batch_tokens=micro_batch_tokens, batches=batches)
        return self.current

    def source_state(self) -> dict[str, Any]:
        """As it is after the current step."""
        if self.current and self.current.source_state is not None:
            return self.current.source_state
        return self.source.state_dict()

    def _next(self, step: int, model: LanguageModel, micro_batch_tokens: int) -> StepData:
        if not self.source.reads_ahead:
            model.eval()
            with (
                torch.no_grad(),
                self.hardware.autocast(),
                seeded(self.hardware.device, self.seed, "batch", step),
            ):
                return self._build(step, model, micro_batch_tokens)
        current = self._ahead.get(step) or self._thread.submit(self._build, step, None, micro_batch_tokens)
        self._ahead = {step + 1: self._thread.submit(self._build, step + 1, None, micro_batch_tokens)}
        return current.result()

    def _build(self, step: int, model: LanguageModel | None, micro_batch_tokens: int) -> StepData:
        whole = self._checked(self.source.batch(step, model))
        state = copy.deepcopy(self.source.state_dict()) if self.source.reads_ahead else None
        # Every process counts the whole step, so none has to wait for another before its backward pass.
        divisor = max(self.count(whole), 1)
        batches = self._cut(whole, micro_batch_tokens)
        return StepData(step, whole, divisor, self.source.metrics(), state, micro_batch_tokens, batches)

    def _cut(self, whole: Batch, micro_batch_tokens: int) -> list[Batch]:
        if not whole.lengths:
            return []
        batches = cut_batch(whole, micro_batch_tokens, self.hardware.sharded, self.shards)
        return [batch.pin_memory() if self.hardware.device.type == "cuda" else batch for batch in batches]

    def _checked(self, batch: Any) -> Batch:
        """On the CPU, and with each document as an example of its own unless the source says otherwise."""
        name = f"{type(self.source).__name__}.batch"
        if not isinstance(batch, Batch) or batch.targets is None or min(batch.lengths, default=1) < 1:
            raise UserError(
                f"{name} should give a Batch with targets, as Batch.from_sequences makes from sequences of two "
                "tokens or more."
            )
        for values, count in (
            (batch.token_values, len(batch.tokens)),
            (batch.document_values, len(batch.lengths)),
        ):
            for key, value in values.items():
                if not torch.is_tensor(value) or value.shape[:1] != (count,):
                    raise UserError(f"{name}: the values {key!r} should be a tensor of length {count}.")
        numbers = tuple(range(len(batch.lengths)))
        return replace(
            batch.to(torch.device("cpu")),
            domains=batch.domains or (0,) * len(numbers),
            origins=batch.origins or numbers,
            examples=batch.examples or numbers,
        )
