"""Ladders whose losses follow a known law."""

import math

import numpy as np

from lmexp.comparison.scaling.climb import seeds_of
from lmexp.comparison.scaling.estimate import Point

NOISE = 0.005  # of a run; each of its lengths has half as much again


def size(depth):
    return 13 * depth * (32 * depth) ** 2 + 2048 * 32 * depth


def truth(parameters, tokens, gain=1.0, bend=0.0, beta=0.3):
    """A gain is worth that factor in compute at every size. A bend of 0.002 moves the loss by 6% at depth 3."""
    parameters, tokens = parameters * gain**0.5, tokens * gain**0.5
    loss = 1.5 + 60 / parameters**0.3 + 110 * 1e6 ** (beta - 0.3) / tokens**beta
    return loss * math.exp(bend * math.log(parameters * tokens / 3e10) ** 2)


def ladder(random, depths=(1, 2, 3), noise=NOISE, shares=(0.25, 0.5, 1), loss=truth, speed=1.0, **law):
    points = []
    for depth, seeds in zip(depths, seeds_of([size(depth) ** 2 for depth in depths], 5), strict=True):
        for seed in range(seeds):
            luck = noise * random.normal()
            for share in shares:
                n, d = size(depth), 5 * size(depth) * share
                found = loss(n, d, **law) * math.exp(luck + noise / 2 * random.normal())
                points.append(Point(n, d, found, (depth, seed), 6 * n * d, n * d / speed))
    return points


def exact(**options):
    return ladder(np.random.default_rng(0), noise=0, **options)
