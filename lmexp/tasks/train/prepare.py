"""`task=prepare`: build the token store, and show what training would see."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lmexp.checks import Whole
from lmexp.data.chat.preferences import PreferenceData
from lmexp.data.examples import show_supervision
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

    script = "train"
    headline = Metric("tokens", higher_is_better=True)
    needs_model = False

    def check(self, job: Job) -> None:
        check_source(job)
        if isinstance(job.data, PreferenceData):
            job.data.use_pairs()

    def run(self, job: Job) -> dict[str, Any]:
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
        domains = {corpus.domain_name(int(index)): int(size) for index, size in zip(ids, sizes, strict=True)}
        reasons = corpus.metadata["drop_reasons"]

        console.table(
            "Counts", ["split", *COUNTS], [[name, *map(facts.get, COUNTS)] for name, facts in splits.items()]
        )
        console.table(
            "Lengths in tokens",
            ["split", *PERCENTILES],
            [[name, *facts["lengths"].values()] for name, facts in splits.items()],
        )
        console.table("Training documents by domain", ["domain", "documents"], sorted(domains.items()))
        overlap = validation_overlap(corpus)
        console.say(f"\n{overlap:.1%} of the validation text also occurs in training.")
        if splits["train"]["truncated"]:
            console.say(f"\nTruncated rows were longer than seq_len={job.seq_len}, and lost their ends.")
        show_supervision(corpus, data.tokenizer, self.examples)
        console.say(f"\nToken store: {corpus.folder}")
        extras = {
            "store": str(corpus.folder),
            "validation": splits["val"],
            "domains": domains,
            "drop_reasons": reasons,
            "validation_overlap": overlap,
        }
        return splits["train"] | extras
