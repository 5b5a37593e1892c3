"""A text's words as hashes, runs of them, and MinHash. They are the same on every machine."""

import unicodedata
from functools import cache
from typing import NamedTuple

import numba
import numpy as np
from numba import uint32, uint64

from lmexp.kernels.cpu.jit import COMPILE

# The code points of scripts without spaces: Thai and Lao, Myanmar, Khmer, kana, and Chinese characters.
UNSPACED_SCRIPTS = (
    (0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF),
)  # fmt: skip
# The kinds of character. A plain mark may stand inside a token, as in don't or 3.14, and a dividing one may not.
SPACE, MARK, DIVIDING_MARK, DIGIT, LETTER, WHOLE_WORD = range(6)
DIVIDING_MARKS = ",/:=<>-"
RULE_MARKS = tuple(map(ord, "-.~^_"))  # a run of one of these is one token
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
SHINGLE_WORDS, BANDS, ROWS = 5, 14, 8
# Each pair of a factor and an offset is a permutation of the 32-bit numbers. RandomState's stream is frozen.
_FACTORS, _OFFSETS = np.random.RandomState(0).randint(2**32, size=(2, BANDS * ROWS), dtype=np.uint32)
_FACTORS |= 1


class Tokens(NamedTuple):
    """A text's words and punctuation marks, much as spaCy divides English."""

    hashes: np.ndarray
    lengths: np.ndarray
    kinds: np.ndarray  # the highest kind of character in each


def tokens_of(text: str) -> Tokens:
    return Tokens(*_tokens(*_characters(text)))


def word_hashes(text: str) -> np.ndarray:
    """A word is a run of letters and digits, in any letter case, or one character of a script without spaces."""
    composed = unicodedata.normalize("NFC", text)  # a Mac may save an accent apart from its letter
    return _word_hashes(*_characters(composed.casefold()))


def minhash_bands(words: np.ndarray) -> np.ndarray:
    """Two texts share a given band with the chance J⁸, where J is the Jaccard similarity of their word 5-grams."""
    return _bands(run_hashes(words, min(SHINGLE_WORDS, len(words))), _FACTORS, _OFFSETS)


def _characters(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Each one's code point, and its kind."""
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
    return codes, _kinds_by_code().take(codes, mode="clip")


@cache
def _kinds_by_code() -> np.ndarray:
    """The last entry stands for all beyond it, which are mostly emoji and rare Chinese characters."""
    by_category = {"L": LETTER, "M": LETTER, "N": DIGIT}
    characters = map(chr, range(0x10000))
    kinds = np.array(
        [
            SPACE if each.isspace() else by_category.get(unicodedata.category(each)[0], MARK)
            for each in characters
        ],
        dtype=np.uint8,
    )
    kinds[list(map(ord, DIVIDING_MARKS))] = DIVIDING_MARK
    for first, last in UNSPACED_SCRIPTS:
        script = kinds[first : last + 1]
        script[script == LETTER] = WHOLE_WORD
    kinds[-1] = WHOLE_WORD
    return kinds


@numba.njit(**COMPILE)
def _mixed(state: np.uint64, value: np.uint64) -> np.uint64:
    state = (state ^ value) * MULTIPLIER
    return state ^ (state >> uint64(29))


@numba.njit(**COMPILE)
def _word_hashes(codes: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(codes), dtype=np.uint64)
    count, is_in_word = 0, False
    for place in range(len(codes)):
        can_join = DIGIT <= kinds[place] <= LETTER
        if can_join and is_in_word:
            hashes[count - 1] = _mixed(hashes[count - 1], uint64(codes[place]))
        elif kinds[place] >= DIGIT:
            hashes[count] = _mixed(MULTIPLIER, uint64(codes[place]))
            count += 1
        is_in_word = can_join
    return hashes[:count]


@numba.njit(**COMPILE)
def _tokens(codes: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    hashes, lengths = np.empty(len(codes), dtype=np.uint64), np.empty(len(codes), dtype=np.int32)
    token_kinds = np.empty(len(codes), dtype=np.uint8)
    count, start = 0, 0
    while start < len(codes):
        if kinds[start] == SPACE:
            start += 1
            continue
        end = _token_end(codes, kinds, start)
        state, kind = MULTIPLIER, kinds[start]
        for place in range(start, end):
            state, kind = _mixed(state, uint64(codes[place])), max(kind, kinds[place])
        hashes[count], lengths[count], token_kinds[count] = state, end - start, kind
        count, start = count + 1, end
    return hashes[:count], lengths[:count], token_kinds[:count]


@numba.njit(**COMPILE)
def _token_end(codes: np.ndarray, kinds: np.ndarray, start: int) -> int:
    end = start + 1
    if DIGIT <= kinds[start] <= LETTER:
        for place in range(start + 1, len(codes)):
            if DIGIT <= kinds[place] <= LETTER:
                end = place + 1
            elif kinds[place] != MARK:
                break
    elif codes[start] in RULE_MARKS:
        while end < len(codes) and codes[end] == codes[start]:
            end += 1
    return end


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
