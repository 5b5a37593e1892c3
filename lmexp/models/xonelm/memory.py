"""XoneLM's memory: a chunk is summed up in slots, which are routed to the hub's dynamic rows."""

import math

import torch
from torch import Tensor, nn

from lmexp.kernels.attention import attention
from lmexp.kernels.matmul import Linear
from lmexp.models.layers import RMSNorm

BALL_DIM = 16
BALL_RADIUS = 1 - 1e-3  # the distance is infinite at the rim
QUERY_STD = 0.7
GATE_BIAS = 2.0  # sech²(2) = 0.07: at first the memory mostly keeps what it has


class Memory(nn.Module):
    parameter_role = "embedding"  # terminals, slots and centroids are tables of vectors

    def __init__(self, dim: int, num_terminals: int, slots_per_terminal: int, num_centroids: int) -> None:
        super().__init__()
        self.terminals = nn.Parameter(QUERY_STD * torch.randn(num_terminals, dim))
        self.slots = nn.Parameter(QUERY_STD * torch.randn(slots_per_terminal, dim))
        self.key = Linear(dim, dim)
        self.value = Linear(dim, dim)
        self.norm = RMSNorm(dim)
        self.to_ball = Linear(dim, BALL_DIM)
        self.centroids = nn.Parameter(torch.randn(num_centroids, BALL_DIM) / (2 * math.sqrt(BALL_DIM)))
        self.gate = Linear(2 * dim, dim, bias=True)

    def forward(self, hidden: Tensor, memory: Tensor | None, base: Tensor) -> Tensor:
        """The new memory (documents, rows, dim), from a chunk's hidden states (documents, chunk, dim).

        `base` (rows, dim) holds the hub's dynamic rows. `memory` is None after a first chunk.
        """
        keys = self.key(hidden)[:, None]
        values = self.value(hidden)[:, None]
        queries = (self.terminals[:, None] + self.slots).flatten(0, 1).to(keys.dtype)
        slots = self.norm(attention(queries.expand(len(hidden), 1, -1, -1), keys, values)[:, 0])

        points = _into_ball(self.to_ball(slots).float())
        distance = poincare_distance(points, _into_ball(self.centroids.float()))
        owners = torch.arange(len(base), device=base.device) % len(self.centroids)
        routing = (-distance).log_softmax(-1).mT.index_select(1, owners)
        candidate = (base @ slots.mT + routing).softmax(-1).to(slots.dtype) @ slots
        if memory is None:
            return candidate.to(base.dtype)
        sech_squared = 1 - self.gate(torch.cat([memory, candidate], dim=-1)).float().tanh().square()
        return (memory + sech_squared * (candidate - memory)).to(base.dtype)


def _into_ball(x: Tensor) -> Tensor:
    """The exponential map at the origin of the Poincaré ball."""
    norm = (x.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    return x * (BALL_RADIUS * norm.tanh() / norm)


def poincare_distance(points: Tensor, centroids: Tensor) -> Tensor:
    """(…, points, BALL_DIM) and (centroids, BALL_DIM) to (…, points, centroids)."""
    gap = (points[..., None, :] - centroids).square().sum(-1)
    room = (1 - points.square().sum(-1, keepdim=True)) * (1 - centroids.square().sum(-1))
    # arcosh(1 + 2·gap/room), in a form whose gradient is finite where the points meet
    return 2 * (gap / room + 1e-12).sqrt().asinh()
