"""From a setting such as `model.mlp` to the module that it names: one of lmexp's, or the user's class."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from lmexp.checks import UserError, first_line, listed
from lmexp.kernels.matmul import Linear
from lmexp.models.layers import GELU, Block, GeGLU, ReLU2, RMSNorm, SwiGLU

Part = str | type[nn.Module]  # a built-in name, "module.Class", or in Python the class itself
MLPS: dict[str, type[nn.Module]] = {"swiglu": SwiGLU, "geglu": GeGLU, "relu2": ReLU2, "gelu": GELU}
PART_KEYS = ("mlp", "attention", "norm")
PER_LAYER_KEYS = ("mlp", "attention", "windows")  # their values may be patterns


def per_layer(pattern: Any, num_layers: int) -> list[Any]:
    """One value for each layer, from a single value or from a list that is repeated over the layers."""
    values = listed(pattern) or [None]
    return [values[layer % len(values)] for layer in range(num_layers)]


def build_mlp(part: Part | None, dim: int, hidden_dim: int, bias: bool = False) -> nn.Module:
    options = {"bias": True} if bias else {}
    mlp = build_part("mlp", find_class("mlp", part or SwiGLU, MLPS), dim, hidden_dim, **options)
    for layer in mlp.modules():
        if isinstance(layer, nn.Linear) and layer.out_features == dim != layer.in_features:
            vars(layer)["writes_to_residual"] = True  # whatever the user calls it
    return mlp


def norm_factory(part: Part | None, eps: float, default: type[nn.Module] = RMSNorm) -> partial[nn.Module]:
    """Builds a norm from its width. The class is given `eps` if it has such an argument."""
    norm_class = find_class("norm", part or default)
    options = {"eps": eps} if "eps" in inspect.signature(norm_class).parameters else {}
    return partial(build_part, "norm", norm_class, **options)


def build_part(key: str, part_class: type[nn.Module], *sizes: int, **options: Any) -> nn.Module:
    if is_builtin(part_class):
        return part_class(*sizes, **options)
    try:
        inspect.signature(part_class).bind(*sizes, **options)
    except TypeError as error:
        arguments = ", ".join([*map(str, sizes), *(f"{name}=…" for name in options)])
        raise UserError(
            f"model.{key} is built as {part_class.__name__}({arguments}), which its constructor does not take "
            f"({error}). Give it those arguments, and defaults for any others."
        ) from None
    part = part_class(*sizes, **options)
    for layer in part.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear  # the same layer, with lmexp's choice of matmul
    return part


def find_class(
    key: str, part: Part, built_in: Mapping[str, type[nn.Module]] | None = None
) -> type[nn.Module]:
    """Looks only in modules that are imported already, since the name may come from a stranger's config.json."""
    found: Any = part
    if isinstance(part, str):
        if built_in and part in built_in:
            return built_in[part]
        module, _, name = part.rpartition(".")
        if not module:
            choices = "".join(f"{each}, " for each in built_in or ())
            raise UserError(
                f"model.{key}={part} is not valid. Choose from: {choices}a class as module.Class."
            )
        if module not in sys.modules:
            raise UserError(
                f"The model's {key} is {part}, and loading imports nothing. "
                f"Add 'plugins=[{module}]', or in Python import {module} first."
            )
        found = vars(sys.modules[module]).get(name)  # getattr could make a lazy package import more
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"model.{key}={part} is no subclass of torch.nn.Module. Check the class's name.")
    return found


def import_parts(arguments: Mapping[str, Any]) -> None:
    """Imports the modules that a new model's settings name. Never call it with those of a saved model."""
    for key in PART_KEYS:
        for part in listed(arguments.get(key)):
            module = part.rpartition(".")[0] if isinstance(part, str) else ""
            if not module:
                continue
            try:
                importlib.import_module(module)
            except (ModuleNotFoundError, TypeError) as error:  # the second is for a relative name
                raise UserError(
                    f"model.{key}={part}: {first_line(error)}. Name a class as module.Class, "
                    "where the module is in the working folder or on PYTHONPATH."
                ) from None


def as_setting(part: Any) -> Any:
    """As config.json has it: a class is given by its name."""
    if isinstance(part, list):
        return [as_setting(each) for each in part]
    return f"{part.__module__}.{part.__qualname__}" if isinstance(part, type) else part


def is_builtin(part_class: type) -> bool:
    return part_class.__module__.startswith("lmexp.")


def parts_of(model: Any) -> list[tuple[str, nn.Module]]:
    """Each part after its key, from the modules that the model has now. Empty if its blocks are not lmexp's."""
    parts = []
    for block in model.blocks:
        if isinstance(block, Block):
            parts += [("attention", block.attention), ("mlp", block.mlp)]
            parts += [("norm", block.attention_norm), ("norm", block.mlp_norm)]
    if parts and hasattr(model, "norm"):
        parts.append(("norm", model.norm))
    return parts


def part_classes(model: nn.Module) -> frozenset[type]:
    """A fast path compares these with the classes that it knows."""
    return frozenset(type(part) for _, part in parts_of(model))


def has_user_parts(model: nn.Module) -> bool:
    return not all(map(is_builtin, part_classes(model)))


def reset_user_parts(model: nn.Module) -> None:
    """Lets a part change the weights that lmexp has drawn for it."""
    for _, part in parts_of(model):
        if reset := getattr(part, "reset_parameters", None):
            reset()


@torch.no_grad()
def check_outputs(model: Any) -> None:
    """Tries each of the user's classes once, in a model without weights. A wrong shape could be broadcast unnoticed."""
    one_of_each = {(key, type(part)): part for key, part in parts_of(model)}
    for (key, part_class), part in one_of_each.items():
        if key == "attention" or is_builtin(part_class):
            continue
        for param in part.parameters():
            param.fill_(0.01)
        x = torch.ones(3, model.embedding.embedding_dim)
        output = part(x)
        if not torch.is_tensor(output) or output.shape != x.shape:
            raise UserError(
                f"model.{key}: {part_class.__name__}.forward should return one tensor of its input's shape, "
                "(tokens, dim). To add a loss, call lmexp.add_loss in it."
            )
