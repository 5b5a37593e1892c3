"""`task=generate`: continue prompts, answer a file of them, or talk to the model."""

import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lmexp.checks import Count, UserError, check_limit, listed
from lmexp.data.readers.prompts import ANSWER_FIELDS, Prompt, check_system, read_prompts
from lmexp.evaluation.scorers import BUILT_IN, Scorer, find_function, scored
from lmexp.inference.engine import InferenceEngine, warm_up
from lmexp.inference.grammars import read_schema
from lmexp.inference.reasoning import split_reasoning
from lmexp.inference.requests import Generation, Request, acceptance_rate, samples_of
from lmexp.inference.sampling import Sampling
from lmexp.models.sources import Pretrained
from lmexp.runtime.files import digest, to_json
from lmexp.runtime.seeds import derive_seed
from lmexp.tasks.evaluate.answer_file import AnswerFile, prompt_columns
from lmexp.tasks.evaluate.conversation import converse, show
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.metric import Metric

DEFAULT_PROMPTS = {False: "The", True: "What can you do?"}  # by `chat`, when nobody is there to type one
ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}
MAX_SAMPLES = 4096  # of one prompt
# With the model and the user's code, these decide a prompt's answers.
ANSWERING_KEYS = (
    "chat", "max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "min_p", "n", "keep",
)  # fmt: skip


class Asked(NamedTuple):
    prompt: Prompt
    sample: int
    request: Request


