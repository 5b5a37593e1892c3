"""Generated answers to held-out prompts, measured against the references."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from lmexp.data.chat.messages import final_answer
from lmexp.data.examples import Example
from lmexp.data.tokenizer import Tokenizer
from lmexp.evaluation.intervals import paired_difference, score_interval, with_interval
from lmexp.evaluation.scorers import MEASURES, Scorer, exact_match, repetition, rouge_l, scored
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.grammars import Schema
from lmexp.inference.requests import Generation, Request
from lmexp.inference.sampling import Sampling
from lmexp.runtime.files import to_json, write_text
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console
from lmexp.tracking.run import Run

Row = dict[str, Any]  # of predictions.jsonl


class Baseline(NamedTuple):
    engine: InferenceEngine
    prompts: list[list[int]]  # the same conversations, in its own tokens
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class Scoring:
    max_new_tokens: int
    sampling: Sampling
    seed: int
    scorers: dict[str, Scorer]
    schema: Schema | None = None

    def run(
        self, engine: InferenceEngine, examples: list[Example], run: Run, baseline: Baseline | None = None
    ) -> dict[str, Any]:
        """Answer, measure, show the tables, save predictions.jsonl, and give the keys for result.json."""
        rows = [_question_row(example, engine.tokenizer) for example in examples]
        answers = self._answer(engine, [example.prompt for example in examples], (), "model")
        for row, answer in zip(rows, answers, strict=True):
            row |= _answer_row(answer, row["reference"])
        try:
            self._add_scorers(rows, rows)
            if baseline:
                for row, answer in zip(rows, self._answer(*baseline, "baseline"), strict=True):
                    row["baseline"] = _answer_row(answer, row["reference"])
                self._add_scorers(rows, [row["baseline"] for row in rows])
        finally:  # a faulty scorer must not cost the answers
            write_text(run.folder / "predictions.jsonl", "".join(to_json(row) + "\n" for row in rows))
        result = self._result(rows)
        _show(result, [*MEASURES, *self.scorers], run)
        return result

    def _answer(
        self, engine: InferenceEngine, prompts: list[list[int]], stop: Sequence[str], role: str
    ) -> list[Generation]:
        grammar, requests = engine.grammar_for(self.schema), []
        for index, prompt in enumerate(prompts):
            request = Request(
                prompt, self.max_new_tokens, self.sampling, derive_seed(self.seed, "score", index)
            )
            requests.append(replace(request, grammar=grammar) if grammar else replace(request, stop=stop))
        answers = engine.complete(requests, label=f"The {role} answers")
        endings = {
            "length": f"at {self.max_new_tokens} tokens. Raise task.max_new_tokens to score them whole",
            "context": "by the end of its context",
        }
        for reason, ending in endings.items():
            if cut := sum(answer.finish_reason == reason for answer in answers):
                console.warn(f"{cut} of the {role}'s {len(answers)} answers were cut off {ending}.")
        return answers

    def _add_scorers(self, questions: list[Row], answers: list[Row]) -> None:
        for question, answer in zip(questions, answers, strict=True):
            texts = answer["prediction"], question["reference"], question["prompt"]
            for name, scorer in self.scorers.items():
                answer["scores"][name] = scored(name, scorer, *texts)

    def _result(self, rows: list[Row]) -> dict[str, Any]:
        scores = _columns(rows)
        result: dict[str, Any] = _means(rows) | {"scored": len(rows), "domain_scores": {}, "intervals": {}}
        for domain in sorted({row["domain"] for row in rows}):
            result["domain_scores"][domain] = _means([row for row in rows if row["domain"] == domain])
        for name, values in scores.items():
            interval = score_interval(values)
            result["intervals"][name] = list(interval) if interval else None
        if "baseline" not in rows[0]:
            return result
        theirs = [row["baseline"] for row in rows]
        differences = {
            name: paired_difference(scores[name], values) for name, values in _columns(theirs).items()
        }
        return result | {"baseline": _means(theirs), "difference": differences}


def _question_row(example: Example, tokenizer: Tokenizer) -> Row:
    reference = tokenizer.decode([token for token in example.answer if token not in tokenizer.stop_ids])
    prompt = tokenizer.decode(example.prompt, skip_special_tokens=False)
    return {"domain": example.domain, "prompt": prompt, "reference": reference}


def _answer_row(answer: Generation, reference: str) -> Row:
    said, expected = final_answer(answer.text), final_answer(reference)
    stopped = answer.finish_reason == "stop"
    scores = {
        "exact_match": exact_match(said, expected),
        "rouge_l": rouge_l(said, expected),
        "mean_length": len(answer.token_ids) - stopped,
        "stop_rate": float(stopped),
        "repetition": repetition(answer.token_ids),
    }
    return {"prediction": answer.text, "finish_reason": answer.finish_reason, "scores": scores}


def _columns(rows: list[Row]) -> dict[str, list[float]]:
    return {name: [row["scores"][name] for row in rows] for name in rows[0]["scores"]}


def _means(rows: list[Row]) -> dict[str, Any]:
    return {name: fmean(values) for name, values in _columns(rows).items()}


def _show(result: dict[str, Any], names: list[str], run: Run) -> None:
    groups = [*result["domain_scores"].items(), ("overall", result)]
    lines = [[domain, *(scores[name] for name in names)] for domain, scores in groups]
    console.table(f"Answers to {result['scored']} held-out prompts", ["domain", *names], lines)
    run.wandb.table("previews/scores", ["domain", *names], lines, step=None)

    columns = {
        "measure": names,
        "overall": [with_interval(result[name], result["intervals"][name]) for name in names],
    }
    if "baseline" in result:
        columns["baseline"] = [f"{result['baseline'][name]:.3f}" for name in names]
        columns["difference"] = [with_interval(**result["difference"][name], sign="+") for name in names]
    console.table("With 95% intervals", list(columns), zip(*columns.values(), strict=True))
