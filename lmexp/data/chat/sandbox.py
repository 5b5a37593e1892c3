"""Jinja as transformers sets it up for chat templates, with limits on time and size."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import datetime
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmexp.checks import UserError

MAX_SECONDS = 3  # of the processor, for one conversation
MAX_CHARS = 64_000_000
MAX_EXPONENT_BITS = 4096
GENERATION_MARKER = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
PADDING_FILTERS = ("center", "indent", "batch", "slice", "tojson")  # a number in their arguments sets a size
# Templates that print today's date would give other tokens tomorrow.
TEMPLATE_DATE = datetime(2025, 1, 1)


class _Clock(threading.local):
    """Of the rendering that this thread is in."""

    steps = 0
    started = 0.0


_clock = _Clock()


class Sandbox(ImmutableSandboxedEnvironment):
    """One compiled template."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters |= {"tojson": _to_json, "_timed": self._timed, "_bounded": _bounded}
        self.filters |= {name: _with_small_numbers(self.filters[name]) for name in PADDING_FILTERS}
        self.globals.update(variables, raise_exception=_refuse, strftime_now=TEMPLATE_DATE.strftime)

        source = GENERATION_MARKER.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source)
        try:
            tree = self.parse(source)
            self.names = _names_in(tree)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None)
            for assignment in list(tree.find_all(nodes.Assign)):
                assignment.node = nodes.Filter(assignment.node, "_bounded", [], [], None, None)
            tree.set_lineno(1).set_environment(self)
            self._template = self.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has an error in line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise _past_limit("is nested too deeply") from None
        self._template.globals = dict(self._template.globals)  # Jinja copies its ChainMap slowly, each time

    def render(self, variables: dict[str, Any]) -> str:
        _clock.steps = 0
        try:
            return self._template.render(variables)
        except RecursionError:
            raise _past_limit("calls itself without end") from None
        except (MemoryError, OverflowError):
            raise _past_limit("makes a value that is too large") from None

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`message.role` directly. The base class gets there by way of an exception."""
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        _check_numbers(args)
        return super().call(context, function, *map(_bounded, args), **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_EXPONENT_BITS:
                raise OverflowError
        for sequence, count in (left, right), (right, left):
            if isinstance(sequence, Sized) and isinstance(count, int):
                _check_size(len(sequence) * count)
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > MAX_CHARS:
                _check_size(size)
        return "".join(kept)

    def _timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        """The clock is slow to read, and most conversations end before its first reading."""
        _clock.steps += 1
        if _clock.steps == 64:
            _clock.started = time.thread_time()
        elif _clock.steps % 64 == 0 and time.thread_time() - _clock.started > MAX_SECONDS:
            raise _past_limit(f"runs for longer than the limit of {MAX_SECONDS} seconds")


def _names_in(tree: nodes.Template) -> set[Any]:
    """Every name by which the template could read a variable or a field: `x`, `message.x` or `message["x"]`."""
    variables = {node.name for node in tree.find_all(nodes.Name)}
    attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
    return variables | attributes | {node.value for node in tree.find_all(nodes.Const)}


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _with_small_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(value: Any, *args: Any, **kwargs: Any) -> Any:
        _check_numbers((*args, *kwargs.values()))
        return function(value, *args, **kwargs)

    return checked


def _check_numbers(arguments: Iterable[Any]) -> None:
    for argument in arguments:
        if isinstance(argument, int):
            _check_size(argument)


def _check_size(size: int) -> None:
    if size > MAX_CHARS:
        raise _past_limit(f"makes more than the limit of {MAX_CHARS:,} characters")


def _past_limit(fault: str) -> UserError:
    return UserError(f"The chat template {fault}. Correct it, or name another with tokenizer.chat_template.")


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _refuse(message: str) -> Any:
    raise jinja2.TemplateError(message)
