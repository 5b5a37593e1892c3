"""The flat keys that every training has, which conf/train.yaml explains, and the learning rate's schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from lmexp.checks import Count, NonNegative, Positive, Rate, Share, UserError, Whole
from lmexp.data.sampler import Sampler

EVALUATIONS = 5  # in a run, unless they would be further apart than this:
LONGEST_EVAL_INTERVAL = 500
# From the share of the decay that is done to the share of the rate that is left.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "wsd": lambda done: 1 - math.sqrt(done),  # Hägele et al., 2024
}


@dataclass(frozen=True)
class Settings:
    lr: Positive = 1e-3
    min_lr: NonNegative | None = None
    schedule: Literal["cosine", "wsd", "linear", "constant"] = "cosine"
    decay_ratio: Share = 0.2
    warmup_ratio: Share = 0.05
    min_warmup_steps: Whole = 0
    weight_decay: NonNegative = 0.1
    grad_clip: NonNegative | None = 1.0
    dropout: Rate = 0.0
    neftune_alpha: NonNegative = 0.0
    batch_size: Count = 8
    seq_len: Count | None = None
    seed: Whole = 0
    max_steps: Count | None = None
    max_tokens: Count | None = None
    max_bytes: Count | None = None
    epochs: Positive | None = None
    eval_interval: Count | None = None
    eval_max_tokens: Count | None = None
    early_stopping_patience: Count | None = None
    log_interval: Count = 10
    diagnostics: bool = False
    save_interval: Count | None = None
    keep_checkpoints: Whole | None = None
    save_dtype: Literal["fp32", "bf16", "fp16"] | None = None
    compile: bool | Literal["auto"] = "auto"

    runtime_keys: ClassVar[tuple[str, ...]] = (
        "log_interval",
        "diagnostics",
        "save_interval",
        "keep_checkpoints",
        "save_dtype",
        "compile",
    )
    measuring_keys: ClassVar[tuple[str, ...]] = ("seq_len", "eval_max_tokens")

    def __post_init__(self) -> None:
        if self.min_lr is not None and self.min_lr > self.lr:
            raise UserError(f"min_lr ({self.min_lr}) is above lr ({self.lr}). Lower it, or set it to null.")

    def steps(self, sampler: Sampler, token_bytes: np.ndarray | None = None) -> int | None:
        """The length that was asked for, if any. `token_bytes` has the bytes of text of each id."""
        if self.max_steps:
            return self.max_steps
        if self.max_tokens:
            return sampler.steps_for(self.max_tokens)
        if self.max_bytes and token_bytes is not None:
            return sampler.steps_for_bytes(self.max_bytes, token_bytes)
        return math.ceil(round(self.epochs * sampler.steps_per_epoch, 6)) if self.epochs else None

    def steps_between_evaluations(self, steps: int) -> int:
        return self.eval_interval or min(math.ceil(steps / EVALUATIONS), LONGEST_EVAL_INTERVAL)

    def steps_between_checkpoints(self, steps: int) -> int:
        return self.save_interval or self.steps_between_evaluations(steps)

    def warmup_steps(self, steps: int) -> int:
        return min(max(round(self.warmup_ratio * steps), self.min_warmup_steps, 1), steps)

    def last_step_at_peak(self, steps: int) -> int:
        if self.schedule == "constant":
            return steps
        if self.schedule == "wsd":
            return max(steps - round(self.decay_ratio * steps), self.warmup_steps(steps))
        return self.warmup_steps(steps)

    def learning_rate(self, step: int, steps: int) -> float:
        """A linear warm-up, lr for as long as the schedule holds it, and a decay to min_lr. `step` counts from 1."""
        warmup = self.warmup_steps(steps)
        peak = self.last_step_at_peak(steps)
        if step <= warmup:
            return self.lr * step / warmup
        if step <= peak:
            return self.lr
        floor = self.lr / 10 if self.min_lr is None else self.min_lr
        return floor + (self.lr - floor) * DECAYS[self.schedule]((step - peak) / (steps - peak))
