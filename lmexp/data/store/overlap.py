"""How much of the validation text also occurs in training."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmexp.data.store.cache import cached
from lmexp.data.store.corpus import Corpus, Split, is_supervised
from lmexp.runtime.files import digest, read_json, write_json

WINDOW = 32  # tokens; a shorter stretch recurs by chance
BLOCK = 1 << 17
MAX_WINDOWS = 250_000  # of a larger validation split, an even sample
FILTER_BITS = 23
MULTIPLIER = 0x9E3779B97F4A7C15


class HashSet:
    """Most hashes are ruled out by their first bits, which is far quicker than a search."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._sorted = np.sort(hashes)
        self._shift = np.uint64(64 - FILTER_BITS)
        self._may_hold = np.zeros(1 << FILTER_BITS, dtype=bool)
        self._may_hold[hashes >> self._shift] = True

    def places_in(self, hashes: np.ndarray) -> np.ndarray:
        """The indices of those that are in the set."""
        places = np.flatnonzero(self._may_hold[(hashes >> self._shift).view(np.int64)])
        nearest = self._sorted.searchsorted(hashes[places]).clip(max=len(self._sorted) - 1)
        return places[self._sorted[nearest] == hashes[places]]


def validation_overlap(corpus: Corpus) -> float:
    """The share of supervised validation tokens whose window also lies in a training document.

    A token's window is the WINDOW tokens that end with it, or the first WINDOW of its document.
    """

    def measure(folder: Path) -> None:
        write_json(folder / "overlap.json", {"share": _shared(corpus.train, corpus.val)})

    folder = cached("overlaps", digest(corpus.fingerprint, WINDOW), measure)
    return read_json(folder / "overlap.json")["share"]


def _shared(train: Split, val: Split) -> float:
    stride = 1 + len(val.tokens) // MAX_WINDOWS
    sample = [hashes[supervised][::stride] for hashes, supervised in _windows(val)]
    wanted, counts = np.unique(np.concatenate(sample), return_counts=True)
    if not len(wanted):
        return 0.0
    known = HashSet(wanted)
    found = np.zeros(len(wanted), dtype=bool)
    for hashes, _ in _windows(train):
        found[wanted.searchsorted(hashes[known.places_in(hashes)])] = True
    return float(counts[found].sum() / counts.sum())


def _windows(split: Split) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block of tokens: a polynomial hash of each one's window, and whether it is supervised."""
    size = min(BLOCK, len(split.tokens)) + 2 * WINDOW
    powers, inverses = (
        np.cumprod(np.full(size, factor, dtype=np.uint64))
        for factor in (MULTIPLIER, pow(MULTIPLIER, -1, 2**64))
    )
    for start in range(0, len(split.tokens), BLOCK):
        stop = min(start + BLOCK, len(split.tokens))
        origin = max(start - WINDOW, 0)
        tokens, labels = split.read(origin, stop + WINDOW)
        sums = np.append(
            np.uint64(0), ((tokens.astype(np.uint64) + np.uint64(1)) * powers[: len(tokens)]).cumsum()
        )

        documents = slice(
            split.offsets.searchsorted(start, side="right") - 1, split.offsets.searchsorted(stop) + 1
        )
        edges = split.offsets[documents]
        sizes = np.diff(edges.clip(start, stop))
        firsts = np.maximum(np.arange(start, stop) - WINDOW + 1, edges[:-1].repeat(sizes)) - origin
        lasts = np.minimum(firsts + WINDOW, edges[1:].repeat(sizes) - origin)
        hashes = (sums[lasts] - sums[firsts]) * inverses[firsts] * np.uint64(MULTIPLIER)
        yield hashes, is_supervised(labels[start - origin : stop - origin])
