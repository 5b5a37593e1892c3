"""Hashes of a text's words, of runs of words, and MinHash. They are the same on every machine."""

import unicodedata
from functools import cache

import numba
import numpy as np
from numba import uint32, uint64

from lmexp.kernels.cpu.jit import COMPILE
from lmexp.runtime.writing import UNSPACED_SCRIPTS

SEPARATOR, LETTER, WHOLE_WORD = range(3)
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
SHINGLE_WORDS, BANDS, ROWS = 5, 14, 8
# Each pair of a factor and an offset is a permutation of the 32-bit numbers. RandomState's stream is frozen.
_FACTORS, _OFFSETS = np.random.RandomState(0).randint(2**32, size=(2, BANDS * ROWS), dtype=np.uint32)
_FACTORS |= 1


def word_hashes(text: str) -> np.ndarray:
    """A word is a run of letters and digits, in any letter case, or one character of a script without spaces."""
    characters = np.frombuffer(text.casefold().encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
    return _word_hashes(characters, _character_kinds())


def minhash_bands(words: np.ndarray) -> np.ndarray:
    """Two texts share a given band with the chance J⁸, where J is the Jaccard similarity of their word 5-grams."""
    return _bands(run_hashes(words, min(SHINGLE_WORDS, len(words))), _FACTORS, _OFFSETS)


@cache
def _character_kinds() -> np.ndarray:
    is_letter = [unicodedata.category(chr(code))[0] in "LNM" for code in range(0x10000)]
    kinds = np.where(is_letter, LETTER, SEPARATOR).astype(np.uint8)
    for first, last in UNSPACED_SCRIPTS:
        kinds[first : last + 1] *= WHOLE_WORD
    return kinds


@numba.njit(**COMPILE)
def _mixed(state: np.uint64, value: np.uint64) -> np.uint64:
    state = (state ^ value) * MULTIPLIER
    return state ^ (state >> uint64(29))


@numba.njit(**COMPILE)
def _word_hashes(characters: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(characters), dtype=np.uint64)
    count, previous = 0, SEPARATOR
    for character in characters:
        kind = kinds[character] if character < len(kinds) else WHOLE_WORD  # emoji and rare Chinese characters
        if kind == LETTER and previous == LETTER:
            hashes[count - 1] = _mixed(hashes[count - 1], uint64(character))
        elif kind != SEPARATOR:
            hashes[count] = _mixed(MULTIPLIER, uint64(character))
            count += 1
        previous = kind
    return hashes[:count]


@numba.njit(**COMPILE)
def run_hashes(words: np.ndarray, width: int) -> np.ndarray:
    """Of each run of `width` words."""
    hashes = np.full(max(len(words) - width + 1, 0), uint64(width), dtype=np.uint64)
    for offset in range(width):
        for start in range(len(hashes)):
            hashes[start] = _mixed(hashes[start], words[start + offset])
    return hashes


@numba.njit(**COMPILE)
def _bands(shingles: np.ndarray, factors: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    values = (shingles >> uint64(32)).astype(np.uint32)
    bands = np.zeros(BANDS, dtype=np.uint64)
    for index in range(BANDS * ROWS):
        factor, offset, least = factors[index], offsets[index], uint32(0xFFFFFFFF)
        for place in range(len(values)):
            least = min(least, uint32(values[place] * factor + offset))
        bands[index // ROWS] = _mixed(bands[index // ROWS], uint64(least))
    return bands