@dataclass(frozen=True)
class Generate(Task):
    prompts: list[str] | str | None
    chat: bool
    max_new_tokens: Count
    temperature: float
    top_p: float | None
    top_k: int | None
    stop: list[str] | str
    draft: str | None = None
    draft_length: Count = 3
    system: str | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None
    escapes: bool | None = None
    n: Count | None = None
    schema: str | None = None
    keep: str | None = None
    output: str | None = None

    headline = Metric("tokens_per_second", higher_is_better=True)
    location_keys = ("draft", "output")
    file_keys = ("schema",)
    code_keys = ("keep",)
    reads_data = None

    def run(self, job: Job) -> dict[str, Any]:
        sampling = Sampling.of(self.temperature, self.top_p, self.top_k, self.repetition_penalty, self.min_p)
        check_system(self.system, self.chat)
        check_limit("task.n", self.n or 1, MAX_SAMPLES)
        stop, [system] = self._unescaped(listed(self.stop)), self._unescaped([self.system or ""])
        prompts, schema = self._prompts(job), read_schema(self.schema)
        scorer = self._keeping_scorer(prompts)
        file = AnswerFile(self.output) if self.output else None
        if (self.n or 1) > 1 and sampling.is_greedy:
            console.warn("At task.temperature=0, the samples of a prompt are all the same.")
        engine = job.engine(self.draft, self.draft_length)
        grammar = engine.grammar_for(schema, stop)

        def request(tokens: list[int], seed: int = job.settings.seed) -> Request:
            return Request(tokens, self.max_new_tokens, sampling, seed, stop, grammar=grammar)

        asked = []
        for prompt in prompts or [Prompt("")]:
            try:
                tokens = self._encoded(engine, prompt, system)
                first = request(tokens, self._seed_for(tokens, job.settings.seed))
                engine.check(first)
            except UserError as error:
                raise (
                    UserError(f"{prompt.where}: {error}") if isinstance(self.prompts, str) else error
                ) from None
            asked += [Asked(prompt, *each) for each in enumerate(samples_of(first, self.n or 1))]
        fingerprints = {"model": job.model.fingerprint}
        if self.draft:
            fingerprints["draft"] = Pretrained(self.draft).fingerprint
        inputs = digest([each.request.prompt for each in asked if each.sample == 0])
        job.run.start(fingerprints | {"input": inputs})
        longest = min(
            max(len(each.request.prompt) for each in asked) + self.max_new_tokens, engine.target.context
        )
        if engine.draft and engine.draft.context < longest:
            console.warn(
                f"The draft's context is {engine.draft.context} tokens. Past that it proposes nothing."
            )
        warm_up(engine, asked[0].request.prompt[0], sampling)

        started = time.perf_counter()
        if file:
            settings = {f"task.{key}": getattr(self, key) for key in ANSWERING_KEYS} | fingerprints
            settings |= {
                "task.schema": schema,
                "task.stop": stop,
                "task.system": system,
                "seed": job.settings.seed,
            }
            settings |= {"code": digest(job.run.inputs.code), "tokenizer": engine.tokenizer.fingerprint}
            generations, result = self._write(file, settings, engine, asked, scorer, system)
            return result | self._speed(generations, time.perf_counter() - started)
        if prompts:
            stream = engine.decode([each.request for each in asked])
            generations = show([each.prompt.text for each in asked], self.chat, stream)
            seconds = time.perf_counter() - started
            kept = [pair for pair in zip(asked, generations, strict=True) if _is_kept(scorer, engine, *pair)]
            rows = [self._result_row(engine, *pair) for pair in kept]
            if scorer:
                console.say(f"\n{self.keep} keeps {len(kept):,} of the {len(asked):,} answers.")
        else:
            pairs, seconds = converse(engine, self.chat, request, job.settings.seed, system)
            generations = [generation for _, generation in pairs]
            rows = [{"prompt": prompt, **generation.as_result()} for prompt, generation in pairs]
        columns = ("prompt", "text", "finish_reason")
        job.run.wandb.table(
            "previews/generations", columns, [[row[key] for key in columns] for row in rows], None
        )
        return {"generations": rows, **self._speed(generations, seconds)}

    def _prompts(self, job: Job) -> list[Prompt]:
        """None of them means that they are typed."""
        if isinstance(self.prompts, str):
            return read_prompts(self.prompts, job.config["data"].get("encoding"))
        if self.prompts:
            return [Prompt(text) for text in self._unescaped(self.prompts)]
        if self.output or self.keep or self.n:
            raise UserError("task.n, task.keep and task.output need task.prompts: a file, or a list.")
        if sys.stdin.isatty():
            return []
        console.say(
            "No task.prompts were given and there is no terminal to ask at, so this prompt is a default."
        )
        return [Prompt(DEFAULT_PROMPTS[self.chat])]

    def _keeping_scorer(self, prompts: list[Prompt]) -> Scorer | None:
        if not self.keep:
            return None
        _, scorer = find_function(self.keep, "task.keep")
        needs_reference = self.keep in BUILT_IN
        for prompt in prompts if needs_reference else ():
            if prompt.reference is None:
                raise UserError(
                    f"{prompt.where}: task.keep={self.keep} needs the right answer, in a column named "
                    f"{' or '.join(ANSWER_FIELDS)}."
                )
        return scorer

    def _encoded(self, engine: InferenceEngine, prompt: Prompt, system: str) -> list[int]:
        if not self.chat:
            if prompt.messages:
                raise UserError("This prompt is a conversation. Add task.chat=true.")
            return engine.encode(prompt.text)
        messages, arguments = (
            prompt.messages or [{"role": "user", "content": prompt.text}],
            prompt.template_args or {},
        )
        return engine.encode_chat(messages, arguments.get("tools"), prompt.system or system, arguments)

    def _seed_for(self, tokens: list[int], seed: int) -> int:
        """With the same random numbers for every prompt, all close choices would fall one way and bias a data set.

        It follows from the prompt and not from its place, so an answer stays when rows are added.
        """
        makes_data = self.output or self.keep or self.n or self.schema
        return derive_seed(seed, "prompt", digest(tokens)) if makes_data else seed

    def _write(
        self,
        file: AnswerFile,
        settings: dict[str, Any],
        engine: InferenceEngine,
        asked: list[Asked],
        scorer: Scorer | None,
        system: str,
    ) -> tuple[list[Generation], dict[str, Any]]:
        """The new generations, without their text, and the keys of the result."""
        columns = [prompt_columns(each.prompt, system) for each in asked if each.sample == 0]
        places = [(row, sample) for row in columns for sample in range(self.n or 1)]
        generations = []
        with file.opened(settings, places):
            if file.done:
                console.say(f"{file.path} has {file.rows:,} rows. Continuing after answer {file.done:,}.")
            rest = asked[file.done :]
            finished = console.track(_in_order(engine, rest), "Answering", len(rest))
            for (row, sample), each, generation in zip(places[file.done :], rest, finished, strict=True):
                if _is_kept(scorer, engine, each, generation):
                    thought, answer = split_reasoning(engine.tokenizer, each.request.prompt, generation.text)
                    answered = {"completion": answer} | ({"reasoning_content": thought} if thought else {})
                    file.write(row | answered | {"sample": sample, "finish_reason": generation.finish_reason})
                generations.append(replace(generation, text=""))
        if cut := sum(each.finish_reason != "stop" for each in generations):
            console.warn(f"{cut:,} of {len(generations):,} answers were cut off. Raise task.max_new_tokens.")
        if not file.rows:
            console.warn(f"{self.keep} kept nothing. An answer is kept if its score is at least 1.")
        console.say(f"{file.path} has {file.rows:,} of the {len(asked):,} answers.")
        return generations, {"output": str(file.path), "answers": len(asked), "kept": file.rows}

    def _result_row(self, engine: InferenceEngine, asked: Asked, generation: Generation) -> dict[str, Any]:
        row = {"prompt": asked.prompt.text, **generation.as_result()}
        if self.schema:
            row["text"] = split_reasoning(engine.tokenizer, asked.request.prompt, generation.text)[1]
        return row | ({"sample": asked.sample} if self.n else {})

    def _speed(self, generations: list[Generation], seconds: float) -> dict[str, Any]:
        speed = sum(len(each.token_ids) for each in generations) / seconds if generations else 0.0
        rate = acceptance_rate(generations)
        accepted = "" if rate is None else f", {rate:.0%} of the draft's tokens accepted"
        console.say(f"\n{speed:,.1f} tokens/s{accepted}", "dim")
        return {"tokens_per_second": speed} | ({"acceptance_rate": rate} if self.draft else {})

    def _unescaped(self, texts: list[str]) -> list[str]:
        if self.escapes:
            return [re.sub(r"\\[nt\\]", lambda match: ESCAPES[match[0]], text) for text in texts]
        if self.escapes is None and any("\\n" in text for text in texts):
            console.warn("\\n is taken as two characters. For a new line, add task.escapes=true.")
        return texts


def _in_order(engine: InferenceEngine, asked: list[Asked]) -> Iterator[Generation]:
    finished, due = {}, 0
    for index, _, generation in engine.decode([each.request for each in asked]):
        if generation.finish_reason:
            finished[index] = generation
        while due in finished:
            yield finished.pop(due)
            due += 1


def _is_kept(scorer: Scorer | None, engine: InferenceEngine, asked: Asked, generation: Generation) -> bool:
    if scorer is None:
        return True
    answer = split_reasoning(engine.tokenizer, asked.request.prompt, generation.text)[1]
    own = asked.prompt.reference
    reference = to_json(own) if isinstance(own, list | dict | bool) else "" if own is None else str(own)
    under_schema = asked.request.grammar is not None
    return scored("task.keep", scorer, answer, reference, asked.prompt.text, under_schema) >= 1
