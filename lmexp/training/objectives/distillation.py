"""Training a draft towards a frozen target's distribution."""

from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel, head_loss
from lmexp.models.loss import LossWeights
from lmexp.models.teacher import agreement, teacher_for
from lmexp.tracking.metric import Metric
from lmexp.training.objectives.base import Objective


class Distillation(Objective):
    """(1 − label_weight)·KL(target ‖ draft) + label_weight·cross-entropy, and z-loss.

    The target's distribution is over the first `ids` of its vocabulary, as it is when the target decodes.
    """

    metric = Metric("val_kl", higher_is_better=False)

    def __init__(self, target: LanguageModel, ids: int, label_weight: float, z_loss_weight: float) -> None:
        self.target = target.eval().requires_grad_(False)
        self.ids = ids
        self.weights = LossWeights(cross_entropy=label_weight, z=z_loss_weight, kl=1 - label_weight)

    def loss(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        teacher = teacher_for(self.target, batch, self.ids)
        total, cross_entropy, z = head_loss(model, hidden, batch, self.weights, teacher)
        return {"objective": total, "train_loss": cross_entropy, "z_loss": z}

    def measure(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        sums = agreement(teacher_for(self.target, batch, self.ids), model, hidden, batch)
        return {"val_kl": sums.kl, "val_top1_agreement": sums.same_top1}
