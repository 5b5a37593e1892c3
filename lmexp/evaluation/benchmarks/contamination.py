"""Which questions occur, word for word, in a token store."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from lmexp.data.store.corpus import Split
from lmexp.data.store.overlap import MULTIPLIER, HashSet
from lmexp.data.tokenizer import Tokenizer

WIDTHS = (8, 3)  # of the run of tokens that is searched for; a question with fewer is not checked
BLOCK = 1 << 20
SLACK = 8  # tokens that a question may have more at either end, where other text adjoins it


def found_in(questions: Sequence[str], split: Split, tokenizer: Tokenizer) -> set[str]:
    """A hash of a few tokens finds the places to look at. The decoded text there decides."""
    wanted: dict[int, dict[int, list[tuple[str, int]]]] = defaultdict(lambda: defaultdict(list))
    for question in set(questions):
        tokens = tokenizer.encode(question.strip(), add_special_tokens=False)
        inner = np.array(tokens[1:-1])  # the outer ones may merge with their neighbours
        if width := next((width for width in WIDTHS if width <= len(inner)), None):
            wanted[width][int(_hashes(inner[-width:], width)[0])].append((question, len(tokens)))

    found = set()
    for width, by_hash in wanted.items():
        for place, key in _places(split, width, list(by_hash)):
            for question, length in by_hash[key]:
                if question in found:
                    continue
                around = split.tokens[max(place - length - SLACK, 0) : place + width + SLACK]
                if question.strip() in tokenizer.decode(around.tolist(), skip_special_tokens=False):
                    found.add(question)
    return found


def _places(split: Split, width: int, keys: list[int]) -> Iterator[tuple[int, int]]:
    """Where a run of `width` tokens has one of these hashes, and which."""
    known = HashSet(np.array(keys, dtype=np.uint64))
    for start in range(0, len(split.tokens) - width + 1, BLOCK):
        hashes = _hashes(split.read(start, start + BLOCK + width - 1)[0], width)
        places = known.places_in(hashes)
        yield from zip((start + places).tolist(), hashes[places].tolist(), strict=True)


def _hashes(tokens: np.ndarray, width: int) -> np.ndarray:
    """Of each run of `width` tokens."""
    values = tokens.astype(np.uint64)
    hashes = np.zeros(len(tokens) - width + 1, dtype=np.uint64)
    for offset in range(width):
        hashes += values[offset : offset + len(hashes)]
        hashes *= np.uint64(MULTIPLIER)
    return hashes
