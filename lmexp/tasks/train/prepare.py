"""`task=prepare`: build the token store, and show what training would see."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmexp.checks import Whole
from lmexp.data.chat.preferences import PreferenceData
from lmexp.data.examples import show_supervision
from lmexp.data.findings import show_by_domain
from lmexp.data.store.overlap import validation_overlap
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tasks.train.data import prepare_data
from lmexp.tasks.train.model import check_source
from lmexp.tracking import console
from lmexp.tracking.metric import Metric

COUNTS = ("documents", "tokens", "supervised_tokens", "dropped", "truncated")
PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}


@dataclass(frozen=True)
class Prepare(Task):
    examples: Whole
    output: str | None = None

    script = "train"
    headline = Metric("tokens", higher_is_better=True)
    needs_model = False
    runtime_keys = ("output",)

    def check(self, job: Job) -> None:
        check_source(job)
        if isinstance(job.data, PreferenceData):
            job.data.use_pairs()

    def run(self, job: Job) -> dict[str, Any]:
        from lmexp.data.cleaning import findings  # and with it numba and scipy

        files = findings.output_files(self.output, job.data) if self.output else None
        data = prepare_data(job)
        corpus = data.corpus
        job.run.start({"data": corpus.fingerprint})

        splits = {}
        for name, split in {"train": corpus.train, "val": corpus.val}.items():
            lengths = np.percentile(np.diff(split.offsets), list(PERCENTILES.values()), method="nearest")
            splits[name] = {
                "documents": len(split),
                "tokens": len(split.tokens),
                **corpus.metadata["counts"][name],
            }
            splits[name]["lengths"] = dict(zip(PERCENTILES, map(int, lengths), strict=True))
        ids, sizes = np.unique(corpus.train.domains[: len(corpus.train)], return_counts=True)
        domains: Counter[str] = Counter()
        for index, size in zip(ids.tolist(), sizes.tolist(), strict=True):
            domains[corpus.domain_name(index)] += size
        removed = corpus.metadata.get("removed", {})
        reasons = corpus.metadata["drop_reasons"]

        console.table(
            "Counts", ["split", *COUNTS], [[name, *map(facts.get, COUNTS)] for name, facts in splits.items()]
        )
        console.table(
            "Lengths in tokens",
            ["split", *PERCENTILES],
            [[name, *facts["lengths"].values()] for name, facts in splits.items()],
        )
        show_by_domain("Training documents by domain", "documents", dict(sorted(domains.items())))
        if removed:
            findings.show_removed(removed, self.examples)
        duplicates = None if "exact" in removed else findings.count_duplicates(job.data)
        if duplicates:
            documents = len(corpus.train) // corpus.train.documents_per_example
            share = sum(duplicates.values()) / (
                documents + sum(each["documents"] for each in removed.values())
            )
            console.say(
                f"\nAbout {share:.1%} of the training documents are duplicates: {duplicates['exact']:,} exact and "
                f"{duplicates['near']:,} near." + (" data.dedup=near removes them." if share else "")
            )
        overlap = validation_overlap(corpus)
        console.say(f"\n{overlap:.1%} of the validation text also occurs in training.")
        if splits["train"]["truncated"]:
            console.say(f"\nTruncated rows were longer than seq_len={job.seq_len}, and lost their ends.")
        show_supervision(corpus, data.tokenizer, self.examples)
        console.say(f"\nToken store: {corpus.folder}")
        if files:
            findings.write_documents(job.data, files)
        extras = {
            "removed": {step: each["documents"] for step, each in removed.items()},
            "removed_tokens": {step: each["tokens"] for step, each in removed.items()},
            "duplicates": duplicates,
            "store": str(corpus.folder),
            "validation": splits["val"],
            "domains": dict(domains),
            "drop_reasons": reasons,
            "validation_overlap": overlap,
        }
        return splits["train"] | extras
