"""One optimizer step, whatever the machine."""

import gc
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lmexp.checks import ProcessError, UserError
from lmexp.data.batch import Batch
from lmexp.data.sampler import Sampler
from lmexp.models.base import LanguageModel
from lmexp.models.layers import Block
from lmexp.optim.groups import parameter_groups
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware, is_out_of_memory
from lmexp.runtime.seeds import seeded
from lmexp.tracking import console
from lmexp.training.feed import Feed, StepData
from lmexp.training.objective import Sums, neftune
from lmexp.training.parallel import Replicas, Shards
from lmexp.training.settings import Settings

T = TypeVar("T")
Objective = Callable[[LanguageModel, Tensor, Batch], Sums]
OptimizerFactory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


class Trainer:
    def __init__(
        self,
        model: LanguageModel,
        optimizer: OptimizerFactory,
        objective: Objective,
        sampler: Sampler,
        settings: Settings,
        hardware: Hardware,
    ) -> None:
        self.model, self.objective, self.settings, self.hardware = model, objective, settings, hardware
        self.sampler, self.feed = sampler, Feed(sampler, hardware)
        shape = model.embedding.embedding_dim, len(model.blocks)
        self.micro_batch_tokens = self.planned_micro_batch_tokens = hardware.micro_batch_tokens(*shape)
        self._sequence_tokens = 1  # the longest sequence of the step, which no halving can shorten
        self.recompute = hardware.activation_checkpointing(*shape)
        _configure_blocks(model, self.recompute, settings.compile)
        self.parallel = (Shards if hardware.sharded else Replicas)(model, hardware)
        self.optimizer = optimizer(parameter_groups(model))
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")

    def step(self, step: int, lr: float) -> dict[str, Any]:
        """Train on the batch of `step`. If its loss or gradient is not finite, change nothing."""
        data, sums = self.fitting(lambda: self._accumulate(step))
        self.parallel.sum_gradients()
        self.scaler.unscale_(self.optimizer)
        norm: Any = torch.nn.utils.clip_grad_norm_(
            self.model.parameters(), self.settings.grad_clip or math.inf
        )
        grad_norm = float(norm.full_tensor() if self.hardware.sharded else norm)
        loss, z_loss = (processes.total(sums) / max(data.targets, 1)).tolist()

        skipped = not math.isfinite(loss + grad_norm)
        if not skipped:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self._update()
        self.scaler.update()
        self.optimizer.zero_grad()
        self.hardware.synchronize()
        metrics = {"train_loss": loss, "z_loss": z_loss, "lr": lr, "grad_norm": grad_norm, "skipped": skipped}
        return metrics | self.model.describe_use(data.lengths) | {"step_tokens": sum(data.lengths)}

    def fitting(self, work: Callable[[], T]) -> T:
        """Do `work`, halving the micro-batch and starting again for as long as memory runs out."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback would keep the activations alive.
            self.optimizer.zero_grad()
            gc.collect()
            if self.hardware.device.type == "cuda":
                torch.cuda.empty_cache()
            self._halve_micro_batch()

    def weights_are_finite(self) -> bool:
        shards = (getattr(param, "_local_tensor", param) for param in self.model.parameters())
        return not processes.anywhere(not all(bool(shard.isfinite().all()) for shard in shards))

    def _accumulate(self, step: int) -> tuple[StepData, Tensor]:
        """Gradients of this process's share, and its sums of cross-entropy and z."""
        settings, device = self.settings, self.hardware.device
        data = self.feed.get(step, self.micro_batch_tokens)
        weight = self.parallel.gradient_scale / max(data.targets, 1)
        totals = torch.zeros(2, device=device)
        self.model.train()
        self._sequence_tokens = max(data.lengths)
        with seeded(device, settings.seed, "dropout", step, processes.rank()):
            for batch in data.batches:
                with (
                    self.hardware.autocast(),
                    neftune(self.model, batch, settings.neftune_alpha, settings.seed, step),
                ):
                    sums = self.model(batch.to(device), readout=self.objective)
                self.scaler.scale(sums.objective * weight).backward()
                totals += torch.stack([sums.cross_entropy, sums.z])
        self.scaler.scale(totals)  # starts the scaler in a process that had no document
        return data, totals

    def _update(self) -> None:
        try:
            self.scaler.step(self.optimizer)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise ProcessError(
                "Out of memory for the optimizer's state. Use a smaller size, optimizer.buffer=1 with "
                "LuminaV, or hardware.parallel=fsdp on several GPUs."
            ) from None

    def _halve_micro_batch(self) -> None:
        recompute = "" if self.recompute else "set hardware.activation_checkpointing=true, "
        # A micro-batch larger than the step is the step.
        tokens = min(self.micro_batch_tokens, self.sampler.batch_size * self.sampler.seq_len)
        if self.hardware.sharded:
            raise ProcessError(
                f"Out of memory inside a sharded step. Lower hardware.micro_batch_tokens from {tokens}, "
                f"{recompute}or add GPUs, and continue with resume=."
            )
        if tokens <= self._sequence_tokens:
            raise ProcessError(
                f"Out of memory with a single sequence. Lower seq_len, {recompute}or use a smaller size."
            )
        self.micro_batch_tokens = tokens // 2
        console.warn(
            f"Out of memory. Doing it again with hardware.micro_batch_tokens={self.micro_batch_tokens}.",
            from_any_process=True,
        )


def _configure_blocks(model: LanguageModel, recompute: bool, compile: bool) -> None:
    for block in model.blocks:
        if isinstance(block, Block):
            block.recompute = recompute
            if compile:
                block.compile_halves()
        elif recompute:
            raise UserError(
                f"{type(model).__name__} has its own blocks. Set hardware.activation_checkpointing=false."
            )
        elif compile:
            block.compile(dynamic=True)
