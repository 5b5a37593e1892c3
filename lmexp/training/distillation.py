"""Training a draft towards a frozen target's distribution. Logits exist for a slice at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel, supervised_rows
from lmexp.models.folder import build_empty
from lmexp.models.loss import logit_slices
from lmexp.models.matmul import linear, linear_gradients
from lmexp.training.objective import Sums

LIVE_SLICES = 4  # the draft's and the target's logarithms, their probabilities, and a product


class Distillation:
    """(1 − label_weight)·KL(target ‖ draft) + label_weight·cross-entropy, and z-loss.

    The target's distribution is over the first `ids` of its vocabulary, as it is when the target decodes.
    """

    def __init__(self, target: LanguageModel, ids: int, label_weight: float, z_loss_weight: float) -> None:
        self.target = target.eval().requires_grad_(False)
        self.ids, self.label_weight, self.z_loss_weight = ids, label_weight, z_loss_weight

    def __call__(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> Sums:
        if model.head.bias is not None:
            raise UserError(f"{type(model).__name__}.head must be a linear layer with bias=False.")
        arguments = batch.targets, self._teacher(batch), self.label_weight, self.z_loss_weight
        return Sums(*_DistillationLoss.apply(supervised_rows(hidden, batch), model.head.weight, *arguments))

    @torch.no_grad()
    def measure(self, draft: LanguageModel, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean KL and the share of equal argmaxes, at the supervised positions."""
        draft.eval()
        kl, agreeing, count = 0.0, 0, 0
        for batch in batches:
            teacher = self._teacher(batch.to(self.target.device))
            batch = batch.to(draft.device)
            hidden = supervised_rows(draft.hidden_states(batch), batch)
            for rows in logit_slices(hidden, LIVE_SLICES * draft.vocab_size):
                log_q = draft.head(hidden[rows]).float().log_softmax(1)[:, : self.ids]
                log_p = teacher(rows).to(log_q.device)
                kl += float((log_p.exp() * (log_p - log_q)).sum())
                agreeing += int((log_p.argmax(1) == log_q.argmax(1)).sum())
            count += len(hidden)
        return {"val_kl": kl / count, "val_top1_agreement": agreeing / count}

    @torch.no_grad()
    def _teacher(self, batch: Batch) -> Callable[[slice], Tensor]:
        """The target's (rows, ids) log-probabilities for any run of the batch's supervised positions."""
        hidden = supervised_rows(self.target.hidden_states(batch), batch)
        return lambda rows: self.target.head(hidden[rows])[:, : self.ids].float().log_softmax(1)


class _DistillationLoss(torch.autograd.Function):
    """The summed objective, cross-entropy and z. As in HeadLoss, the gradient is made in the forward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        teacher: Callable[[slice], Tensor],
        label_weight: float,
        z_weight: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        kl, entropy, z = hidden.new_zeros((3,), dtype=torch.float32)
        hidden_grad, weight_grad = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows in logit_slices(hidden, LIVE_SLICES * len(weight)):
            log_q, log_p = linear(hidden[rows], weight).float(), teacher(rows)
            logsumexp, ids, picked = log_q.logsumexp(1, keepdim=True), log_p.shape[1], labels[rows, None]
            log_q -= logsumexp
            p = log_p.exp()
            kl = kl + log_p.sub_(log_q[:, :ids]).mul_(p).sum()
            entropy, z = entropy - log_q.gather(1, picked).sum(), z + logsumexp.square().sum()

            # For the logits: q, less the mixture of the target's distribution and the label.
            grad = log_q.exp_().mul_(1 + 2 * z_weight * logsumexp)
            grad[:, :ids].sub_(p, alpha=1 - label_weight)
            grad.scatter_add_(1, picked, grad.new_full(picked.shape, -label_weight))
            hidden_grad[rows], part = linear_gradients(grad.to(dtype), hidden[rows], weight)
            weight_grad += part
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.mark_non_differentiable(entropy, z)
        return (1 - label_weight) * kl + label_weight * entropy + z_weight * z, entropy, z

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        # In fp32, because the incoming gradient carries fp16's loss scale.
        return *(part.float() * grad for part in ctx.saved_tensors), None, None, None, None


def chosen_layers(wanted: int | Sequence[int], available: int) -> list[int]:
    """A list stays as it is. A count is spread evenly from the first layer to the last."""
    if isinstance(wanted, int):
        if not 1 <= wanted <= available:
            raise UserError(
                f"task.target_layers={wanted}: choose 1 to {available}, as many as the target has."
            )
        return [round(index * (available - 1) / max(wanted - 1, 1)) for index in range(wanted)]
    if not wanted or len(set(wanted)) < len(wanted) or not all(0 <= layer < available for layer in wanted):
        raise UserError(
            f"task.target_layers={list(wanted)}: name layers from 0 to {available - 1}, each once."
        )
    return list(wanted)


def with_layers(model: LanguageModel, layers: list[int], dropout: float) -> LanguageModel:
    """A copy that has only these blocks, in this order."""
    if "num_layers" not in model.config:
        raise UserError(
            f"task.target_layers needs a num_layers argument, which {type(model).__name__} lacks."
        )
    config: dict[str, Any] = model.config | {"num_layers": len(layers)}
    if "dropout" in config:
        config["dropout"] = dropout
    if config.get("windows"):
        config["windows"] = [config["windows"][layer] for layer in layers]
    weights = {name: value for name, value in model.state_dict().items() if not name.startswith("blocks.")}
    for place, layer in enumerate(layers):
        weights |= model.blocks[layer].state_dict(prefix=f"blocks.{place}.")
    copy = build_empty(type(model), config)
    copy.load_state_dict(weights)
    return copy
