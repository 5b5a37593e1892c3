"""What a job tells of its data: which file became what, and whatever may surprise."""

from typing import Any

from lmexp.data.source import DataSource
from lmexp.data.store.corpus import Corpus
from lmexp.data.store.overlap import validation_overlap
from lmexp.tracking import console

SHOWN_FILES = 4
SHOWN_DOMAINS = 20
WORRYING_OVERLAP = 0.1


def show_findings(source: DataSource, corpus: Corpus) -> None:
    if layout := source.layout():
        console.facts("Files", {use: _listed(names) for use, names in layout.items()})
        console.say()
    for warning, where in corpus.metadata.get("notes", {}).items():
        console.warn(f"{where}: {warning}.")
    for reason, entry in corpus.metadata["drop_reasons"].items():
        console.note(f"Left out {entry['rows']:,} row(s), first {entry['first']}: {reason}.")
    if removed := corpus.metadata.get("removed"):
        steps = ", ".join(f"{entry['documents']:,} by {step}" for step, entry in removed.items())
        console.note(f"Training documents removed: {steps}.")
    if divided := corpus.metadata.get("divided_conversations"):
        console.note(
            f"The chat template rewrites earlier turns, so {divided:,} conversation(s) became several examples."
        )
    if len(corpus.train) and (overlap := validation_overlap(corpus)) >= WORRYING_OVERLAP:
        console.warn(
            f"{overlap:.0%} of the validation text also occurs in training, so its loss is too hopeful. "
            "data.dedup=near removes the training documents that are copies of it."
        )


def show_by_domain(title: str, column: str, values: dict[str, Any]) -> None:
    """result.json has them all."""
    rows = list(values.items())
    if len(rows) > SHOWN_DOMAINS:
        title += f", the highest {SHOWN_DOMAINS} of {len(rows)}; result.json has all"
        rows.sort(key=lambda row: row[1] or 0, reverse=True)
    console.table(title, ["domain", column], rows[:SHOWN_DOMAINS])


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - SHOWN_FILES:,} more" if len(names) > SHOWN_FILES else ""
    return ", ".join(names[:SHOWN_FILES]) + more
