"""One optimizer step, whatever the machine."""

import gc
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lmexp.checks import ProcessError, UserError
from lmexp.data.batch import Batch
from lmexp.data.batch_source import BatchSource
from lmexp.data.micro_batches import spans_of
from lmexp.data.sampler import evaluation_spans
from lmexp.data.store.corpus import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.evaluation.loss import Validation
from lmexp.kernels.compiled import COMPILING, has_triton
from lmexp.models.auxiliary import Auxiliary, collecting
from lmexp.models.base import LanguageModel
from lmexp.models.layers import Block
from lmexp.models.parts import has_user_parts
from lmexp.optim.roles import OptimizerFactory, build_optimizer, relative_rates
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware, is_out_of_memory
from lmexp.runtime.seeds import seeded
from lmexp.runtime.threads import POOL_THREADS
from lmexp.tracking import console
from lmexp.training.feed import Feed, StepData
from lmexp.training.halves import Forward, run_side_by_side, suits_halves
from lmexp.training.memory import micro_batch_tokens
from lmexp.training.neftune import neftune
from lmexp.training.objectives.base import Objective
from lmexp.training.parallel import DataParallel, FullySharded
from lmexp.training.settings import Settings

T = TypeVar("T")
STEPS_WORTH_COMPILING = 5000
# Among a micro-batch's sums: the parts' weighted losses, and the prefixes of each name's total and count.
PARTS_LOSS, PART_SUM, PART_COUNT = "parts loss", "part sum ", "part count "


