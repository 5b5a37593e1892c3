"""Which tokens each step sees, as a pure function of (data, seed, step)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.data.batch_source import BatchSource
from lmexp.data.spans import Spans, ranges
from lmexp.data.store.corpus import Corpus, Split
from lmexp.runtime.seeds import derive_seed

BLOCK = 256  # examples; an epoch keeps one running total of tokens for so many
CHUNK = 1 << 20  # examples whose lengths are in memory at once


def _shuffle(count: int, *seed: int | str) -> np.ndarray:
    order = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)
    # RandomState's stream is frozen; a Generator's may change with NumPy's version.
    np.random.RandomState(derive_seed(*seed) % 2**32).shuffle(order)
    return order


def _documents(split: Split, examples: np.ndarray) -> Spans:
    """Each document of these examples as one span. Its last token is a target only."""
    size = split.documents_per_example
    indices = (examples[:, None].astype(np.int64) * size + np.arange(size)).ravel()
    starts = split.offsets[indices]
    lengths = split.offsets[indices + 1] - starts - 1
    spans = Spans(starts, lengths, split.domains[indices].astype(np.int64), indices // size)
    return spans[lengths > 0]


def _lengths(split: Split, examples: np.ndarray) -> np.ndarray:
    """The positions in each of these examples."""
    firsts = examples.astype(np.int64) * split.documents_per_example
    sizes = (
        split.offsets[firsts + n + 1] - split.offsets[firsts + n] for n in range(split.documents_per_example)
    )
    return np.sum([np.maximum(size - 1, 0) for size in sizes], axis=0)


class _Examples:
    """A range of a split's examples, in a new order for each epoch. A draw from it is one whole example.

    It holds 4 bytes for each example.
    """

    def __init__(self, split: Split, examples: range, seq_len: int, *seed: int | str) -> None:
        self.split, self.seq_len, self.seed, self.first = split, seq_len, seed, examples.start
        self.tokens, self.longest, empty = 0, 0, []
        for start in range(examples.start, examples.stop, CHUNK):
            lengths = _lengths(split, np.arange(start, min(start + CHUNK, examples.stop)))
            self.tokens += int(lengths.sum())
            self.longest = max(self.longest, int(lengths.max()))
            empty += (np.flatnonzero(lengths == 0) + start - examples.start).tolist()
        self.count = len(examples) - len(empty)
        # The sizes of an epoch and of a draw, in the units that `take` counts.
        self.size = self.count
        self.draw_size = 1
        # For each empty example, the number of non-empty ones before it.
        self._gaps = np.array(empty, dtype=np.int64) - np.arange(len(empty))
        self._latest: tuple[int, np.ndarray, np.ndarray] | None = None

    def take(self, epoch: int, first: int, last: int, begun: int = 0) -> Spans:
        """From `first` to `last` of the epoch. `begun` is how much of the first draw the epoch before supplied."""
        order, _ = self._order(epoch)
        return _documents(self.split, self._indices(order[first:last]))

    def draws_for(self, epoch: int, tokens: int) -> int:
        """The fewest of the epoch's first draws that hold `tokens`."""
        order, edges = self._order(epoch)
        block = int(edges.searchsorted(tokens)) - 1
        ends = edges[block] + _lengths(self.split, self._indices(order[block * BLOCK :][:BLOCK])).cumsum()
        return block * BLOCK + int(ends.searchsorted(tokens)) + 1

    def _indices(self, places: np.ndarray) -> np.ndarray:
        """From places among the examples that are not empty to indices in the split."""
        return self.first + places + self._gaps.searchsorted(places, side="right")

    def _order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The shuffled places, and the count of tokens before each block and after the last."""
        if self._latest is None or self._latest[0] != epoch:
            self._latest = None  # so that two orders are never in memory together
            order = _shuffle(self.count, *self.seed, "epoch", epoch)
            sums = [np.zeros(1, dtype=np.int64)]
            for start in range(0, self.count, CHUNK):
                lengths = _lengths(self.split, self._indices(order[start : start + CHUNK]))
                sums.append(np.add.reduceat(lengths, np.arange(0, len(lengths), BLOCK)))
            self._latest = epoch, order, np.concatenate(sums).cumsum()
        return self._latest[1:]


class _Stream(_Examples):
    """The shuffled documents laid end to end. A draw is seq_len tokens, cut again where a document ends."""

    def __init__(self, split: Split, examples: range, seq_len: int, *seed: int | str) -> None:
        super().__init__(split, examples, seq_len, *seed)
        self.size, self.draw_size, self.longest = self.tokens, seq_len, seq_len

    def take(self, epoch: int, first: int, last: int, begun: int = 0) -> Spans:
        """With documents of 5 and 7 tokens and a seq_len of 4, tokens 0 to 12 are cut at 0, 4, 5 and 8."""
        _, edges = self._order(epoch)
        block = int(edges.searchsorted(first, side="right")) - 1
        end_block = int(edges.searchsorted(last))
        documents = super().take(epoch, block * BLOCK, end_block * BLOCK)
        ends = edges[block] + documents.lengths.cumsum()
        draws = np.arange(first - begun + self.seq_len, last, self.seq_len)
        cuts = np.union1d(np.append(draws, first), ends[(ends > first) & (ends < last)])
        owners = ends.searchsorted(cuts, side="right")  # the document in which each span begins
        into_document = cuts - (ends - documents.lengths)[owners]
        lengths = np.diff(cuts, append=last)
        return Spans(
            documents.starts[owners] + into_document, lengths, documents.domains[owners], np.arange(len(cuts))
        )

    def draws_for(self, epoch: int, tokens: int) -> int:
        return math.ceil(tokens / self.seq_len)


class Sampler(BatchSource):
    """The batch source on a token store. A step is batch_size draws, and an epoch's last step may be short."""

    reads_ahead = True

    def __init__(self, split: Split, kind: str, batch_size: int, seq_len: int, seed: int) -> None:
        self.split, self.batch_size, self.seq_len, self.seed = split, batch_size, seq_len, seed
        self.is_stream = kind == "text"
        self._all = self._examples_in(range(len(split) // split.documents_per_example), seed)
        self.tokens_per_epoch = self._all.tokens
        self.longest_example = self._all.longest
        self.steps_per_epoch = math.ceil(self._all.size / (self._all.draw_size * batch_size))

    def batch(self, step: int, model: Any = None) -> Batch:
        return Batch.from_spans(self.split, self.spans(step))

    def spans(self, step: int) -> Spans:
        """The spans of `step`, which counts from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        step_size = self.batch_size * self._all.draw_size
        first = index * step_size
        return self._all.take(epoch, first, min(first + step_size, self._all.size))

    def steps_for(self, tokens: int) -> int:
        """The fewest steps that see `tokens` tokens."""
        epochs, rest = divmod(tokens, self.tokens_per_epoch)
        draws = self._all.draws_for(epochs, rest) if rest else 0
        return epochs * self.steps_per_epoch + math.ceil(draws / self.batch_size)

    def steps_for_bytes(self, size: int, token_bytes: np.ndarray) -> int:
        """The fewest steps that see so many bytes of text. A seed orders the documents alike for any tokenizer."""
        steps, seen = 0, 0
        while seen < size:
            steps += 1
            seen += int(token_bytes[self.split.tokens[self.spans(steps).positions() + 1]].sum())
            if steps > self.steps_per_epoch and not seen:
                raise UserError("max_bytes: the data holds special tokens only, and no text. Use max_tokens.")
        return steps

    def steps_to_see_all(self, steps: int) -> int:
        """How many of the first `steps` it takes to meet every example that they all do."""
        return min(steps, self.steps_per_epoch)

    def passes(self, steps: int) -> list[float]:
        """How many times each domain of a mixture is seen in so many steps."""
        domains = int(self.split.domains[len(self.split) - 1]) + 1
        return [steps / self.steps_per_epoch] * domains

    def _examples_in(self, indices: range, *seed: int | str) -> _Examples:
        kind = _Stream if self.is_stream else _Examples
        return kind(self.split, indices, self.seq_len, *seed)


class MixtureSampler(Sampler):
    """Each source goes through epochs of its own, and has its weight's share of the draws.

    The sources are the split's domains, in their order. An epoch is as long as all of them together.
    """

    def __init__(
        self, split: Split, kind: str, batch_size: int, seq_len: int, seed: int, weights: Sequence[float]
    ) -> None:
        super().__init__(split, kind, batch_size, seq_len, seed)
        self.shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
        domains = np.arange(len(weights) + 1, dtype=np.int32)
        first_documents = split.domains[: len(split)].searchsorted(domains)
        edges = (first_documents // split.documents_per_example).tolist()
        self.sources = [
            self._examples_in(range(*pair), seed, "source", index)
            for index, pair in enumerate(itertools.pairwise(edges))
        ]

    def spans(self, step: int) -> Spans:
        before, after = self._drawn((step - 1) * self.batch_size), self._drawn(step * self.batch_size)
        draws = zip(self.sources, before, after, strict=True)
        return Spans.join([part for draw in draws for part in self._parts(*draw)])

    def steps_for(self, tokens: int) -> int:
        """By the mean length of a draw."""
        mean_length = sum(
            share * Fraction(source.tokens * source.draw_size / source.size)
            for share, source in zip(self.shares, self.sources, strict=True)
        )
        return math.ceil(tokens / (mean_length * self.batch_size))

    def steps_to_see_all(self, steps: int) -> int:
        return steps

    def passes(self, steps: int) -> list[float]:
        draws = zip(self.sources, self._drawn(steps * self.batch_size), strict=True)
        return [count * source.draw_size / source.size for source, count in draws]

    def _drawn(self, total: int) -> list[int]:
        """Each source's part of the first `total` draws, by Webster's method, under which no part ever shrinks."""
        counts = [max(math.floor((total - len(self.shares)) * share), 0) for share in self.shares]
        waiting = [index for index, share in enumerate(self.shares) if share]
        for _ in range(total - sum(counts)):
            furthest_behind = min(waiting, key=lambda index: (2 * counts[index] + 1) / self.shares[index])
            counts[furthest_behind] += 1
        return counts

    def _parts(self, source: _Examples, first_draw: int, last_draw: int) -> Iterator[Spans]:
        """A source's draws, which may reach over the ends of its epochs."""
        position, end = first_draw * source.draw_size, last_draw * source.draw_size
        while position < end:
            epoch, first = divmod(position, source.size)
            last = min(first + end - position, source.size)
            yield source.take(epoch, first, last, begun=position % source.draw_size)
            position += last - first


def training_sampler(corpus: Corpus, kind: str, batch_size: int, seq_len: int, seed: int) -> Sampler:
    if corpus.weights:
        return MixtureSampler(corpus.train, kind, batch_size, seq_len, seed, corpus.weights)
    return Sampler(corpus.train, kind, batch_size, seq_len, seed)


def evaluation_spans(split: Split, seq_len: int, max_tokens: int | None = None) -> Spans:
    """Every document cut at multiples of `seq_len`, or a fixed sample of that with every domain in it."""
    documents = _documents(split, np.arange(len(split) // split.documents_per_example))
    counts = (documents.lengths + seq_len - 1) // seq_len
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
