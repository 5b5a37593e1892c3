"""The head and the loss, fused. Logits are computed for a slice of positions at a time, and never stored."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmexp.kernels.matmul import linear, linear_gradients, matmul_dtype
from lmexp.kernels.softmax import cross_entropy_

SLICE_LOGITS = {"cpu": 1 << 25, "gpu": 1 << 27}  # fp32 entries at once
TEACHER_SLICES = 4  # with a teacher, this many tensors of a slice's size exist at once

# Another model's (rows, ids) log-probabilities, for a slice of the supervised positions.
Teacher = Callable[[slice], Tensor]
# Takes the gradient of some logits, and returns those of their hidden states and of the head's parameters.
# A parameter that the logits do not depend on gets None.
Backward = Callable[[Tensor], Sequence[Any]]


class LossWeights(NamedTuple):
    cross_entropy: float = 1.0
    z: float = 0.0  # z is logsumexp(logits)²
    kl: float = 0.0  # of KL(teacher ‖ model)


class Criterion(NamedTuple):
    """A loss on logits, for `CriterionLoss`."""

    # Called with the fp32 logits of a slice of the supervised positions, and that slice. It gives some sums, and
    # overwrites the logits with the gradient of the loss.
    apply: Callable[[Tensor, slice], Tensor]
    sums: int
    copies: int = 1  # tensors of the logits' size that it needs at once


def logit_slices(hidden: Tensor, vocab_size: int) -> Iterator[slice]:
    """Slices of the rows, each small enough for its logits to fit in SLICE_LOGITS."""
    most_rows = max(SLICE_LOGITS["cpu" if hidden.is_cpu else "gpu"] // vocab_size, 1)
    rows = 1 << (most_rows.bit_length() - 1)  # a power of two
    return (slice(start, start + rows) for start in range(0, len(hidden), rows))


def summed_kl_(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """Σ KL(p ‖ q) over the rows, and p. It overwrites `log_p`, which may cover only the first ids of `log_q`."""
    p = log_p.exp()
    return log_p.sub_(log_q[:, : p.shape[1]]).mul_(p).sum(), p


class LinearHead:
    """A weight matrix and perhaps a soft cap, whose gradients can be computed without autograd."""

    def __init__(self, weight: Tensor, softcap: float | None = None) -> None:
        self.params = [weight] if weight.requires_grad else []
        self.softcap = softcap
        self.row_size = 2 * len(weight) if softcap else len(weight)  # the cap's slope is kept too
        self.weight = weight.detach().to(matmul_dtype(weight))

    def project(self, hidden: Tensor) -> tuple[Tensor, Backward]:
        logits, backward = self._matmul(hidden)
        if not self.softcap:
            return logits, backward
        tanh = logits.div_(self.softcap).tanh_()
        slope = tanh.square().neg_().add_(1)
        return tanh.mul_(self.softcap), lambda grad: backward(slope.mul_(grad))

    def _matmul(self, hidden: Tensor) -> tuple[Tensor, Backward]:
        hidden = hidden.to(self.weight.dtype)
        logits = linear(hidden, self.weight).float()
        if not self.params:
            return logits, lambda grad: [linear(grad.to(hidden.dtype), self.weight.T)]
        return logits, lambda grad: linear_gradients(grad.to(hidden.dtype), hidden, self.weight)


class ModuleHead:
    """Any other head: quantized, biased or a subclass's own. Only `params` get a gradient."""

    def __init__(self, logits: Callable[[Tensor], Tensor], params: list[Any], vocab_size: int) -> None:
        self.logits, self.params = logits, params
        self.row_size = 2 * vocab_size  # autograd's logits, and the copy that becomes their gradient

    def project(self, hidden: Tensor) -> tuple[Tensor, Backward]:
        with torch.enable_grad():
            inputs = [hidden.detach().requires_grad_(), *self.params]
            logits = self.logits(inputs[0])
        copy = logits.detach().to(torch.float32, copy=True)

        def backward(grad: Tensor) -> Sequence[Tensor | None]:
            # The graph is retained because the logits may use a tensor of the forward pass, as every slice will.
            grad = grad.to(logits.dtype)
            return torch.autograd.grad(logits, inputs, grad, retain_graph=True, allow_unused=True)

        return copy, backward


Head = LinearHead | ModuleHead


