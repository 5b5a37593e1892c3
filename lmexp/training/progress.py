"""How far a run has come. With the weights and the optimizer's state, this is all that continuing needs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    text_bytes: int = 0
    flops: float = 0.0
    seconds: float = 0.0  # spent in training steps
    peak_memory_bytes: int = 0
    train_loss: float | None = None  # of the last step that was not skipped
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    source_metrics: dict[str, Any] = field(default_factory=dict)  # of the last step's batch
    unvalidated_row: dict[str, Any] | None = None  # the last step's metrics, until its validation is done
    validation: dict[str, Any] = field(default_factory=dict)  # the latest
    best_loss: float | None = None  # of the objective's metric, negated if higher is better
    first_loss: float | None = None  # the same before the first step
    evaluations_since_best: int = 0
    recent_losses: list[float] = field(default_factory=list)  # of training, to tell a spike by
    is_loss_high: bool = False
    is_in_spike: bool = False
    loss_spikes: int = 0

    def record_step(self, metrics: dict[str, Any], text_bytes: int, flops: float, seconds: float) -> None:
        # The checkpoint of an earlier release has neither count, so it gets this step's rates.
        if self.tokens and not self.flops:
            steps_so_far = self.tokens / metrics["step_tokens"]
            self.text_bytes, self.flops = round(steps_so_far * text_bytes), steps_so_far * flops
        self.text_bytes += text_bytes
        self.flops += flops
        self.step += 1
        self.tokens += metrics["step_tokens"]
        self.seconds += seconds
        self.skipped_steps += metrics["skipped"]
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if metrics["skipped"] else 0
        if not metrics["skipped"]:
            self.train_loss = metrics["train_loss"]

    def record_validation(self, validation: dict[str, Any], loss: float) -> bool:
        """Whether `loss` is the best so far. A non-finite one never is."""
        self.validation = validation
        if not self.step:
            self.first_loss = loss
        improved = loss < (float("inf") if self.best_loss is None else self.best_loss)
        self.evaluations_since_best = 0 if improved else self.evaluations_since_best + 1
        if improved:
            self.best_loss = loss
        return improved

    def totals(self) -> dict[str, Any]:
        """As metrics.jsonl and result.json have them."""
        return {
            "tokens": self.tokens,
            "text_bytes": self.text_bytes,
            "flops": self.flops,
            "seconds": self.seconds,
            "tokens_per_second": self.tokens / self.seconds,
            "peak_memory_bytes": self.peak_memory_bytes,
            "skipped_steps": self.skipped_steps,
        }
