"""The built-in filters. Their thresholds are FineWeb's."""

from functools import lru_cache

import numpy as np

from lmexp.kernels.cpu.words import DIGIT, LETTER, Tokens, run_hashes, tokens_of

FEWEST_WORDS, MOST_WORDS = 50, 100_000
MOST_REPEATED_LINES, MOST_OF_ONE_PAIR = 0.3, 0.2
SHORTEST_MEAN_WORD, LONGEST_MEAN_WORD = 3, 10
FEWEST_WITH_A_LETTER = 0.8


def length(text: str) -> bool:
    return bool(FEWEST_WORDS <= np.count_nonzero(_tokens(text).kinds >= DIGIT) <= MOST_WORDS)


def repetition(text: str) -> bool:
    lines = [line for line in text.split("\n") if line]
    if len(lines) - len(set(lines)) > MOST_REPEATED_LINES * len(lines):
        return False
    tokens = _tokens(text)
    pairs = run_hashes(tokens.hashes, 2)
    distinct, counts = np.unique(pairs, return_counts=True)
    if counts.max(initial=0) < 2:  # a pair that occurs once is no repetition, however short the text is
        return True
    place = (pairs == distinct[counts.argmax()]).argmax()
    pair_length = tokens.lengths[place] + 1 + tokens.lengths[place + 1]
    return bool(counts.max() * pair_length <= MOST_OF_ONE_PAIR * len(text))


def prose(text: str) -> bool:
    """Punctuation counts among the words that lack a letter, and not towards the mean length."""
    tokens = _tokens(text)
    word_lengths = tokens.lengths[tokens.kinds >= DIGIT]
    if not len(word_lengths) or not SHORTEST_MEAN_WORD <= word_lengths.mean() <= LONGEST_MEAN_WORD:
        return False
    return bool(np.mean(tokens.kinds >= LETTER) >= FEWEST_WITH_A_LETTER)


@lru_cache(maxsize=1)  # the filters get the same text one after another
def _tokens(text: str) -> Tokens:
    return tokens_of(text)
