"""What training minimizes, how that is validated, and which number picks the best model."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.data.store.corpus import Corpus
from lmexp.evaluation.loss import Validation, evaluate_loss
from lmexp.models.base import LanguageModel, head_loss
from lmexp.models.loss import LossWeights
from lmexp.runtime import processes
from lmexp.tracking.metric import Metric


class Objective:
    """A subclass has `loss`, and changes the rest where it needs to.

    `loss` and `measure` give sums over a micro-batch. They are divided by the `count` of the whole step or
    validation, so the result does not depend on how that was cut into micro-batches and processes.
    """

    metric = Metric("val_loss", higher_is_better=False)  # picks best/, and decides early stopping
    unit = "token"  # what `count` counts
    has_steady_loss = True  # whether the loss is alike from step to step, so that a jump is worth a warning

    def prepare(self, trainer: Any, corpus: Corpus, steps: int, folder: Path) -> None:
        """Called with the `Trainer` before the first step, on every process.

        The model still has its first weights, also when a run continues in `folder`.
        """

    def loss(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The sum to minimize, under "objective", and any others to log. `hidden` is (tokens, dim).

        The objective is logged as "train_loss", unless another sum has that name.
        """
        raise NotImplementedError

    def count(self, batch: Batch) -> int:
        """What the sums are divided by: here, the supervised tokens."""
        return batch.num_targets

    def measure(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Sums over held-out data, under names that start with "val_"."""
        return {}

    def validate(self, model: LanguageModel, validation: Validation) -> dict[str, float | dict[str, float]]:
        """The next-token loss, and the mean of each measure. Every process calls it."""
        measured: list[tuple[str, float]] = []

        def add_measures(model: LanguageModel, hidden: Tensor, batch: Batch) -> None:
            measures = self.measure(model, hidden, batch)
            if not batch.is_filler:
                counted = measures | {"count": self.count(batch)}
                measured.extend([(name, float(value)) for name, value in counted.items()])

        report = evaluate_loss(model, validation, add_measures)
        sums: dict[str, float] = defaultdict(float)
        for name, value in measured:
            sums[name] += value
        totals = processes.total_by_key(dict(sums))
        count = max(totals.pop("count"), 1)
        return {
            "val_loss": report.loss,
            "val_perplexity": report.perplexity,
            "val_bits_per_byte": report.bits_per_byte,
            "domain_loss": report.domain_loss,
            **{name: total / count for name, total in totals.items()},
        }


class NextToken(Objective):
    """Cross-entropy, and z-loss."""

    def __init__(self, z_loss_weight: float) -> None:
        self.weights = LossWeights(z=z_loss_weight)

    def loss(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        total, cross_entropy, z = head_loss(model, hidden, batch, self.weights)
        return {"objective": total, "train_loss": cross_entropy, "z_loss": z}