def _next_token(targets: Tensor, loss_weights: LossWeights, teacher: Teacher | None) -> Criterion:
    """Σ cross-entropy, Σ z and Σ KL, whose weighted sum is the loss."""

    def apply(logits: Tensor, rows: slice) -> Tensor:
        kl = logits.new_zeros(())
        if teacher:
            kl_to_logits, p = summed_kl_(teacher(rows), logits)
        # With q = softmax(logits), the gradients are q − one_hot(target) for the cross-entropy,
        # 2·logsumexp·q for z, and q − p for the KL.
        target_weight = loss_weights.cross_entropy
        q_weight = target_weight + loss_weights.kl
        losses, logsumexp = cross_entropy_(logits, targets[rows], q_weight, loss_weights.z, target_weight)
        if teacher:
            kl = kl_to_logits + logsumexp.sum()  # log q is the logits less their logsumexp
            logits[:, : p.shape[1]].sub_(p, alpha=loss_weights.kl)
        return torch.stack([losses.sum(), logsumexp.square().sum(), kl])

    return Criterion(apply, sums=3, copies=TEACHER_SLICES if teacher else 1)


def _sums_and_gradients(
    hidden: Tensor, head: Head, criterion: Criterion
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The criterion's sums, and the gradients of its loss for `hidden` and the head's `params`."""
    sums = hidden.new_zeros((criterion.sums,), dtype=torch.float32)
    hidden_grad = torch.empty_like(hidden)
    head_grads: list[Tensor | None] = [None] * len(head.params)
    for rows in logit_slices(hidden, head.row_size * criterion.copies):
        logits, backward = head.project(hidden[rows])  # (rows, vocabulary)
        sums += criterion.apply(logits, rows)
        grad = logits  # the criterion has overwritten them
        hidden_grad[rows], *parts = backward(grad)
        head_grads = list(map(_accumulate, head_grads, parts))
        del backward  # and the tensors that it holds, before the next slice makes its own
    if not len(hidden):  # zero gradients, since FSDP needs the same parameters to have one on every process
        logits, backward = head.project(hidden.new_zeros(1, hidden.shape[1]))
        _, *head_grads = backward(torch.zeros_like(logits))
    return [each.clone() for each in sums], [hidden_grad, *head_grads]


def _accumulate(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if part is None:
        return total
    if total is None:
        return part.float().contiguous()  # autograd may give an expanded tensor, which cannot be added to
    return total.add_(part)


class HeadLoss(torch.autograd.Function):
    """The weighted loss, Σ cross-entropy and Σ z, for hidden (targets, dim) and a head with its `params`.

    The first output's gradient is made in the forward pass, while each slice of logits is at hand. The
    second has none. The third is rarely differentiated, and recomputes the logits when it is.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Head,
        targets: Tensor,
        loss_weights: LossWeights,
        teacher: Teacher | None,
        *params: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        criterion = _next_token(targets, loss_weights, teacher)
        (cross_entropy, z, kl), gradients = _sums_and_gradients(hidden, head, criterion)
        ctx.head = head
        ctx.save_for_backward(hidden, targets, *gradients)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(cross_entropy)
        total = loss_weights.cross_entropy * cross_entropy + loss_weights.z * z + loss_weights.kl * kl
        return total, cross_entropy, z

    @staticmethod
    def backward(
        ctx: Any, total_grad: Tensor | None, _: None, z_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, targets, *stored = ctx.saved_tensors
        # In fp32, because the incoming gradient carries fp16's loss scale.
        scale = 0 if total_grad is None else total_grad
        grads = [None if part is None else part.float() * scale for part in stored]
        if z_grad is not None:
            z_alone = LossWeights(cross_entropy=0.0, z=1.0)
            z_parts = _sums_and_gradients(hidden, ctx.head, _next_token(targets, z_alone, None))[1]
            for grad, part in zip(grads, z_parts, strict=True):
                if grad is not None and part is not None:
                    grad.add_(part.float() * z_grad)
        return grads[0], None, None, None, None, *grads[1:]


class CriterionLoss(torch.autograd.Function):
    """A criterion's sums. The first is the loss, whose gradient is made in the forward pass. The others have none."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Head, criterion: Criterion, *params: Tensor
    ) -> tuple[Tensor, ...]:
        sums, gradients = _sums_and_gradients(hidden, head, criterion)
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(*sums[1:])
        return tuple(sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, *head_grads = (
            None if part is None else part.float() * grad for part in ctx.saved_tensors
        )
        return hidden_grad, None, None, *head_grads


class FrozenHeadLogProbs(torch.autograd.Function):
    """(targets,) log-probabilities. Each depends on its own row alone, so one stored gradient serves any loss."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        for rows in logit_slices(hidden, head.row_size):
            logits, backward = head.project(hidden[rows])
            # The logits become one_hot(target) − softmax(logits).
            losses, _ = cross_entropy_(logits, targets[rows], softmax_weight=-1, target_weight=-1)
            log_probs[rows] = -losses
            hidden_grad[rows] = backward(logits)[0]
            del backward
        ctx.save_for_backward(hidden_grad)
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        [hidden_grad] = ctx.saved_tensors
        return hidden_grad * grad[:, None], None, None