class Trainer:
    def __init__(
        self,
        model: LanguageModel,
        optimizer: OptimizerFactory,
        objective: Objective,
        source: BatchSource,
        settings: Settings,
        hardware: Hardware,
    ) -> None:
        self.model = model
        self.objective = objective
        self.batch_source = source
        self.sampler = source  # its old name, kept for existing plugins
        self.settings = settings
        self.hardware = hardware
        self.in_halves = suits_halves(model, objective, settings, hardware)
        self.feed = Feed(
            source, hardware, objective.count, settings.seed, POOL_THREADS if self.in_halves else 1
        )

        width, layers = model.embedding.embedding_dim, len(model.blocks)
        self.planned_micro_batch_tokens = micro_batch_tokens(model, hardware)
        self.micro_batch_tokens = self.planned_micro_batch_tokens  # halved when memory runs out
        self.recompute = hardware.activation_checkpointing(width, layers)
        compiles = settings.compile is True and COMPILING.works(hardware.device)
        _configure_blocks(model, self.recompute, compiles)

        self.parallel = (FullySharded if hardware.sharded else DataParallel)(model, hardware)
        self.optimizer_factory = optimizer
        self.reset_optimizer()
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        # Called once a step's gradients are summed, and before they are clipped.
        self.on_gradients: Callable[[], None] = lambda: None

    def reset_optimizer(self) -> None:
        self.optimizer = build_optimizer(self.optimizer_factory, self.model)
        self.relative_rates = relative_rates(self.optimizer, self.settings.lr)

    def step(self, step: int, lr: float) -> dict[str, Any]:
        """Train on the batch of `step`. If its loss or gradient is not finite, change nothing."""
        data = self.feed.get(step, self.model, self.micro_batch_tokens)  # once, since a source may keep state
        if not data.whole.lengths:
            return {"train_loss": 0.0, "lr": lr, "grad_norm": 0.0, "skipped": False, "step_tokens": 0}
        data, sums = self.retry_on_oom(lambda: self._forward_backward(step))
        self.parallel.sum_gradients()
        self.scaler.unscale_(self.optimizer)
        self.on_gradients()
        norm = self._clip_gradients()
        numbers = torch.stack([norm, *sums.values()])
        grad_norm, *own_totals = numbers.tolist()  # the step's one wait for the device

        totals = processes.total_by_key(dict(zip(sums, own_totals, strict=True)))
        of_parts = _pop_part_means(totals)
        means = {name: total / data.divisor for name, total in totals.items()}
        loss = means.pop("objective")
        means.setdefault("train_loss", loss)  # NextToken logs its cross-entropy there, without the z-loss
        skipped = not (math.isfinite(loss) and math.isfinite(grad_norm))
        if not skipped:
            self._update_weights(lr)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.hardware.synchronize()
        return {
            **means,
            **({"parts": of_parts} if of_parts else {}),
            "lr": lr,
            "grad_norm": grad_norm,
            "skipped": skipped,
            **self.model.describe_use(list(data.whole.lengths)),
            "step_tokens": len(data.whole.tokens),
        }

    def validate(self, corpus: Corpus, tokenizer: Tokenizer, step: int = 0) -> dict[str, Any]:
        """The objective's numbers on the validation split, or on a fixed sample of it."""
        assert self.settings.seq_len
        spans = evaluation_spans(corpus.val, self.settings.seq_len, self.settings.eval_max_tokens)

        def attempt() -> dict[str, Any]:
            validation = Validation(
                corpus, tokenizer, spans, self.hardware, self.micro_batch_tokens, self.in_halves, step
            )
            return self.objective.validate(self.model, validation)

        return self.retry_on_oom(attempt)

    def retry_on_oom(self, work: Callable[[], T]) -> T:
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
            if self.hardware.device.type != "cpu":
                torch.get_device_module(self.hardware.device).empty_cache()
            self._halve_micro_batch()

    def weights_are_finite(self) -> bool:
        trained = (param for param in self.model.parameters() if param.requires_grad)
        shards = (getattr(param, "_local_tensor", param) for param in trained)
        return not processes.anywhere(not torch.stack([shard.isfinite().all() for shard in shards]).all())

    def _forward_backward(self, step: int) -> tuple[StepData, dict[str, Tensor]]:
        """Add up the gradients of this process's micro-batches. Gives the objective's sums over them."""
        settings, device = self.settings, self.hardware.device
        data = self.feed.get(step, self.model, self.micro_batch_tokens)
        sums: dict[str, Tensor] = {}
        self.model.train()
        forward = partial(self._forward, data)
        with seeded(device, settings.seed, "dropout", step, processes.rank()):
            if self.in_halves:
                passes = run_side_by_side(self.model, forward, data.batches)
            else:
                passes = self._run_in_turn(forward, data.batches)
            for losses in passes:
                for name, value in losses.items():
                    sums[name] = sums.get(name, 0) + value.detach().float()
        if not data.batches:
            self.scaler.scale(torch.zeros((), device=device))  # fp16's scaler starts at its first call
        return data, sums

    def _run_in_turn(self, forward: Forward, batches: list[Batch]) -> Iterator[dict[str, Tensor]]:
        for batch in batches:
            scaled, losses = forward(batch)
            with self.parallel.backward_pass(is_last=batch is batches[-1]):
                scaled.backward()
            if not batch.is_filler:
                yield losses

    def _forward(self, data: StepData, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The micro-batch's share of the step's loss, and the sums of the objective and of the model's parts."""
        noise = neftune(self.model, batch, self.settings.neftune_alpha, self.settings.seed, data.step)
        with self.hardware.autocast(), noise, collecting() as added:
            losses = self.model(batch.to(self.hardware.device), readout=partial(self._losses, added))
        total = losses["objective"]
        if PARTS_LOSS in losses:
            # It is a mean over the tokens that the blocks read, whatever the objective counts.
            shared = sum(data.whole.shared) if self.model.reads_shared_starts else 0
            total = total + losses.pop(PARTS_LOSS) * (data.divisor / (len(data.whole.tokens) - shared))
        # FSDP averages the gradients over the processes, and gradient_scale makes that a sum again.
        # A filler adds nothing, but FSDP needs every process to make as many backward passes.
        loss_scale = 0.0 if batch.is_filler else self.parallel.gradient_scale / data.divisor
        return self.scaler.scale(total * loss_scale), losses

    def _losses(
        self, added: list[Auxiliary], model: LanguageModel, hidden: Tensor, batch: Batch
    ) -> dict[str, Tensor]:
        of_parts = _part_sums(added)  # first, since the objective may run a teacher, whose parts do not count
        losses: Any = self.objective.loss(model, hidden, batch)
        has_objective = isinstance(losses, dict) and "objective" in losses
        if not has_objective or not all(torch.is_tensor(each) and each.ndim == 0 for each in losses.values()):
            raise UserError(
                f'{type(self.objective).__name__}.loss should give {{"objective": tensor}}, '
                "in which each tensor is one number: a sum over the micro-batch."
            )
        # FSDP warns of outputs that are views.
        return {name: value.clone() for name, value in losses.items()} | of_parts

    def _clip_gradients(self) -> Tensor:
        """Gives their norm before clipping."""
        limit = self.settings.grad_clip or math.inf
        norm: Any = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        return (norm.full_tensor() if self.hardware.sharded else norm).to(self.hardware.device, torch.float32)

    def _update_weights(self, lr: float) -> None:
        for group, relative_rate in zip(self.optimizer.param_groups, self.relative_rates, strict=True):
            group["lr"] = lr * relative_rate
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
        tokens, longest_example = self.micro_batch_tokens, 1
        if self.feed.current:
            lengths = spans_of(self.feed.current.whole).example_lengths()
            tokens = min(tokens, int(lengths.sum()))  # a micro-batch larger than the step is the step
            longest_example = int(lengths.max())  # which no halving can shorten
        if self.hardware.sharded:
            raise ProcessError(
                f"Out of memory inside a sharded step. Lower hardware.micro_batch_tokens from {tokens}, "
                f"{recompute}or add GPUs, and continue with resume=."
            )
        if tokens <= longest_example:
            raise ProcessError(
                f"Out of memory with a single sequence. Lower seq_len, {recompute}or use a smaller size."
            )
        self.micro_batch_tokens = tokens // 2
        console.warn(
            f"Out of memory. Doing it again with hardware.micro_batch_tokens={self.micro_batch_tokens}.",
            from_any_process=True,
        )


def _part_sums(added: list[Auxiliary]) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    for name, values, weight in added:
        total = values.float().sum()
        terms = {PART_SUM + name: total.detach(), PART_COUNT + name: total.new_full((), len(values))}
        if weight:
            terms[PARTS_LOSS] = weight * total
        for key, term in terms.items():
            sums[key] = sums.get(key, 0) + term
    return sums


def _pop_part_means(totals: dict[str, float]) -> dict[str, float]:
    """Takes the parts' sums out of a step's totals. Gives each name's mean over all tokens and layers."""
    names = [key.removeprefix(PART_SUM) for key in totals if key.startswith(PART_SUM)]
    return {name: totals.pop(PART_SUM + name) / max(totals.pop(PART_COUNT + name), 1) for name in names}


def compiling_pays(model: LanguageModel, hardware: Hardware, steps: int) -> bool:
    """It takes a minute or so, and saves launches. Other blocks than lmexp's own may not compile at all."""
    return (
        model.compiles_well
        and not model.adapter_base
        and steps >= STEPS_WORTH_COMPILING
        and hardware.device.type == "cuda"
        and has_triton(hardware.device)
    )


def _configure_blocks(model: LanguageModel, recompute: bool, compile: bool) -> None:
    if recompute and not all(isinstance(block, Block) for block in model.blocks):
        model.recompute_blocks()
    if compile:
        # torch compiles a function for eight models at most, and a sweep's jobs share their process.
        torch.compiler.reset()
    dynamic = has_user_parts(model)
    for block in model.blocks:
        if isinstance(block, Block):
            block.recompute = recompute
            if compile:
                block.compile_around_attention(dynamic)
        elif compile:
            block.compile(dynamic=True)
