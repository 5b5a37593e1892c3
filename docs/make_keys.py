"""Write docs/keys.md from the files in conf/ and their comments: python docs/make_keys.py"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
SCRIPTS = ("common", "train", "evaluate", "quantize")
GROUPS = (
    "task",
    "model",
    "size",
    "optimizer",
    "adapter",
    "data",
    "hardware",
    "search",
    "quant",
    "experiment",
)
GLOBAL = "# @package _global_"
# These connect a file to the code and to other files, and nobody sets them.
WIRING = ("defaults", "_target_", "_partial_", "type")
INTRODUCTION = """\
# Keys

A setting is `key=value`, and `group=option` sets several at once. Options, also those that a script starts with,
outrank the script's defaults: `lr` comes from the optimizer and the size. `--cfg job --resolve` prints the values
that a command would use, and `--help` lists each script's tasks. `objective=` takes [one of your own](extending.md).

`python docs/make_keys.py` writes this page from the files in `conf/`."""


@dataclass
class Key:
    name: str
    value: str
    meaning: str


def keys_under(node: yaml.MappingNode, prefix: str, lines: list[str]) -> Iterator[Key]:
    for name, value in node.value:
        if name.value in WIRING:
            continue
        if isinstance(value, yaml.MappingNode) and not value.flow_style:
            yield from keys_under(value, f"{prefix}{name.value}.", lines)
        else:
            written, _, comment = lines[name.start_mark.line].partition(": ")[2].partition(" # ")
            yield Key(prefix + name.value, written, comment)


def read(file: Path) -> tuple[str, list[Key]]:
    """The comment at the top of a file, and its keys."""
    text = file.read_text(encoding="utf-8")
    lines = text.splitlines()
    heading = takewhile(lambda line: line.startswith("#"), lines)
    summary = " ".join(line.removeprefix("# ") for line in heading if line != GLOBAL)
    prefix = "" if GLOBAL in lines or file.stem in SCRIPTS else f"{file.parent.name}."
    return summary, list(keys_under(yaml.compose(text), prefix, lines))


def options_chosen_in(file: Path) -> list[str]:
    """Those of its `defaults` list."""
    entries = yaml.safe_load(file.read_text(encoding="utf-8")).get("defaults", [])
    chosen = [pair for entry in entries if isinstance(entry, dict) for pair in entry.items()]
    named = [(group.removeprefix("override /"), option) for group, option in chosen]
    return [f"`{group}={option}`" for group, option in named if option and group in GROUPS]


def table(header: str, rows: list[list[str]]) -> str:
    lines = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def row(key: Key) -> list[str]:
    return [f"`{key.name}`", f"`{key.value}`", key.meaning]


def is_new_value(key: Key, group: str) -> bool:
    """Whether an option gives a value of its own to a key that is explained elsewhere."""
    is_unset = key.value == "null" and group != "task"  # a task has only the keys that it lists
    return not (key.meaning or is_unset or key.value.startswith("${"))


def script_section(name: str) -> str:
    file = ROOT / f"conf/{name}.yaml"
    _, keys = read(file)
    start = f"It starts with {' '.join(chosen)}.\n\n" if (chosen := options_chosen_in(file)) else ""
    title = "Every script" if name == "common" else f"{name}.py"
    return f"## {title}\n\n{start}" + table(
        "key, default, meaning", [row(key) for key in keys if key.meaning]
    )


def group_section(group: str) -> str:
    options, explained = [], []
    for file in sorted(ROOT.glob(f"conf/{group}/*.yaml")):
        summary, keys = read(file)
        own = [f"`{key.name}={key.value}`" for key in keys if is_new_value(key, group)]
        values = " ".join([*options_chosen_in(file), *own])
        linked = re.sub(r"docs/([\w-]+)\.md", r"[\1](\1.md)", summary)
        options.append([f"`{file.stem}`", f"{linked} Sets {values}" if values else linked])
        explained += [[f"`{file.stem}`", *row(key)] for key in keys if key.meaning]
    parts = [f"## {group}=", table("option, what it is", options)]
    if explained:
        parts.append(table("option, key, default, meaning", explained))
    return "\n\n".join(parts)


def page() -> str:
    return "\n\n".join([INTRODUCTION, *map(script_section, SCRIPTS), *map(group_section, GROUPS)]) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/keys.md").write_text(page(), encoding="utf-8")
