"""Stretches of a token store, and how they are shared out among processes and micro-batches."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    start: int  # in the store
    length: int  # positions, each of which predicts the next
    domain: int
    example: int


@dataclass(frozen=True)
class Spans:
    """An array for each field of a `Span`. The spans of one example, such as a pair, are adjacent."""

    starts: np.ndarray
    lengths: np.ndarray
    domains: np.ndarray
    examples: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["Spans"]) -> "Spans":
        """With the examples numbered anew, since two parts may hold the same one."""
        starts, lengths, domains, _ = (
            np.concatenate(each) for each in zip(*(p._columns() for p in parts), strict=True)
        )
        sizes = np.concatenate([np.diff(part.example_edges()) for part in parts])
        return cls(starts, lengths, domains, np.arange(len(sizes)).repeat(sizes))

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Span]:
        return map(Span, *(column.tolist() for column in self._columns()))

    def __getitem__(self, index: slice | np.ndarray) -> "Spans":
        return Spans(*(column[index] for column in self._columns()))

    @property
    def num_tokens(self) -> int:
        return int(self.lengths.sum())

    def positions(self) -> np.ndarray:
        """Every position of every span, as an index into the store."""
        return ranges(self.starts, self.lengths)

    def example_edges(self) -> np.ndarray:
        """Example i is the spans from edges[i] up to edges[i + 1]."""
        firsts = np.flatnonzero(np.diff(self.examples, prepend=-1))
        return np.append(firsts, len(self))

    def example_lengths(self) -> np.ndarray:
        ends = np.append(0, self.lengths.cumsum())
        return np.diff(ends[self.example_edges()])

    def select_examples(self, order: np.ndarray) -> "Spans":
        edges = self.example_edges()
        return self[ranges(edges[order], np.diff(edges)[order])]

    def shard(self, world_size: int) -> list["Spans"]:
        """Whole examples shared out among processes by token count, longest first. One may get none."""
        lengths = self.example_lengths()
        order = np.argsort(-lengths, kind="stable")
        loads, ranks = [0] * world_size, np.empty(len(order), dtype=np.int64)
        for index, length in enumerate(lengths[order].tolist()):
            ranks[index] = lightest = loads.index(min(loads))
            loads[lightest] += length
        return [self.select_examples(order[ranks == rank]) for rank in range(world_size)]

    def pack(self, max_tokens: int) -> list["Spans"]:
        """Micro-batches of whole examples, in order, of at most `max_tokens`. A longer example goes alone."""
        edges = self.example_edges().tolist()
        cuts: list[int] = []
        load = 0
        for edge, length in zip(edges, self.example_lengths().tolist(), strict=False):
            if not cuts or load + length > max_tokens:
                cuts.append(edge)
                load = 0
            load += length
        return [self[first:last] for first, last in itertools.pairwise([*cuts, len(self)])]

    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.starts, self.lengths, self.domains, self.examples


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """range(start, start + length) of each pair, end to end."""
    before = lengths.cumsum() - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum())
