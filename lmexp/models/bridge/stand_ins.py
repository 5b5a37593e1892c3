"""Modules that take a layer's place in transformers' model for one pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class StandIn(nn.Module):
    """Has the attributes of its layer, since transformers' code sometimes reads them."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self)["layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


class GivenEmbeddings(StandIn):
    """Gives lmexp's embeddings to a model that is called with token ids, which some need for other tables."""

    def __init__(self, layer: nn.Module, embedded: Tensor) -> None:
        super().__init__(layer)
        self.embedded = embedded
        if not hasattr(layer, "weight"):  # it is quantized or has an adapter
            self.weight = embedded.new_empty(0)  # some models ask for its device or dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self.embedded.view(*tokens.shape, -1)


class WatchedLinear(StandIn):
    """Records how the model uses a linear layer, which decides whether another layer can replace it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.is_called = False
        self.is_weight_read = False
        self.is_linear = True  # some routers subclass nn.Linear, and return the experts that they choose

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            self.is_weight_read = True
        return super().__getattr__(name)

    def forward(self, *args: Any, **options: Any) -> Any:
        self.is_called = True
        output = self.layer(*args, **options)
        if isinstance(self.layer, nn.Linear):
            self.is_linear &= _is_linear_map(self.layer, args, output)
        return output


def _is_linear_map(layer: nn.Linear, args: tuple[Any, ...], output: Any) -> bool:
    if len(args) != 1 or not isinstance(output, Tensor):
        return False
    expected = F.linear(args[0].to(layer.weight.dtype), layer.weight, layer.bias).to(output.dtype)
    return output.shape == expected.shape and bool(torch.dist(output, expected) <= 0.02 * expected.norm())


@contextmanager
def standing_in(model: nn.Module, stand_ins: Mapping[str, StandIn]) -> Iterator[None]:
    """Within the block, each of the `stand_ins` is the model's submodule of that name."""
    try:
        for name, stand_in in stand_ins.items():
            model.set_submodule(name, stand_in)
        yield
    finally:
        for name, stand_in in stand_ins.items():
            model.set_submodule(name, stand_in.layer)
