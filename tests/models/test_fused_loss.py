"""The loss's kernels against autograd."""

import math

import pytest
import torch
import torch.nn.functional as F

from lmexp.kernels import softmax
from lmexp.kernels.cpu import softmax as on_cpu


def check_kernel(kernel):
    generator = torch.Generator().manual_seed(0)
    for ids, spread, shift in (1, 1, 0), (37, 30, -500), (5000, 4, 80):
        logits = torch.randn(6, ids, generator=generator) * spread + shift
        logits[0, 1:2] = -math.inf
        targets = torch.randint(ids, (6,), generator=generator).index_fill_(0, torch.tensor(0), 0)
        exact = logits.double().requires_grad_()
        losses, logsumexp = F.cross_entropy(exact, targets, reduction="none"), exact.logsumexp(1)
        (0.5 * losses + logsumexp + 1e-3 * logsumexp.square()).sum().backward()
        found = *kernel(logits, targets, 1.5, 1e-3, 0.5), logits
        for one, expected in zip(found, (losses, logsumexp, exact.grad), strict=True):
            torch.testing.assert_close(one, expected.detach().float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kernel", [on_cpu.cross_entropy_, softmax._plain], ids=["fused", "plain"])
def test_the_loss_and_its_gradient(kernel):
    check_kernel(kernel)


@pytest.mark.parametrize("fault", [math.nan, -math.nan, math.inf])
def test_a_logit_that_is_not_finite_shows_in_the_loss(fault):
    logits = torch.zeros(2, 50)
    logits[1, 20] = fault
    losses, _ = softmax.cross_entropy_(logits, torch.tensor([3, 3]))
    assert losses.isfinite().tolist() == [True, False]


def test_a_target_outside_the_vocabulary_is_refused():
    with pytest.raises(IndexError):
        softmax.cross_entropy_(torch.zeros(1, 5), torch.tensor([5]))
