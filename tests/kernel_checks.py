"""Checks that run both in the tests and in a process with Triton's interpreter."""

import math

import torch
import torch.nn.functional as F

SHAPES = [(37, 53), (101,)]


def trajectory(build, steps=50, device="cpu", dtype=torch.float32, dirty=False):
    """How far each weight moves under seeded gradients that have a drift, zeros and a range of sizes."""
    source = torch.Generator().manual_seed(0)
    start = [(0.05 * torch.randn(shape, generator=source)).to(dtype) for shape in SHAPES]
    drift = [torch.randn(shape, generator=source) for shape in SHAPES]
    params = [torch.nn.Parameter(value.to(device, copy=True)) for value in start]
    optimizer = build(params)
    for step in range(steps):
        for param, mean in zip(params, drift, strict=True):
            grad = (mean + 2 * torch.randn(param.shape, generator=source)) * 10.0 ** -(step % 3)
            grad.view(-1)[:9] = 0
            if dirty:
                grad.view(-1)[:3] = torch.tensor([float("nan"), float("inf"), -float("inf")])
            param.grad = grad.to(device, dtype)
        optimizer.step()
    return torch.cat(
        [(param.detach().cpu().float() - first).flatten() for param, first in zip(params, start, strict=True)]
    )


def distance(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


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
