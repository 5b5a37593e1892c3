"""Parts as a user would write them."""

import torch
import torch.nn.functional as F
from torch import nn

import lmexp


class OwnSwiGLU(nn.Module):
    def __init__(self, dim, hidden_dim):
        super().__init__()
        self.w1 = nn.Linear(dim, hidden_dim, bias=False)
        self.w3 = nn.Linear(dim, hidden_dim, bias=False)
        self.w2 = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Routed(nn.Module):
    """An expert that gets no token is not called. Its loss is a plain mean over tokens."""

    weight = 0.5

    def __init__(self, dim, hidden_dim):
        super().__init__()
        self.router = nn.Linear(dim, 3, bias=False)
        self.experts = nn.ModuleList(OwnSwiGLU(dim, hidden_dim) for _ in range(3))
        self.stacked = nn.Parameter(0.02 * torch.randn(3, dim, dim))

    def forward(self, x):
        logits = self.router(x)
        lmexp.add_loss("router_z", logits.logsumexp(1).square(), self.weight)
        gate, chosen = logits.softmax(1).max(1)
        lmexp.add_metric("gate", gate)
        output = torch.einsum("ti,eio,te->to", x, self.stacked, logits.softmax(1))
        for index in chosen.unique().tolist():
            rows = (chosen == index).nonzero()[:, 0]
            output = output.index_add(0, rows, gate[rows, None] * self.experts[index](x[rows]))
        return output


class GatedAttention(lmexp.Attention):
    def __init__(self, dim, heads, kv_heads, head_dim, **options):
        super().__init__(dim, heads, kv_heads, head_dim, **options)
        self.gate = nn.Linear(dim, heads * head_dim)

    def project(self, x, rotation):
        return *super().project(x, rotation), self.gate(x).sigmoid()

    def attend(self, query, key, value, gate, attend):
        attended, kept = super().attend(query, key, value, attend)
        return gate * attended, kept


class TanhNorm(nn.Module):
    """It has no weight, and takes no eps."""

    def __init__(self, dim):
        super().__init__()

    def forward(self, x):
        return torch.tanh(2 * x)
