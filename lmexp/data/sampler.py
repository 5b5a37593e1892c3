"""Which tokens each step sees, as a pure function of (data, seed, step), and who computes on them.

A *piece* is a row (start, length, domain): `length` positions of the store, each predicting the next.
"""

from collections.abc import Iterator

import numpy as np
import torch

from lmexp.data.batch import Batch
from lmexp.data.store import Split
from lmexp.runtime import processes
from lmexp.runtime.seeds import derive_seed


def _shuffle(count: int, *seed: int | str) -> np.ndarray:
    # RandomState's stream is frozen; a Generator's may change with NumPy's version.
    return np.random.RandomState(derive_seed(*seed) % 2**32).permutation(count)


def _documents(split: Split) -> np.ndarray:
    """Each document as one piece. Its last token is a target only."""
    pieces = np.stack(
        [split.offsets[:-1], np.diff(split.offsets) - 1, split.domains[: len(split)].astype(np.int64)], 1
    )
    return pieces[pieces[:, 1] > 0]


class Sampler:
    """Text gives the next batch_size × seq_len positions of the shuffled stream, cut every seq_len.

    Chat gives the next batch_size conversations. An epoch's last batch may be short.
    """

    def __init__(self, split: Split, kind: str, batch_size: int, seq_len: int, seed: int) -> None:
        self.split, self.batch_size, self.seq_len, self.seed = split, batch_size, seq_len, seed
        self._whole = kind == "chat"
        self._documents = _documents(split)
        self.tokens_per_epoch = int(self._documents[:, 1].sum())
        sequences = len(self._documents) if self._whole else -(-self.tokens_per_epoch // seq_len)
        self.steps_per_epoch = -(-sequences // batch_size)
        self._shuffled: tuple[int, np.ndarray, np.ndarray] | None = None

    def pieces(self, step: int) -> np.ndarray:
        """The pieces of `step`, which counts from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        documents, ends = self._epoch(epoch)
        if self._whole:
            return documents[index * self.batch_size : (index + 1) * self.batch_size]
        first = index * self.batch_size * self.seq_len
        last = min(first + self.batch_size * self.seq_len, self.tokens_per_epoch)
        edges = ends[slice(*ends.searchsorted([first, last]))]
        cuts = np.union1d(np.arange(first, last, self.seq_len), edges)
        owners = ends.searchsorted(cuts, side="right")
        starts, lengths, domains = documents[owners].T
        return np.stack(
            [starts + cuts - (ends[owners] - lengths), np.diff(cuts, append=last), domains], axis=1
        )

    def steps_for(self, tokens: int) -> int:
        """The fewest steps that see `tokens` tokens."""
        epochs, rest = divmod(tokens, self.tokens_per_epoch)
        if self._whole and rest:
            sequences = int(self._epoch(epochs)[1].searchsorted(rest)) + 1
        else:
            sequences = -(-rest // self.seq_len)
        return epochs * self.steps_per_epoch + -(-sequences // self.batch_size)

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The documents in this epoch's order, and where each ends in the stream."""
        if self._shuffled is None or self._shuffled[0] != epoch:
            documents = self._documents[_shuffle(len(self._documents), self.seed, "epoch", epoch)]
            self._shuffled = epoch, documents, documents[:, 1].cumsum()
        return self._shuffled[1:]


def evaluation_pieces(split: Split, seq_len: int, max_tokens: int | None = None) -> np.ndarray:
    """Every document cut at multiples of `seq_len`, or a fixed sample of that with every domain in it."""
    documents = _documents(split)
    counts = -(-documents[:, 1] // seq_len)
    skipped = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * seq_len
    starts, lengths, domains = documents.repeat(counts, axis=0).T
    pieces = np.stack([starts + skipped, np.minimum(lengths - skipped, seq_len), domains], axis=1)
    if max_tokens is None or pieces[:, 1].sum() <= max_tokens:
        return pieces
    pieces = pieces[stratified_order(pieces[:, 2])]
    fitting = int(pieces[:, 1].cumsum().searchsorted(max_tokens, side="right"))
    return pieces[: max(fitting, len(np.unique(domains)))]


def stratified_order(domains: np.ndarray) -> np.ndarray:
    """A fixed shuffle that starts with one item of each domain, and goes on in their proportions."""
    order = _shuffle(len(domains), "evaluation")
    progress = np.empty(len(domains))
    for domain in np.unique(domains):
        members = domains[order] == domain
        progress[members] = np.arange(members.sum()) / members.sum()
    return order[progress.argsort(kind="stable")]


def deal(pieces: np.ndarray, hands: int) -> list[np.ndarray]:
    """Whole pieces shared out by token count, longest first. A hand may stay empty."""
    pieces = pieces[np.argsort(-pieces[:, 1], kind="stable")]
    loads, owners = [0] * hands, np.empty(len(pieces), dtype=np.int64)
    for index, length in enumerate(pieces[:, 1].tolist()):
        owners[index] = lightest = loads.index(min(loads))
        loads[lightest] += length
    return [pieces[owners == hand] for hand in range(hands)]


def pack(pieces: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """Micro-batches of at most `max_tokens`, in order; a longer piece goes alone."""
    cuts, load = [], 0
    for index, length in enumerate(pieces[:, 1].tolist()):
        if load and load + length > max_tokens:
            cuts.append(index)
            load = 0
        load += length
    return np.split(pieces, cuts) if len(pieces) else []


def own_batches(
    split: Split, pieces: np.ndarray, max_tokens: int, in_lockstep: bool = False
) -> Iterator[Batch]:
    """This process's share of `pieces`, in micro-batches.

    `in_lockstep` gives every process as many, as FSDP needs, by adding batches without a target.
    """
    shares = [pack(hand, max_tokens) for hand in deal(pieces, processes.count())]
    own = shares[processes.rank()]
    yield from (Batch.from_pieces(split, part) for part in own)
    nothing = torch.zeros(0, dtype=torch.long)
    for _ in range(max(map(len, shares)) - len(own) if in_lockstep else 0):
        yield Batch(torch.zeros(1, dtype=torch.long), (1,), nothing, nothing, (0,), (0,))
