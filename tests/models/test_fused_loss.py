"""The loss's kernels against autograd."""

import math

import pytest
import torch

from lmexp.kernels import softmax
from lmexp.kernels.cpu import softmax as on_cpu
from tests.kernel_checks import check_kernel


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
