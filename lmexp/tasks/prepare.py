"""`task=prepare`: build the token store, and show what training would see."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lmexp.checks import UserError, Whole
from lmexp.data.examples import show_supervision
from lmexp.tasks.summaries import why_empty
from lmexp.tasks.train_job import TrainJob
from lmexp.tracking import console

COUNTS = ("documents", "tokens", "supervised_tokens", "dropped", "truncated")
PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}


@dataclass(frozen=True)
class Prepare:
    examples: Whole

    script: ClassVar = "train"
    headline: ClassVar = "tokens"

    def __call__(self, job: TrainJob) -> dict[str, Any]:
        data = job.prepare()
        corpus = data.corpus
        if not len(corpus.train) or not len(corpus.val):
            raise UserError(why_empty(corpus, str(job.data)))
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
        if reasons:
            console.table(
                "Dropped",
                ["reason", "rows", "first"],
                [[why, *entry.values()] for why, entry in reasons.items()],
            )
        if splits["train"]["truncated"]:
            console.say(f"\nTruncated rows were longer than seq_len={data.seq_len}, and lost their ends.")
        show_supervision(corpus, data.tokenizer, self.examples)
        console.say(f"\nToken store: {corpus.folder}")
        extras = {
            "store": str(corpus.folder),
            "validation": splits["val"],
            "domains": domains,
            "drop_reasons": reasons,
        }
        return job.run.finish(splits["train"] | extras)
