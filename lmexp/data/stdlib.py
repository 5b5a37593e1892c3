"""The data that needs no download: the running Python's own library and documentation."""

import ast
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from lmexp.data.records import Record, Turn
from lmexp.data.source import DataSource
from lmexp.runtime.files import digest, file_digest

PACKAGES = ("asyncio", "collections", "email", "http", "importlib", "json", "logging", "unittest", "urllib")
TOP_LEVEL_GAP = re.compile(r"\n\n+(?=def |class |@)")
MIN_DOCUMENT_CHARS = 600
MAX_ANSWER_CHARS = 240


class StdlibSource(DataSource):
    def __str__(self) -> str:
        return "Python's standard library"

    def content_fingerprint(self) -> str:
        return digest([file_digest(file) for _, file in _modules()], topics)


class StdlibText(StdlibSource):
    """Source code, cut between top-level definitions, and the language reference."""

    def records(self) -> Iterator[Record]:
        for _, file in _modules():
            document = ""
            for definition in TOP_LEVEL_GAP.split(file.read_text(encoding="utf-8")):
                document += definition + "\n\n\n"
                if len(document) >= MIN_DOCUMENT_CHARS:
                    yield Record(document.strip(), "code")
                    document = ""
            if document.strip():
                yield Record(document.strip(), "code")
        for text in dict.fromkeys(topics.values()):
            yield Record(text.strip(), "docs")


class StdlibChat(StdlibSource):
    """Questions about the library's functions, answered from their docstrings and signatures."""

    kind = "chat"

    def records(self) -> Iterator[Record]:
        for module, file in _modules():
            for node in ast.parse(file.read_bytes()).body:
                owner, members = (
                    (node.name, node.body) if isinstance(node, ast.ClassDef) else (module, [node])
                )
                for member in members:
                    if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                        yield from _questions(owner, member)


def _questions(owner: str, function: ast.FunctionDef) -> Iterator[Record]:
    """One question for each function, so that no answer in validation is given away in training."""
    summary = " ".join((ast.get_docstring(function) or "").split("\n\n")[0].split())
    name = f"{owner}.{function.name}"
    if not summary:
        domain = "signature"
        question = f"How is {name} called?"
        answer = f"{function.name}({ast.unparse(function.args)})"
    elif len(name) % 3:  # two thirds of the documented functions
        domain, question, answer = "explain", f"What does {name} do?", summary
    else:
        domain, question, answer = "lookup", f"Which function of {owner} does this? {summary}", name
    if len(summary) + len(answer) <= 2 * MAX_ANSWER_CHARS and len(answer) <= MAX_ANSWER_CHARS:
        yield Record([Turn("user", question), Turn("assistant", answer)], domain)


def _modules() -> list[tuple[str, Path]]:
    root = Path(sysconfig.get_path("stdlib"))
    files = [*root.glob("*.py"), *(file for package in PACKAGES for file in (root / package).glob("*.py"))]
    # Private modules include the one that records how and where this Python was built.
    public = [file for file in sorted(files) if file.stem == "__init__" or not file.stem.startswith("_")]
    names = [".".join(file.relative_to(root).with_suffix("").parts) for file in public]
    return [(name.removesuffix(".__init__"), file) for name, file in zip(names, public, strict=True)]
