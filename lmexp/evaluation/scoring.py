"""Generated answers to held-out prompts, measured against the references."""

import itertools
import pkgutil
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from lmexp.checks import UserError
from lmexp.data.chat.messages import final_answer
from lmexp.data.examples import held_out_examples
from lmexp.data.store import Corpus
from lmexp.inference.engine import InferenceEngine, Request
from lmexp.inference.sampling import Sampling
from lmexp.runtime.files import to_json, write_text
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console
from lmexp.tracking.run import Run

Scorer = Callable[[str, str, str], float]  # prediction, reference, prompt
MEASURES = ("exact_match", "rouge_l", "mean_length", "stop_rate", "repetition")
REPETITION_ORDER = 4
# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")


def words(text: str) -> list[str]:
    """Runs of letters, digits and marks. A regular expression's \\w would drop the vowel signs of Hindi."""
    kept = "".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in text.casefold())
    return UNSPACED.sub(r" \g<0> ", kept).split()


def exact_match(prediction: str, reference: str) -> float:
    """Equal but for letter case and the amount of white space."""
    return float(prediction.casefold().split() == reference.casefold().split())


def rouge_l(prediction: str, reference: str) -> float:
    """F1 of the longest common subsequence of words, without stemming."""
    ours, theirs = words(prediction), words(reference)
    lengths = [0] * (len(theirs) + 1)
    for word in ours:
        above, lengths = lengths, [0]
        for index, other in enumerate(theirs):
            lengths.append(above[index] + 1 if word == other else max(above[index + 1], lengths[-1]))
    return 2 * lengths[-1] / (len(ours) + len(theirs)) if lengths[-1] else 0.0


def repetition(tokens: Sequence[Any]) -> float:
    """The share of 4-grams that repeat an earlier one."""
    grams = [
        tuple(tokens[start : start + REPETITION_ORDER]) for start in range(len(tokens) - REPETITION_ORDER + 1)
    ]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def load_scorers(names: Sequence[str]) -> dict[str, Scorer]:
    """The user's functions, from names such as `my_module.my_scorer`."""
    scorers: dict[str, Scorer] = {}
    for name in names:
        try:
            scorer = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"scorers: {name} cannot be imported ({error}). Write module.function.") from None
        short = re.split("[.:]", name)[-1]
        if not callable(scorer) or short in (*MEASURES, *scorers):
            raise UserError(f"scorers: {name} should be a function whose name no other measure has.")
        scorers[short] = scorer
    return scorers


def score_answers(
    engine: InferenceEngine,
    corpus: Corpus,
    run: Run,
    samples: int | None,
    max_new_tokens: int,
    sampling: Sampling,
    seed: int,
    scorers: dict[str, Scorer],
) -> dict[str, Any]:
    """Answer, measure, show the table, save predictions.jsonl, and give the keys for result.json."""
    decode = engine.tokenizer.decode
    examples = list(itertools.islice(held_out_examples(corpus), samples))
    requests = [
        Request(example.prompt, max_new_tokens, sampling, derive_seed(seed, "score", index))
        for index, example in enumerate(examples)
    ]
    finished = ((index, answer) for index, _, answer in engine.decode(requests) if answer.finish_reason)
    answers = dict(console.track(finished, "Answering", len(requests)))

    rows: list[dict[str, Any]] = []
    for index, example in enumerate(examples):
        answer, prompt = answers[index], decode(example.prompt, False)
        reference = decode([token for token in example.answer if token not in engine.tokenizer.stop_ids])
        said, expected = final_answer(answer.text), final_answer(reference)
        stopped = answer.finish_reason == "stop"
        scores = {
            "exact_match": exact_match(said, expected),
            "rouge_l": rouge_l(said, expected),
            "mean_length": len(answer.token_ids) - stopped,
            "stop_rate": float(stopped),
            "repetition": repetition(answer.token_ids),
        }
        texts = {"prompt": prompt, "reference": reference, "prediction": answer.text}
        rows.append(
            {"domain": example.domain, **texts, "finish_reason": answer.finish_reason, "scores": scores}
        )
    try:
        for row, (name, scorer) in itertools.product(rows, scorers.items()):
            row["scores"][name] = _call(name, scorer, row)
    finally:  # a faulty scorer must not cost the answers
        write_text(run.folder / "predictions.jsonl", "".join(to_json(row) + "\n" for row in rows))

    def means(group: list[dict[str, Any]]) -> dict[str, float]:
        return {
            name: statistics.fmean(row["scores"][name] for row in group) for name in (*MEASURES, *scorers)
        }

    domains = sorted({row["domain"] for row in rows})
    overall, by_domain = means(rows), {d: means([row for row in rows if row["domain"] == d]) for d in domains}
    lines = [[name, *scores.values()] for name, scores in [*by_domain.items(), ("overall", overall)]]
    console.table(f"Answers to {len(rows)} held-out prompts", ["domain", *overall], lines)
    run.wandb.table("previews/scores", ["domain", *overall], lines, step=None)
    return overall | {"scored": len(rows), "domain_scores": by_domain}


def _call(name: str, scorer: Scorer, row: dict[str, Any]) -> float:
    try:
        return float(scorer(row["prediction"], row["reference"], row["prompt"]))
    except Exception as error:
        raise UserError(
            f"The scorer {name} failed ({type(error).__name__}: {error}). "
            "It takes (prediction, reference, prompt) and returns a number."
        ) from None
