"""`task.output`: generated answers as JSON Lines, written in order as they come, and continued after a kill."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from lmexp.checks import UserError
from lmexp.data.chat.messages import REASONING_FIELDS
from lmexp.data.chat.source import PARTS
from lmexp.data.readers.fields import field_name, is_filled
from lmexp.data.readers.prompts import ANSWER_FIELDS, Prompt
from lmexp.runtime.files import as_json_values, check_format, read_json, to_json, write_json

FORMAT_VERSION = 1  # of the record beside the file
ANSWER_KEYS = ("completion", "reasoning_content", "sample", "finish_reason")
# Under these names, task=sft would take a column of the user's for a part of the new answer.
CLASHING = {*ANSWER_KEYS, *ANSWER_FIELDS, *REASONING_FIELDS}

Row = dict[str, Any]


def prompt_columns(prompt: Prompt, system: str | None) -> Row:
    """The user's row, in the form in which task=sft reads the prompt that the model got."""
    row: Row = {}
    given = {field_name(name) for name, value in prompt.columns.items() if is_filled(value)}
    unused_prompts = [name for name in PARTS["prompt"] if name in given][1:]
    for name, value in prompt.columns.items():
        known = field_name(name)
        if known in ANSWER_FIELDS and (value is prompt.reference or not is_filled(value)):
            continue
        if prompt.messages and known in (*PARTS["messages"], *PARTS["prompt"], "history"):
            continue
        clashes = known in (*CLASHING, *PARTS["messages"], *unused_prompts)
        row[f"original_{name}" if clashes else name] = value
    filled = {field_name(name) for name, value in row.items() if is_filled(value)}
    if prompt.messages:
        row["prompt"] = prompt.messages
    elif filled.isdisjoint(PARTS["prompt"]):
        # task=sft adds a row's context to its prompt, as it was added here.
        own = next((value for name, value in row.items() if field_name(name) == "text"), prompt.text)
        row = {name: value for name, value in row.items() if field_name(name) != "prompt"} | {"prompt": own}
    if system and not prompt.system:
        row = {name: value for name, value in row.items() if field_name(name) != "system"} | {
            "system": system
        }
    if prompt.reference is not None:
        row["reference"] = prompt.reference
    return as_json_values(row)


class AnswerFile:
    """A hidden record beside it has the settings that wrote it. The file itself says how far they got."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        if self.path.suffix.lower() != ".jsonl" or self.path.is_dir():
            raise UserError(f"task.output: {path} should be a file that ends in .jsonl.")
        self._record = self.path.with_name(f".{self.path.name}.json")
        self._file: BinaryIO
        self.rows = self.done = 0  # that the file has; and the answers that lie behind, kept or not

    @contextmanager
    def opened(self, settings: dict[str, Any], asked: Sequence[tuple[Row, int]]) -> Iterator[None]:
        """`asked` has each answer's prompt columns and sample. Nothing changes if the file is refused."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._record.with_suffix(".lock")).acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another job is writing {self.path}. Wait for it, or name another file."
            ) from None
        with lock:
            whole_bytes = 0
            if self.path.exists() and self.path.stat().st_size:
                self._check_settings(settings)
                whole_bytes = self._read_progress(asked)
            write_json(self._record, {"format_version": FORMAT_VERSION, "settings": settings})
            with self.path.open("ab") as self._file:
                self._file.truncate(whole_bytes)  # a kill can cut the last line short
                yield

    def write(self, row: Row) -> None:
        self._file.write((to_json(row) + "\n").encode())
        self._file.flush()
        self.rows += 1

    def _check_settings(self, settings: dict[str, Any]) -> None:
        if not self._record.exists():
            raise UserError(f"task.output: {self.path} exists, and no such job began it. Name another file.")
        record = read_json(self._record)
        check_format(self._record, record.get("format_version"), FORMAT_VERSION)
        before = record.get("settings", {})
        if changed := [key for key in before | settings if before.get(key) != settings.get(key)]:
            raise UserError(
                f"task.output: {self.path} was begun with another {', '.join(changed)}. Name another file."
            )

    def _read_progress(self, asked: Sequence[tuple[Row, int]]) -> int:
        """Goes to the answer after the file's last one. Returns the size of its whole lines."""
        size = 0
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    row = json.loads(line)
                    columns = {name: value for name, value in row.items() if name not in ANSWER_KEYS}
                    self.done = asked.index((columns, row["sample"]), self.done) + 1
                except (ValueError, KeyError, AttributeError):
                    raise UserError(
                        f"{self.path}, line {number}: it is no answer to these prompts in their order, so the file "
                        "cannot be continued. Name another task.output."
                    ) from None
                size, self.rows = size + len(line), number
        return size
