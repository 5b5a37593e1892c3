"""Cutting a step or a validation into this process's micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from lmexp.data.batch import Batch
from lmexp.data.spans import Spans
from lmexp.data.store.corpus import Split
from lmexp.runtime import processes


def rank_micro_batches(
    split: Split, spans: Spans, max_tokens: int, in_lockstep: bool = False, shards: int = 1
) -> Iterator[Batch]:
    """This process's share of some spans of a token store.

    FSDP needs every process to run as many micro-batches, which `in_lockstep` ensures by adding fillers. With
    `shards`, each micro-batch is cut again, into up to that many of like size.
    """
    return _cut(spans, partial(Batch.from_spans, split), _FILLER, max_tokens, in_lockstep, shards)


def cut_batch(batch: Batch, max_tokens: int, in_lockstep: bool = False, shards: int = 1) -> Iterator[Batch]:
    """The same for a batch that exists already."""
    filler = replace(
        _FILLER,
        token_values={name: torch.zeros_like(each[:1]) for name, each in batch.token_values.items()},
        document_values={name: torch.zeros_like(each[:1]) for name, each in batch.document_values.items()},
    )
    return _cut(spans_of(batch), partial(_select, batch), filler, max_tokens, in_lockstep, shards)


def spans_of(batch: Batch) -> Spans:
    """Its documents, as stretches of its own tokens."""
    lengths = np.array(batch.lengths)
    return Spans(lengths.cumsum() - lengths, lengths, np.array(batch.domains), np.array(batch.examples))


# One token that predicts nothing, for a process that must run the model but has no data left.
_NOTHING = torch.zeros(0, dtype=torch.long)
_FILLER = Batch(torch.zeros(1, dtype=torch.long), (1,), _NOTHING, _NOTHING, (0,), (0,), (0,), is_filler=True)


def _cut(
    spans: Spans,
    make: Callable[[Spans], Batch],
    filler: Batch,
    max_tokens: int,
    in_lockstep: bool,
    shards: int,
) -> Iterator[Batch]:
    shares = [shard.pack(max_tokens) for shard in spans.shard(processes.count())]
    own = shares[processes.rank()]
    for micro_batch in own:
        pieces = micro_batch.shard(shards) if shards > 1 else [micro_batch]
        yield from (make(piece) for piece in pieces if len(piece))
    if in_lockstep:
        for _ in range(max(map(len, shares)) - len(own)):
            yield replace(filler)


def _select(batch: Batch, spans: Spans) -> Batch:
    """The documents that these spans cover. It stays in NumPy, whose indexing starts no threads."""
    assert batch.supervised is not None and batch.targets is not None
    rows = spans.positions()
    documents = np.cumsum(batch.lengths).searchsorted(spans.starts, side="right").tolist()
    targets = np.full(len(batch.tokens), -1)
    targets[batch.supervised.numpy()] = batch.targets.numpy()
    supervised = np.flatnonzero(targets[rows] >= 0)
    return Batch(
        tokens=torch.from_numpy(batch.tokens.numpy()[rows]),
        lengths=tuple(spans.lengths.tolist()),
        supervised=torch.from_numpy(supervised),
        targets=torch.from_numpy(targets[rows[supervised]]),
        domains=tuple(spans.domains.tolist()),
        origins=tuple(batch.origins[index] for index in documents),
        examples=tuple(spans.examples.tolist()),
        shared=tuple(batch.shared[index] for index in documents) if batch.shared else (),
        token_values={name: values[rows] for name, values in batch.token_values.items()},
        document_values={name: values[documents] for name, values in batch.document_values.items()},
    )
