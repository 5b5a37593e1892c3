"""A training step at size=tiny for each model and optimizer, and the share of it that the optimizer takes."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from timing import alternate, parser

from lmexp import AdamW, Llama, LuminaV, Muon, XoneLM
from lmexp.data.sampler import Sampler
from lmexp.data.store.corpus import Split
from lmexp.optim.roles import OptimizerFactory, build_optimizer
from lmexp.runtime.hardware import Hardware
from lmexp.training.objectives.base import NextToken
from lmexp.training.settings import Settings
from lmexp.training.trainer import Trainer

VOCABULARY, ROWS, LENGTH = 2048, 8, 256
SIZE = {"vocab_size": VOCABULARY, "dim": 128, "num_layers": 4, "num_heads": 4}
MEMORY = {"hub_size": 32, "num_specialized_hubs": 4, "num_terminals": 4, "slots_per_terminal": 4}
MODELS = {
    "XoneLM": partial(XoneLM, **SIZE, **MEMORY, kv_latent_dim=32, chunk_size=64),
    "Llama": partial(Llama, **SIZE, num_kv_heads=2),
}


def whole_step(
    model: torch.nn.Module, optimizer: OptimizerFactory, hardware: Hardware
) -> Callable[[], object]:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=ROWS * (LENGTH + 1))
    split = Split(tokens, tokens, np.arange(ROWS + 1) * (LENGTH + 1), np.zeros(ROWS, int))
    sampler = Sampler(split, "chat", ROWS, LENGTH, seed=0)  # which keeps documents whole
    trainer = Trainer(model, optimizer, NextToken(0.0), sampler, Settings(), hardware)
    steps = itertools.count(1)
    return lambda: trainer.step(next(steps), 1e-4)


def update_alone(
    model: torch.nn.Module, optimizer: OptimizerFactory, hardware: Hardware
) -> Callable[[], object]:
    for param in model.to(hardware.device).parameters():
        param.grad = 1e-3 * torch.randn_like(param)
    return build_optimizer(optimizer, model).step


if __name__ == "__main__":
    args = parser(__doc__, rounds=20).parse_args()
    hardware = Hardware("cpu" if args.device.type == "cpu" else "auto")
    pairs = {
        f"{name}, {optimizer.__name__}": (model, optimizer)
        for (name, model), optimizer in itertools.product(MODELS.items(), (LuminaV, Muon, AdamW))
    }
    contenders = {
        f"{name} {part.__name__}": part(model(), optimizer, hardware)
        for name, (model, optimizer) in pairs.items()
        for part in (whole_step, update_alone)
    }
    seconds = {name: statistics.median(times) for name, times in alternate(contenders, args.rounds).items()}
    print(f"{ROWS} × {LENGTH} tokens, {hardware.name}, {hardware.precision}")
    for name in pairs:
        step, update = seconds[f"{name} whole_step"], seconds[f"{name} update_alone"]
        print(f"{name:<16} {1000 * step:6.1f} ms a step, {update / step:5.1%} of it in the optimizer")
