import itertools
import random

import pytest

from lmexp.evaluation.scorers import as_compared, exact_match, final_number, repetition, rouge_l


def test_known_values():
    assert rouge_l("Police killed the gunman.", "police kill the gunman") == 0.75
    assert rouge_l("the gunman kill police", "police killed the gunman") == 0.5
    assert rouge_l("", "a") == rouge_l("", "") == 0
    assert rouge_l("東京です", "京都です") == 0.75
    assert exact_match(" Paris\n", "paris") == 1 and exact_match("-1", "1") == 0
    assert exact_match('"Paris"', "Paris") == 0
    assert as_compared(' "caf\\u00e9"', under_schema=True) == "café"
    assert as_compared('"a" or "b"', under_schema=True) == '"a" or "b"'
    assert repetition([1, 2, 3, 4] * 2) == pytest.approx(1 / 5) and repetition([1]) == 0


@pytest.mark.parametrize("seed", range(20))
def test_rouge_l_against_every_subsequence(seed):
    pick = random.Random(seed)
    ours, theirs = (pick.choices("abc", k=pick.randint(1, 7)) for _ in range(2))
    common = max(
        n for n in range(8) if set(itertools.combinations(ours, n)) & set(itertools.combinations(theirs, n))
    )
    assert rouge_l(" ".join(ours), " ".join(theirs)) == pytest.approx(2 * common / (len(ours) + len(theirs)))


def test_vowel_signs_belong_to_their_word():
    assert rouge_l("की", "का") == 0 and rouge_l("मेरी किताब", "मेरा किताब") == 0.5


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("So she sold 72.", "48+24 = <<48+24=72>>72 clips in 2 months.\n#### 72", 1),
        ("It costs $1,234.50", "#### 1234.5", 1),
        ("\\boxed{\\frac{1}{2}} of the 8", ".5", 1),
        ("#### Step 1: add\n3+4=7\n#### Step 2: double\nIt is 14.", "#### 14\nOut of 20.", 1),
        ("10-4", "4", 1),
        ("It is -4", "4", 0),
        ("It is −$4", "-4", 1),
        ("1,2,3", "3", 1),
        ("<think>Is it 7?</think>No idea.", "7", 0),
        ("none", "none", 0),
        ("1/0", "0", 1),
    ],
)
def test_the_final_number(prediction, reference, expected):
    assert final_number(prediction, reference) == expected
