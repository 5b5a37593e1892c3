"""Whether a draft's own text is language. The yardstick is the target's text for the same prompts."""

import math
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmexp.evaluation.drafts.agreement import Comparison
from lmexp.evaluation.loss import perplexity
from lmexp.evaluation.scorers import repetition
from lmexp.inference.requests import Generation

FEWEST_NEW_GRAMS = 0.5  # as a multiple of the target's share of them
FEWER_LETTERS = 0.3  # than the target's share
WAY_TO_GUESSING = 1 / 3  # from the target's loss on its own text to that of a uniform guess


class Measures(NamedTuple):
    repetition: float  # the share of 4-grams of tokens that repeat an earlier one
    letter_share: float  # of the characters other than white space
    perplexity: float  # the target's


def judge(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Each model's measures, and the draft's faults. A coherent draft has none."""
    target = _measure([(each.target.generation, each.target_loss) for each in comparisons])
    draft = _measure([(each.draft.generation, each.draft_loss) for each in comparisons])
    guessing = math.exp(comparisons[0].guessing_loss)
    ceiling = target.perplexity * max(guessing / target.perplexity, 1) ** WAY_TO_GUESSING
    checks = {
        "it repeats itself": 1 - draft.repetition < FEWEST_NEW_GRAMS * (1 - target.repetition),
        "it has few letters": draft.letter_share < target.letter_share - FEWER_LETTERS,
        "the target finds it unlikely": draft.perplexity > ceiling,
    }
    faults = [fault for fault, found in checks.items() if found]
    return {"target": target._asdict(), "draft": draft._asdict(), "faults": faults}


def _measure(outputs: Sequence[tuple[Generation, float]]) -> Measures:
    characters = "".join("".join(generation.text.split()) for generation, _ in outputs)
    # Marks count too: they are the vowels of scripts such as Devanagari.
    letters = sum(unicodedata.category(character)[0] in "LM" for character in characters)
    loss = sum(loss for _, loss in outputs) / sum(len(generation.token_ids) for generation, _ in outputs)
    return Measures(
        statistics.fmean(repetition(generation.token_ids) for generation, _ in outputs),
        letters / max(len(characters), 1),
        perplexity(loss),
    )
