"""Which parameters decay."""

from typing import Any

from torch import nn


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Matrices take the optimizer's weight decay; vectors, which are norms and biases, take none."""
    trained = [param for param in model.parameters() if param.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [param for param in trained if param.ndim >= 2]},
        {"params": [param for param in trained if param.ndim < 2], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
