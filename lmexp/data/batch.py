"""The one batch type: documents laid end to end, with no padding."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmexp.data.spans import Spans
from lmexp.data.store.corpus import UNSUPERVISED, Split, is_supervised
from lmexp.runtime.hardware import upload


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # (tokens,) what the model reads
    lengths: tuple[int, ...]  # of each document
    supervised: Tensor | None = None  # (targets,) the positions in `tokens` that predict something…
    targets: Tensor | None = None  # (targets,) …and the tokens that they predict
    domains: tuple[int, ...] = ()  # of each document
    origins: tuple[int, ...] = ()  # where each document starts in its store, which identifies it
    examples: tuple[int, ...] = ()  # of each document; those of one example are adjacent
    is_filler: bool = False
    shared: tuple[int, ...] = ()  # of each document: how many first tokens the one before it has too
    # For the objective, by name. They follow their tokens or documents into the micro-batches.
    token_values: dict[str, Tensor] = field(default_factory=dict)  # each (tokens, …)
    document_values: dict[str, Tensor] = field(default_factory=dict)  # each (documents, …)

    @classmethod
    def from_documents(cls, documents: Sequence[Sequence[int]]) -> "Batch":
        """For inference: no targets."""
        tokens = torch.tensor([token for document in documents for token in document], dtype=torch.long)
        return cls(tokens, tuple(map(len, documents)))

    @classmethod
    def from_sequences(
        cls, sequences: Sequence[Sequence[int]], prompt_lengths: Sequence[int] | None = None, **more: Any
    ) -> "Batch":
        """For training: each token after a sequence's prompt is a target. `more` sets other fields, such as values."""
        supervised: list[int] = []
        targets: list[int] = []
        start = 0
        for sequence, prompt_length in zip(sequences, prompt_lengths or [1] * len(sequences), strict=True):
            first_target = max(prompt_length, 1)
            supervised += range(start + first_target - 1, start + len(sequence) - 1)
            targets += sequence[first_target:]
            start += len(sequence) - 1
        return replace(
            cls.from_documents([sequence[:-1] for sequence in sequences]),
            supervised=torch.tensor(supervised, dtype=torch.long),
            targets=torch.tensor(targets, dtype=torch.long),
            **more,
        )

    @classmethod
    def from_spans(cls, split: Split, spans: Spans) -> "Batch":
        """Each span becomes a document of the batch."""
        positions = spans.positions()
        supervised = np.flatnonzero(is_supervised(split.labels[positions + 1]))
        tokens = split.tokens[positions].astype(np.int64)
        documents = split.offsets.searchsorted(spans.starts, side="right") - 1
        return cls(
            tokens=torch.from_numpy(tokens),
            lengths=tuple(spans.lengths.tolist()),
            supervised=torch.from_numpy(supervised),
            targets=torch.from_numpy(split.tokens[positions[supervised] + 1].astype(np.int64)),
            domains=tuple(spans.domains.tolist()),
            origins=tuple(spans.starts.tolist()),
            examples=tuple(spans.examples.tolist()),
            shared=_shared_starts(tokens, spans) if split.documents_per_example > 1 else (),
            document_values={name: torch.from_numpy(each[documents]) for name, each in split.values.items()},
        )

    @classmethod
    def from_rows(
        cls, rows: Tensor, labels: Tensor | None = None, eod_token_id: int | None = None
    ) -> "Batch":
        """From (batch, length) ids, with aligned labels. A document ends with `eod_token_id` or its row."""
        if rows.ndim != 2 or not rows.numel() or (labels is not None and labels.shape != rows.shape):
            raise ValueError(
                f"Token ids and labels should share a (batch, length) shape, not {tuple(rows.shape)}."
            )
        last = torch.zeros_like(rows, dtype=torch.bool) if eod_token_id is None else rows == eod_token_id
        last[:, -1] = True
        ends = last.flatten().nonzero()[:, 0].cpu() + 1
        batch = cls(rows.flatten().long(), tuple(ends.diff(prepend=ends.new_zeros(1)).tolist()))
        if labels is None:
            return batch
        following = labels.long().roll(-1, dims=1).masked_fill(last, UNSUPERVISED).flatten()
        supervised = (following != UNSUPERVISED).nonzero()[:, 0]
        return replace(batch, supervised=supervised, targets=following[supervised])

    @property
    def num_targets(self) -> int:
        return 0 if self.targets is None else len(self.targets)

    def positions(self, starts: Sequence[int] | None = None) -> Tensor:
        """(tokens,) each token's place in its document, which has `starts` tokens in a cache already."""
        lengths = np.array(self.lengths)
        first = lengths.cumsum() - lengths - np.array(starts or 0)
        return upload(torch.from_numpy(np.arange(lengths.sum()) - first.repeat(lengths)), self.tokens.device)

    def distinct_rows(self) -> tuple[Tensor, Tensor]:
        """The rows that are left without each `shared` start, and for every row its place among those."""
        lengths = np.array(self.lengths)
        firsts = lengths.cumsum() - lengths
        twins = np.arange(lengths.sum())
        for (before, first), count in zip(itertools.pairwise(firsts), self.shared[1:], strict=True):
            twins[first : first + count] = twins[before : before + count]
        distinct, places = np.unique(twins, return_inverse=True)
        device = self.tokens.device
        return upload(torch.from_numpy(distinct), device), upload(torch.from_numpy(places), device)

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: upload(tensor, device))

    def _map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        moved: dict[str, Any] = {
            name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        for kind in "token_values", "document_values":
            moved[kind] = {name: move(values) for name, values in getattr(self, kind).items()}
        return replace(self, **moved)


def _shared_starts(tokens: np.ndarray, spans: Spans) -> tuple[int, ...]:
    documents = np.split(tokens, spans.lengths.cumsum()[:-1])
    shared = [0] * len(documents)
    for index in np.flatnonzero(np.diff(spans.examples) == 0) + 1:
        shared[index] = shared_length(documents[index - 1], documents[index])
    return tuple(shared)


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """How many tokens both start with."""
    length = min(len(first), len(second))
    mismatches = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(mismatches[0]) if len(mismatches) else length
