"""`data.dedup`: clusters of equal or similar documents, of which one stays whatever their order."""

import hashlib
from array import array

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lmexp.data.records import Record
from lmexp.kernels.cpu.words import BANDS, minhash_bands, word_hashes

EXACT_KEYS = 2


class Signatures:
    """A few numbers for each document, by which it meets its copies: 25 bytes, and 112 more with `near`."""

    def __init__(self, has_bands: bool) -> None:
        self.width = EXACT_KEYS + (BANDS if has_bands else 0)
        self._keys, self._ranks, self._is_training = array("Q"), array("Q"), array("B")

    def __len__(self) -> int:
        return len(self._ranks)

    @property
    def is_training(self) -> np.ndarray:
        return np.frombuffer(self._is_training, dtype=bool)

    def add(self, record: Record, as_read: Record, is_training: bool, is_near: bool) -> None:
        """`as_read` is the record before any filter rewrote it, in which form a validation document has it."""
        text = record.whole_text()
        exact = _hash(" ".join(text.split()))
        keys = [exact, exact if as_read is record else _hash(" ".join(as_read.whole_text().split()))]
        if is_near and len(words := word_hashes(record.whole_text(with_system=False))):
            keys += minhash_bands(words).tolist()
        self._keys.extend(keys + [exact] * (self.width - len(keys)))
        self._ranks.append(_hash(f"{record.domain}\n{text}"))
        self._is_training.append(is_training)

    def originals(self) -> tuple[np.ndarray, np.ndarray]:
        """For each document, the one that stays of its exact copies, and the one that stays of its whole cluster."""
        keys = np.frombuffer(self._keys, dtype=np.uint64).reshape(-1, self.width)
        clusters = np.arange(len(self))
        for column in range(EXACT_KEYS):
            clusters = _merged(clusters, keys[:, column])
        exact = self._first_of(clusters)
        for column in range(EXACT_KEYS, self.width):
            clusters = _merged(clusters, keys[:, column])
        return exact, self._first_of(clusters)

    def _first_of(self, clusters: np.ndarray) -> np.ndarray:
        """A validation document comes first, and then the lowest hash."""
        order = np.lexsort((np.asarray(self._ranks), self.is_training, clusters))
        return order[clusters[order].searchsorted(clusters)]


def _merged(clusters: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Join the clusters of any two documents that have the same key."""
    order = keys.argsort()
    same = np.flatnonzero(np.diff(keys[order]) == 0)
    edges = clusters[order[same]], clusters[order[same + 1]]
    graph = coo_array((np.ones(len(same), dtype=bool), edges), shape=(len(keys), len(keys)))
    return connected_components(graph, directed=False)[1][clusters]


def _hash(text: str) -> int:
    return int.from_bytes(
        hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little"
    )
