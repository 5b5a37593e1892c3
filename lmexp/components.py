"""From a config node to a component, with each value checked against the constructor's annotation."""

import inspect
import typing
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from lmexp.checks import UserError, suggestion

T = TypeVar("T")
LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    node = config.get(key)
    if not isinstance(node, dict):
        raise UserError(
            f"{key} is a group of settings, and cannot be removed or given one value. Set {key}.<name>=…."
        )
    return node


def components_in(node: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each `_target_` in a config, after the prefix that its keys have, such as "data."."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    if "_target_" in node:
        yield prefix, str(node["_target_"])
    for name, child in node.items():
        yield from components_in(child, f"{prefix}{name}.")


def targets_in(node: Any) -> list[str]:
    return [target for _, target in components_in(node)]


def build(node: Any, key: str) -> Any:
    """An instance of the node's `_target_`."""
    return _call(factory(node, key), f"{key}.")


def build_settings(kind: Callable[..., T], config: dict[str, Any], key: str) -> T:
    """An instance of `kind`, from a section that has no `_target_`."""
    return _call(bind(kind, section(config, key), f"{key}."), f"{key}.")


def target_of(node: Any, key: str) -> Any:
    """The class or function that the node names."""
    has_target = isinstance(node, dict) and "_target_" in node
    return factory({"_target_": node["_target_"]} if has_target else node, key).func


def factory(node: Any, key: str) -> partial[Any]:
    """The node's `_target_` with its arguments bound."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise UserError(
            f"{key} needs a _target_. Choose an option with {key}=…, or add one to your YAML file."
        )
    try:
        # The values are bound apart, or Hydra would interpolate a user's text a second time.
        target = instantiate({"_target_": node["_target_"], "_partial_": True}).func
        values = {name: value for name, value in node.items() if not name.startswith("_")}
        for name, value in values.items():
            if isinstance(value, dict) and "_target_" in value:
                values[name] = instantiate(value, _convert_="all")
    except InstantiationException as error:
        cause = str(error.__cause__ or error).strip().splitlines()
        raise UserError(
            f"{key}._target_: {node['_target_']} cannot be built ({' '.join(cause[:2])})"
        ) from None
    return bind(target, values, f"{key}.")


def bind(target: Callable[..., Any], values: dict[str, Any], prefix: str = "") -> partial[Any]:
    parameters, hints = inspect.signature(_function_of(target)).parameters, _hints_of(target)
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in values:
        if name not in parameters and not open_ended:
            known = [prefix + parameter for parameter in parameters]
            raise UserError(f"{prefix}{name} is not a setting.{suggestion(prefix + name, known)}")
    checked = {name: _checked(value, hints.get(name, Any), prefix + name) for name, value in values.items()}
    return partial(target, **checked)


def as_declared(target: Callable[..., Any], name: str, value: Any) -> Any:
    """The value as `target` would get it, so that a float which was written as 1 becomes 1.0."""
    return _checked(value, _hints_of(target).get(name, Any), name)


def _function_of(target: Callable[..., Any]) -> Callable[..., Any]:
    return target.__init__ if inspect.isclass(target) else target


def _hints_of(target: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(_function_of(target), include_extras=True)
    except NameError:  # a plugin's annotations may name what only its type checker imports
        return {}


def _call(bound: partial[T], prefix: str) -> T:
    for name, parameter in inspect.signature(bound).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic:
            raise UserError(f"{prefix}{name} is missing. Give it a value.")
    return bound()


def _checked(value: Any, hint: Any, key: str) -> Any:
    try:
        # In a tuple, because a dataclass on its own accepts no config.
        return TypeAdapter(tuple[hint], config=LENIENT).validate_python((value,))[0]
    except PydanticUserError:
        return value
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f" ({part})" for part in problem["loc"][2:] if isinstance(part, str))
        raise UserError(
            f"{key}={value} is not valid{place}: {problem['msg'].replace('Input', 'it', 1)}."
        ) from None
