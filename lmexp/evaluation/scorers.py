"""Measures of one answer."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

from lmexp.checks import UserError
from lmexp.data.chat.messages import final_answer
from lmexp.tracking.keys import flatten
from lmexp.tracking.user_code import import_function

Scorer = Callable[[str, str, str], float]  # prediction, reference, prompt
MEASURES = ("exact_match", "rouge_l", "mean_length", "stop_rate", "repetition")
REPETITION_ORDER = 4
# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")
# As in -1,234.5 or 3/4. A minus that follows a number or a word is a subtraction or a hyphen.
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/[1-9]\d*)?|(?<![\w.])\.\d+)"
)
RESULT_MARK = re.compile(r"####(?= *-?[\d.,/]+ *$)|\\boxed\{", re.MULTILINE)  # not a Markdown heading
JSON_STRING = re.compile(r'\s*".*"\s*')
LONGEST_NUMBER = 1000  # characters


def words(text: str) -> list[str]:
    """Runs of letters, digits and marks. A regular expression's \\w would drop the vowel signs of Hindi."""
    kept = "".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in text.casefold())
    return UNSPACED.sub(r" \g<0> ", kept).split()


def as_compared(text: str, under_schema: bool) -> str:
    """What the built-in scorers see of an answer or its reference. A schema's enum puts a label in quotes."""
    answer = final_answer(text)
    if under_schema and JSON_STRING.fullmatch(answer):
        with suppress(ValueError):
            return json.loads(answer)
    return answer


def normalized(text: str) -> str:
    """Without letter case or extra white space."""
    return " ".join(text.casefold().split())


def exact_match(prediction: str, reference: str, prompt: str = "") -> float:
    return float(normalized(prediction) == normalized(reference))


def rouge_l(prediction: str, reference: str, prompt: str = "") -> float:
    """F1 of the longest common subsequence of words, without stemming."""
    ours, theirs = words(prediction), words(reference)
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        above, lengths = lengths, [0]
        for index, other in enumerate(theirs):
            lengths.append(above[index] + 1 if word == other else max(above[index + 1], lengths[-1]))
    return 2 * lengths[-1] / (len(ours) + len(theirs)) if lengths[-1] else 0.0


def word_error_rate(transcripts: Sequence[tuple[str, str]]) -> float:
    """Over (reference, hypothesis) pairs: words substituted, dropped or added, for each reference word."""
    errors = total = 0
    for reference, hypothesis in transcripts:
        expected, found = words(reference), words(hypothesis)
        distances = list(range(len(found) + 1))
        for word in expected:
            above, distances = distances, [distances[0] + 1]
            for index, other in enumerate(found):
                distances.append(min(above[index] + (word != other), above[index + 1] + 1, distances[-1] + 1))
        errors, total = errors + distances[-1], total + len(expected)
    return errors / max(total, 1)


def repetition(tokens: Sequence[Any]) -> float:
    """The share of 4-grams that repeat an earlier one."""
    grams = [
        tuple(tokens[start : start + REPETITION_ORDER]) for start in range(len(tokens) - REPETITION_ORDER + 1)
    ]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def final_number(prediction: str, reference: str, prompt: str = "") -> float:
    """Whether both end in the same number. One that follows #### or stands in \\boxed{} outranks the last."""
    said, expected = _final_number(prediction), _final_number(reference)
    return float(said is not None and said == expected)


def _final_number(text: str) -> Fraction | None:
    plain = final_answer(text).replace("−", "-").replace("$", "").replace("{,}", ",")
    plain = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", plain)
    _, *marked = RESULT_MARK.split(plain)
    after_mark = NUMBER.findall(marked[-1]) if marked else []
    numbers = after_mark or NUMBER.findall(plain)[-1:]
    return Fraction(numbers[0].replace(",", "")[:LONGEST_NUMBER]) if numbers else None


def json_fields(prediction: str, reference: str, prompt: str = "") -> float:
    """The share of the reference's fields that the answer has right. A reference without any is one field."""
    matches = field_matches(prediction, reference)
    if not matches:
        return exact_match(final_answer(prediction), final_answer(reference))
    return sum(matches.values()) / len(matches)


def field_matches(prediction: str, reference: str) -> dict[str, bool]:
    """For each field of the reference's JSON object, whether the answer has it. A nested one is named as a.b."""
    said, expected = _json_fields(prediction), _json_fields(reference)
    return {name: name in said and _same_value(said[name], value) for name, value in expected.items()}


def _json_fields(text: str) -> dict[str, Any]:
    """Of the object that starts at the first brace, so that a code fence or a sentence around it does no harm."""
    _, brace, rest = final_answer(text).partition("{")
    try:
        return dict(flatten(json.JSONDecoder().raw_decode(brace + rest)[0]))
    except (ValueError, RecursionError):
        return {}


def _same_value(said: Any, expected: Any) -> bool:
    if isinstance(said, str) and isinstance(expected, str):
        return bool(exact_match(said, expected))
    if isinstance(said, list) and isinstance(expected, list):
        return len(said) == len(expected) and all(map(_same_value, said, expected))
    if isinstance(said, dict) and isinstance(expected, dict):
        return said.keys() == expected.keys() and all(_same_value(said[key], expected[key]) for key in said)
    return said == expected and isinstance(said, bool) == isinstance(expected, bool)  # Python has True == 1


# Each compares an answer with the row's own. They serve as scorers, as rewards and for `task.keep`.
BUILT_IN: dict[str, Scorer] = {
    "final_number": final_number,
    "json_fields": json_fields,
    "exact_match": exact_match,
    "rouge_l": rouge_l,
}


def find_function(name: str, key: str) -> tuple[str, Callable[..., Any]]:
    """Its short name, and a built-in scorer or the user's function from a name such as `my_module.my_scorer`."""
    function = BUILT_IN.get(name) or import_function(name, key, BUILT_IN)
    return re.split("[.:]", name)[-1], function


def load_scorers(names: Sequence[str]) -> dict[str, Scorer]:
    scorers: dict[str, Scorer] = {}
    for name in names:
        short, scorer = find_function(name, "scorers")
        if short in (*MEASURES, *scorers):
            raise UserError(f"scorers: {name} should be a function whose name no other measure has.")
        scorers[short] = scorer
    return scorers


def scored(
    name: str, scorer: Scorer, prediction: str, reference: str, prompt: str, under_schema: bool = False
) -> float:
    if scorer in BUILT_IN.values():
        return scorer(as_compared(prediction, under_schema), as_compared(reference, under_schema), prompt)
    try:
        return float(scorer(prediction, reference, prompt))
    except Exception as error:
        raise UserError(
            f"The scorer {name} failed ({type(error).__name__}: {error}). "
            "It takes (prediction, reference, prompt) and returns a number."
        ) from None
