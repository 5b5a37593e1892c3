"""Generated answers to held-out prompts, measured against the references."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from lmexp.data.examples import Example
from lmexp.data.tokenizer import Tokenizer
from lmexp.evaluation import wrong_answers
from lmexp.evaluation.baseline import Baseline
from lmexp.evaluation.held_out_rows import HeldOutRow, reference_of
from lmexp.evaluation.intervals import paired_difference, score_interval, with_interval
from lmexp.evaluation.scorers import (
    BUILT_IN,
    MEASURES,
    Scorer,
    as_compared,
    exact_match,
    repetition,
    rouge_l,
    scored,
)
from lmexp.evaluation.wrong_answers import Case
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.grammars import Schema
from lmexp.inference.requests import Generation, Request
from lmexp.inference.sampling import Sampling
from lmexp.runtime.files import as_json_values, to_json, write_text
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console
from lmexp.tracking.run import Run

Row = dict[str, Any]  # of predictions.jsonl
OWN_KEYS = ("domain", "prompt", "reference", "prediction", "finish_reason", "scores", "baseline")
SHOWN_DOMAINS = 10


@dataclass(frozen=True)
class Scoring:
    max_new_tokens: int
    sampling: Sampling
    seed: int
    scorers: dict[str, Scorer]
    schema: Schema | None = None

    def run(
        self,
        engine: InferenceEngine,
        examples: list[Example],
        sources: list[HeldOutRow | None],
        run: Run,
        baseline: Baseline | None = None,
    ) -> dict[str, Any]:
        """Answer, measure, show the tables, save predictions.jsonl, and give the keys for result.json."""
        rows = [_question_row(example, engine.tokenizer) for example in examples]
        answers = self._answer(engine, [example.prompt for example in examples], (), "model")
        for row, answer in zip(rows, answers, strict=True):
            row |= self._answer_row(answer, row["reference"])
        try:
            self._add_scorers(rows, rows)
            if baseline:
                theirs = self._answer(baseline.engine, baseline.prompts, baseline.stop, "baseline")
                for row, answer in zip(rows, theirs, strict=True):
                    row["baseline"] = {"model": baseline.name} | self._answer_row(answer, row["reference"])
                self._add_scorers(rows, [row["baseline"] for row in rows])
        finally:  # a faulty scorer must not cost the answers
            _save(rows, sources, run)
        result = self._result(rows)
        result |= self._wrong_answers(rows, examples, sources, engine.tokenizer)
        _show(result, [*MEASURES, *self.scorers], run)
        return result

    def _wrong_answers(
        self, rows: list[Row], examples: list[Example], sources: list[HeldOutRow | None], tokenizer: Tokenizer
    ) -> dict[str, Any]:
        """Shows them, and gives their keys for result.json."""
        measure = next((name for name in self.scorers if self.scorers[name] in BUILT_IN.values()), "rouge_l")
        cases = []
        for row, example, source in zip(rows, examples, sources, strict=True):
            question = source.messages[-1]["content"] if source else tokenizer.decode(example.prompt)
            texts = self._compared(row["reference"]), self._compared(row["prediction"])
            cases.append(Case(question or "", *texts, row["scores"][measure]))
        wrong_answers.show_worst(cases, measure)
        result: dict[str, Any] = {}
        if "json_fields" in self.scorers and (fields := wrong_answers.field_scores(cases)):
            result["field_scores"] = fields
            wrong_answers.show_fields(fields)
        if confusion := wrong_answers.confusion(cases):
            result["confusion"] = confusion
            wrong_answers.show_confusion(confusion)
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

    def _answer_row(self, answer: Generation, reference: str) -> Row:
        said, expected = self._compared(answer.text), self._compared(reference)
        stopped = answer.finish_reason == "stop"
        scores = {
            "exact_match": exact_match(said, expected),
            "rouge_l": rouge_l(said, expected),
            "mean_length": len(answer.token_ids) - stopped,
            "stop_rate": float(stopped),
            "repetition": repetition(answer.token_ids),
        }
        return {"prediction": answer.text, "finish_reason": answer.finish_reason, "scores": scores}

    def _compared(self, text: str) -> str:
        return as_compared(text, self.schema is not None)

    def _add_scorers(self, questions: list[Row], answers: list[Row]) -> None:
        for question, answer in zip(questions, answers, strict=True):
            texts = answer["prediction"], question["reference"], question["prompt"]
            for name, scorer in self.scorers.items():
                answer["scores"][name] = scored(name, scorer, *texts, self.schema is not None)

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
        return result | {
            "baseline": _means(theirs),
            "baseline_model": theirs[0]["model"],
            "difference": differences,
        }


def _question_row(example: Example, tokenizer: Tokenizer) -> Row:
    prompt = tokenizer.decode(example.prompt, skip_special_tokens=False)
    return {"domain": example.domain, "prompt": prompt, "reference": reference_of(example, tokenizer)}


def _save(rows: list[Row], sources: list[HeldOutRow | None], run: Run) -> None:
    lines = []
    for row, source in zip(rows, sources, strict=True):
        columns = as_json_values(source.columns) if source else {}
        others = {name: value for name, value in columns.items() if name not in OWN_KEYS}
        lines.append(to_json(row | others) + "\n")
    write_text(run.folder / "predictions.jsonl", "".join(lines))


def _columns(rows: list[Row]) -> dict[str, list[float]]:
    return {name: [row["scores"][name] for row in rows] for name in rows[0]["scores"]}


def _means(rows: list[Row]) -> dict[str, Any]:
    return {name: fmean(values) for name, values in _columns(rows).items()}


def _show(result: dict[str, Any], names: list[str], run: Run) -> None:
    groups = [*result["domain_scores"].items(), ("overall", result)]
    lines = [[domain, *(scores[name] for name in names)] for domain, scores in groups]
    if len(result["domain_scores"]) > SHOWN_DOMAINS:
        worst = sorted(lines[:-1], key=lambda line: line[1 + names.index("rouge_l")])[:SHOWN_DOMAINS]
        console.table(f"The {SHOWN_DOMAINS} worst domains; result.json has all", ["domain", *names], worst)
    elif len(result["domain_scores"]) > 1:
        console.table("By domain", ["domain", *names], lines[:-1])
    run.wandb.table("previews/scores", ["domain", *names], lines, step=None)

    columns = {
        "measure": names,
        "overall": [with_interval(result[name], result["intervals"][name]) for name in names],
    }
    if "baseline" in result:
        columns[f"baseline: {result['baseline_model']}"] = [
            f"{result['baseline'][name]:.3f}" for name in names
        ]
        columns["difference"] = [with_interval(**result["difference"][name], sign="+") for name in names]
    title = f"Answers to {result['scored']} held-out prompts, with 95% intervals"
    console.table(title, list(columns), zip(*columns.values(), strict=True))
