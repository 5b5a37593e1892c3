"""The files and commands on a page of the manual."""

import re
import shlex
from pathlib import Path


def write_files_of(page):
    """Each block under a line that is only a file's name goes into the working folder. Gives the names."""
    files = re.findall(r"^`([\w/.]+)`\n\n```\w+\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    for name, content in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")
    return [name for name, _ in files]


def commands_of(page):
    """The words of each line of its `sh` blocks."""
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    return [shlex.split(line.removeprefix("lmexp-")) for block in blocks for line in block.splitlines()]
