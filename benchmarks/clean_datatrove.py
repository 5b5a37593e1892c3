"""datatrove's side of clean.py, which runs this with the Python of an environment that has datatrove.

It takes a folder of JSON Lines files, a folder to work in, `spacy` or `split` for the words, and lmexp's filters.
"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import (
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import WhitespaceTokenizer


class Split(WhitespaceTokenizer):
    """The fastest way to find words. datatrove's own ways all go through spaCy."""

    def word_tokenize(self, text):
        return text.split()


if __name__ == "__main__":
    source, work, words, *filters = sys.argv[1:]
    language = "en" if words == "spacy" else Split()
    cores = os.cpu_count()
    # Only the rules that lmexp has.
    repetition = GopherRepetitionFilter(0.3, None, None, None, ((2, 0.2),), (), language=language)
    shortest, longest, with_a_letter = (3, 10, 0.8) if "prose" in filters else (None, None, None)
    quality = GopherQualityFilter(
        50, 100_000, shortest, longest, None, None, None, with_a_letter, None, language=language
    )
    filtered = JsonlWriter(f"{work}/filtered", compression=None)
    stages = [
        (
            [
                JsonlReader(source),
                quality,
                repetition,
                filtered,
                MinhashDedupSignature(f"{work}/signatures", language=language),
            ],
            cores,
        ),
        ([MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets")], 14),
        ([MinhashDedupCluster(f"{work}/buckets", f"{work}/remove")], 1),
        (
            [
                JsonlReader(f"{work}/filtered"),
                MinhashDedupFilter(f"{work}/remove"),
                JsonlWriter(f"{work}/kept", compression=None),
            ],
            cores,
        ),
    ]
    for number, (steps, tasks) in enumerate(stages):
        executor = LocalPipelineExecutor(
            steps, tasks, min(tasks, cores), f"{work}/logs/{number}", start_method="fork"
        )
        executor.run()
