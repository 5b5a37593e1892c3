"""Which tokens each step sees, as a pure function of (data, seed, step), and who computes on them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmexp.data.batch import Batch
from lmexp.data.spans import Spans, ranges
from lmexp.data.store import Split
from lmexp.runtime import processes
from lmexp.runtime.seeds import derive_seed


def _shuffle(count: int, *seed: int | str) -> np.ndarray:
    # RandomState's stream is frozen; a Generator's may change with NumPy's version.
    return np.random.RandomState(derive_seed(*seed) % 2**32).permutation(count)


def _documents(split: Split) -> Spans:
    """Each document as one span. Its last token is a target only."""
    examples = np.arange(len(split)) // split.documents_per_example
    domains = split.domains[: len(split)].astype(np.int64)
    spans = Spans(split.offsets[:-1], np.diff(split.offsets) - 1, domains, examples)
    return spans[spans.lengths > 0]


class _Epoch(NamedTuple):
    number: int
    documents: Spans  # in this epoch's order
    ends: np.ndarray  # of each document in the stream
    example_edges: np.ndarray


class Sampler:
    """Text gives the next batch_size × seq_len positions of the shuffled stream, cut every seq_len.

    Chat gives the next batch_size examples, whole. An epoch's last batch may be short.
    """

    def __init__(self, split: Split, kind: str, batch_size: int, seq_len: int, seed: int) -> None:
        self.split, self.batch_size, self.seq_len, self.seed = split, batch_size, seq_len, seed
        self.is_stream = kind == "text"
        self._documents = _documents(split)
        self._num_examples = len(self._documents.example_edges()) - 1
        self.tokens_per_epoch = self._documents.num_tokens
        sequences = math.ceil(self.tokens_per_epoch / seq_len) if self.is_stream else self._num_examples
        self.steps_per_epoch = math.ceil(sequences / batch_size)
        self._latest: _Epoch | None = None

    def spans(self, step: int) -> Spans:
        """The spans of `step`, which counts from 1."""
        number, index = divmod(step - 1, self.steps_per_epoch)
        epoch = self._epoch(number)
        if self.is_stream:
            first = index * self.batch_size * self.seq_len
            last = min(first + self.batch_size * self.seq_len, self.tokens_per_epoch)
            return self._stretch(epoch, first, last)
        edges = epoch.example_edges[index * self.batch_size :][: self.batch_size + 1]
        return epoch.documents[edges[0] : edges[-1]]

    def steps_for(self, tokens: int) -> int:
        """The fewest steps that see `tokens` tokens."""
        epochs, rest = divmod(tokens, self.tokens_per_epoch)
        if self.is_stream or not rest:
            sequences = math.ceil(rest / self.seq_len)
        else:
            epoch = self._epoch(epochs)
            example_ends = epoch.ends[epoch.example_edges[1:] - 1]
            sequences = int(example_ends.searchsorted(rest)) + 1
        return epochs * self.steps_per_epoch + math.ceil(sequences / self.batch_size)

    def _stretch(self, epoch: _Epoch, first: int, last: int) -> Spans:
        """The stream from `first` to `last`, cut every seq_len and where a document ends."""
        document_ends = epoch.ends[slice(*epoch.ends.searchsorted([first, last]))]
        cuts = np.union1d(np.arange(first, last, self.seq_len), document_ends)
        owners = epoch.ends.searchsorted(cuts, side="right")
        documents = epoch.documents[owners]
        into_document = cuts - (epoch.ends[owners] - documents.lengths)
        lengths = np.diff(cuts, append=last)
        return Spans(documents.starts + into_document, lengths, documents.domains, np.arange(len(cuts)))

    def _epoch(self, number: int) -> _Epoch:
        epoch = self._latest
        if epoch is None or epoch.number != number:
            order = _shuffle(self._num_examples, self.seed, "epoch", number)
            documents = self._documents.select_examples(order)
            epoch = self._latest = _Epoch(
                number, documents, documents.lengths.cumsum(), documents.example_edges()
            )
        return epoch


def evaluation_spans(split: Split, seq_len: int, max_tokens: int | None = None) -> Spans:
    """Every document cut at multiples of `seq_len`, or a fixed sample of that with every domain in it."""
    documents = _documents(split)
    counts = -(-documents.lengths // seq_len)
    skipped = ranges(np.zeros_like(counts), counts) * seq_len
    owners = documents[np.arange(len(documents)).repeat(counts)]
    examples = owners.examples if split.documents_per_example > 1 else np.arange(len(owners))
    spans = Spans(
        owners.starts + skipped, np.minimum(owners.lengths - skipped, seq_len), owners.domains, examples
    )
    if max_tokens is None or spans.num_tokens <= max_tokens:
        return spans
    domains = spans.domains[spans.example_edges()[:-1]]
    order = stratified_order(domains)
    fitting = int(spans.example_lengths()[order].cumsum().searchsorted(max_tokens, side="right"))
    return spans.select_examples(order[: max(fitting, len(np.unique(domains)))])


def stratified_order(domains: np.ndarray) -> np.ndarray:
    """A fixed shuffle that starts with one item of each domain, and goes on in their proportions."""
    order = _shuffle(len(domains), "evaluation")
    progress = np.empty(len(domains))
    for domain in np.unique(domains):
        members = domains[order] == domain
        progress[members] = np.arange(members.sum()) / members.sum()
    return order[progress.argsort(kind="stable")]


def rank_micro_batches(
    split: Split, spans: Spans, max_tokens: int, in_lockstep: bool = False
) -> Iterator[Batch]:
    """This process's share of `spans`, in micro-batches.

    `in_lockstep` gives every process as many, as FSDP needs, by adding fillers.
    """
    shares = [shard.pack(max_tokens) for shard in spans.shard(processes.count())]
    own = shares[processes.rank()]
    for part in own:
        yield Batch.from_spans(split, part)
    if in_lockstep:
        for _ in range(max(map(len, shares)) - len(own)):
            yield Batch.filler()
