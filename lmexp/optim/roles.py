"""What each parameter is for, and the groups in which an optimizer gets them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import nn

from lmexp.optim.adamw import AdamW
from lmexp.optim.combined import Combined

Role = Literal["embedding", "head", "matrix", "adapter", "vector"]
Group = dict[str, Any]
OptimizerFactory = Callable[[list[Group]], torch.optim.Optimizer]


def parameter_roles(model: nn.Module) -> dict[nn.Parameter, Role]:
    """The role of each trained parameter, in the model's order. A tied head counts as an embedding.

    A module can name the role of its own matrices in a `parameter_role` attribute.
    """
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    roles: dict[nn.Parameter, Role] = {}
    for name, module in model.named_modules():
        declared: Any = getattr(module, "parameter_role", "head" if name == "head" else "matrix")
        for param in module.parameters(recurse=False):
            if not param.requires_grad:
                continue
            if param.ndim < 2:
                roles[param] = "vector"
            elif param in tables:
                roles[param] = "embedding"
            else:
                roles[param] = declared
    return roles


def parameter_groups(model: nn.Module, by_role: bool = False) -> list[Group]:
    """The matrices, then the vectors. `by_role` gives a group for each role instead, named in its "role".

    Vectors, which are norms and biases, take no weight decay.
    """
    roles = parameter_roles(model)
    groups: list[Group]
    if by_role:
        groups = [{"params": [p for p in roles if roles[p] == role], "role": role} for role in get_args(Role)]
    else:
        groups = [
            {"params": [p for p in roles if roles[p] != "vector"]},
            {"params": [p for p in roles if roles[p] == "vector"]},
        ]
    groups[-1]["weight_decay"] = 0.0
    return [group for group in groups if group["params"]]


def build_optimizer(factory: OptimizerFactory, model: nn.Module) -> torch.optim.Optimizer:
    """An optimizer's class asks for a group for each role with `groups_by_role = True`."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            for param in module.parameters():
                vars(param)["is_stack"] = False  # by its shape, Muon would take it for stacked matrices
    optimizer_class = factory.func if isinstance(factory, partial) else factory
    return factory(parameter_groups(model, getattr(optimizer_class, "groups_by_role", False)))


@dataclass(frozen=True)
class ForRoles:
    """A factory for an optimizer that takes only some roles. AdamW takes the others."""

    factory: OptimizerFactory
    roles: list[Role]
    lr: float
    weight_decay: float

    groups_by_role = True

    def __call__(self, groups: list[Group]) -> torch.optim.Optimizer:
        own = [group for group in groups if group["role"] in self.roles]
        others = [group for group in groups if group["role"] not in self.roles]
        parts = [self.factory(own)] if own else []
        if others:
            parts.append(AdamW(others, self.lr, weight_decay=self.weight_decay))
        return Combined(parts)


def relative_rates(optimizer: torch.optim.Optimizer, lr: float) -> list[float]:
    """Each group's own rate as a multiple of the optimizer's, which the schedule then scales."""
    default = optimizer.defaults.get("lr")
    base_lr = float(default or lr)  # a plugin may keep no default
    group_lrs: list[Any] = [group.get("lr", default) for group in optimizer.param_groups]
    return [1.0 if group_lr == default else float(group_lr) / base_lr for group_lr in group_lrs]
