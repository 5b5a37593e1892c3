"""Fingerprints of the user's own components: the Python files that they run, and the files that they read."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import pickle
import pkgutil
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from lmexp.checks import UserError, listed
from lmexp.runtime.files import content_digest, digest
from lmexp.tracking.keys import KeyRoles

# Upgrading these changes no experiment, as far as a run's identity goes.
TRUSTED_PACKAGES = {"lmexp", "torch", *sys.stdlib_module_names}

# Each file as it was when this process first ran it. A module that is loaded again has a new spec.
_first_seen: dict[str, tuple[ModuleSpec, str]] = {}
_on_disk: dict[str, str] = {}  # each file as it was when it was last fingerprinted


def import_plugins(config: dict[str, Any]) -> None:
    for module in names_in(config.get("plugins")):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UserError(
                f"plugins: {error}. Give module names, found from {Path.cwd()} or PYTHONPATH."
            ) from None


def names_in(setting: Any) -> list[str]:
    """An empty name, as from `plugins=$UNSET`, names nothing."""
    return [str(each) for each in listed(setting) if each]


def code_fingerprints(names: Iterable[str]) -> dict[str, str]:
    """By file: of the modules that hold these classes or functions, and of the user's modules that those import."""
    fingerprints = {}
    waiting = []
    for name in names:
        if name.partition(".")[0] in TRUSTED_PACKAGES:
            continue
        with suppress(ImportError, AttributeError, ValueError):  # whoever uses it says what is wrong
            item = pkgutil.resolve_name(name)
            if name.startswith("__main__"):
                fingerprints[name] = digest(_definition(item))
            else:
                waiting += _with_parents(name.replace(":", "."))

    named_modules, seen = set(waiting), set()
    while waiting:
        name = waiting.pop()
        spec = None if name in seen else _find_source(name)
        seen.add(name)
        if spec is None or (_is_installed(spec) and name not in named_modules):
            continue
        source = importlib.util.decode_source(Path(str(spec.origin)).read_bytes())
        file = name.replace(".", "/") + ("/__init__.py" if spec.submodule_search_locations else ".py")
        fingerprints[file] = _as_loaded(name, file, digest(source))
        waiting += [module for imported in _imports(source, spec) for module in _with_parents(imported)]
    return dict(sorted(fingerprints.items()))


def edited_since_import(code: dict[str, str]) -> list[str]:
    """The files among these whose text was no longer the one that Python runs, when they were fingerprinted."""
    return [file for file in code if _on_disk.get(file, code[file]) != code[file]]


def component_fingerprint(component: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Of a user's object that was built with these arguments: its code, its settings and its files."""
    kind = type(component)
    if kind.__module__.partition(".")[0] == "lmexp":
        return None
    roles = KeyRoles.declared_by(kind)
    names = list(inspect.signature(kind.__init__).parameters)[1:]
    settings = {}
    for position, value in enumerate(args):
        settings[names[position] if position < len(names) else f"argument {position}"] = value
    settings |= kwargs
    for key, value in list(settings.items()):
        if key in roles.file_keys:
            settings[key] = files_fingerprint(key, value)
        elif key in roles.runtime_keys:
            del settings[key]
    try:
        values = hashlib.sha256(pickle.dumps(sorted(settings.items()))).hexdigest()
    except (pickle.PicklingError, AttributeError, TypeError):  # as for a lambda, which nothing identifies
        values = secrets.token_hex()
    owners = [kind, *(each if inspect.isroutine(each) else type(each) for each in settings.values())]
    return digest(values, code_fingerprints(f"{owner.__module__}.{owner.__qualname__}" for owner in owners))


def files_fingerprint(key: str, paths: Any) -> str:
    """Of what one of a component's `file_keys` names."""
    files = [Path(path).expanduser() for path in names_in(paths)]
    for file in files:
        if not os.path.exists(file):  # noqa: PTH110  (Path.exists raises for a name that is too long)
            raise UserError(f"{key}: there is no file {str(file)[-200:]}. Check the path.")
    return digest([content_digest(file) for file in files])


def _with_parents(name: str) -> list[str]:
    """Importing a.b.c runs a and a.b too. The last part may be a class, which no file is found for."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _find_source(name: str) -> ModuleSpec | None:
    """The module's spec if it is a Python file, found without running any of it."""
    top, *rest = name.split(".")
    if top in TRUSTED_PACKAGES or top in ("", "__main__"):
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a module that was made in memory
        return None
    for part in rest:
        places = spec.submodule_search_locations if spec else None
        spec = PathFinder.find_spec(part, list(places)) if places else None
    if spec is None or not str(spec.origin).endswith(".py") or not Path(str(spec.origin)).is_file():
        return None
    return importlib.util.spec_from_file_location(name, spec.origin)


def _is_installed(spec: ModuleSpec) -> bool:
    """A library, unlike a package that is installed for editing. It counts only where the config names it."""
    return bool({"site-packages", "dist-packages"} & set(Path(str(spec.origin)).parts))


def _imports(source: str, spec: ModuleSpec) -> Iterator[str]:
    """Every module that the source may import, inside functions too."""
    with suppress(SyntaxError, ImportError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                yield from (f"{base}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                yield from (str(name.value) for name in node.args[:1] if isinstance(name, ast.Constant))


def _as_loaded(name: str, file: str, on_disk: str) -> str:
    """Python does not read an edited module again, so what runs is the file as it first was."""
    _on_disk[file] = on_disk
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return on_disk
    if name not in _first_seen or _first_seen[name][0] is not spec:
        _first_seen[name] = spec, on_disk
    return _first_seen[name][1]


def _definition(item: Any) -> list[str]:
    """The source of a function, or of a class's methods, in a notebook or in the running script."""
    owners = [each for each in getattr(item, "__mro__", ()) if each.__module__ == "__main__"]
    members = [member for owner in owners for member in vars(owner).values()] or [item]
    sources = []
    for member in filter(inspect.isfunction, members):
        with suppress(OSError):  # typed at Python's own prompt
            sources.append(inspect.getsource(member))
    return sources


def import_function(name: str, key: str, built_in: Iterable[str]) -> Callable[..., Any]:
    """The user's function, from a name such as `my_module.my_scorer`. `built_in` are the key's other values."""
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{key}: {name} cannot be imported ({error}). Write module.function, or one of {', '.join(built_in)}."
        ) from None
    if not callable(function):
        raise UserError(f"{key}: {name} should be a function.")
    return function
