"""What `task=prepare` tells of cleaning, and the documents that it writes out."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lmexp.checks import UserError, listed
from lmexp.data.cleaning.cleaner import REMOVED, SourceCleaner
from lmexp.data.cleaning.settings import Cleaning
from lmexp.data.mixture import text_sources
from lmexp.data.records import Record
from lmexp.data.source import DataSource
from lmexp.runtime.files import rename, stage_of, to_json
from lmexp.tracking import console
from lmexp.tracking.commands import short_path


def show_removed(removed: dict[str, Any], examples: int) -> None:
    rows = [[step, each["documents"], each["tokens"]] for step, each in removed.items()]
    console.table("Removed from training", ["step", "documents", "tokens"], rows)
    for step, each in removed.items():
        for example in each["examples"][:examples]:
            console.say(f"\nRemoved by {step}, from {example['where']}:", "bold")
            console.say("  " + example["text"].replace("\n", "↵"))
            if original := example.get("original"):
                console.say(f"  It copies this, from {original['where']}:", "bold")
                console.say("  " + original["text"].replace("\n", "↵"))


def count_duplicates(data: DataSource) -> dict[str, int] | None:
    """The training documents that dedup=near would remove from the uncleaned data. None for a token store."""
    cleaning, sources = Cleaning(dedup="near"), text_sources(data)
    if not sources:
        return None
    cleaner = SourceCleaner(dict.fromkeys(sources, cleaning))
    return {
        step: sum(int((cleaner.fates(source) == REMOVED + index).sum()) for source in sources)
        for index, step in enumerate(cleaning.steps)
    }


def output_files(path: str, data: DataSource) -> dict[str, Path]:
    """By split. It refuses a path that would cost the user a file."""
    train = Path(path).expanduser().absolute()
    files = {"train": train, "val": train.with_suffix(".validation.jsonl")}
    if train.suffix != ".jsonl" or train.is_dir():
        raise UserError(f"task.output: {path} should be a file that ends in .jsonl.")
    sources = text_sources(data)
    if not sources:
        raise UserError(f"task.output: {data} is a token store, which has no documents to write. Drop it.")
    for source in sources:
        for path_of_data in listed(getattr(source, "path", None)):
            if (
                train.resolve().is_relative_to(Path(path_of_data).expanduser().resolve())
                and not train.exists()
            ):
                raise UserError(
                    f"task.output lies in {path_of_data}, so the next run would read it as data. Name another folder."
                )
        excluded = source._cleaning.excluded_files if source._cleaning else []
        for read in *getattr(source, "files", ()), *getattr(source, "val_files", ()), *excluded:
            if any(file.exists() and file.samefile(read) for file in files.values()):
                raise UserError(
                    f"task.output would replace {read}, which is part of the data. Name another file."
                )
    return files


def write_documents(data: DataSource, files: dict[str, Path]) -> None:
    """The training documents that were kept, and beside them the validation documents."""
    files["train"].parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        opened = {
            split: stack.enter_context(stage_of(file).open("w", encoding="utf-8", newline="\n"))
            for split, file in files.items()
        }
        for source in text_sources(data):
            for split, item in source._cleaned(None, {}):
                if isinstance(item, Record):
                    opened[split].write(to_json(item.as_row()) + "\n")
    for file in files.values():
        rename(stage_of(file), file)
    train, val = (short_path(file) for file in files.values())
    console.say(
        f"\nThe kept documents are in {train}. To validate as this run does, give data.val_path={val} with them."
    )
