"""lm-eval's benchmarks, with lmexp as its model. Importing this needs the `benchmarks` extra."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from lmexp.checks import UserError, first_line, suggestion
from lmexp.data.chat.template import any_of
from lmexp.evaluation.benchmarks.examinee import Examinee
from lmexp.evaluation.benchmarks.suite import Answer
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.reasoning import opens_reasoning, split_reasoning
from lmexp.inference.requests import Generation, Request
from lmexp.inference.sampling import Sampling
from lmexp.runtime.files import digest, file_digest
from lmexp.tracking import console

# A task's accuracy is the first of these that it reports.
ACCURACIES = ("acc", "exact_match", "acc_norm", "em", "prompt_level_strict_acc")
SAMPLING_KEYS = ("top_p", "top_k", "repetition_penalty", "min_p")
GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", *SAMPLING_KEYS}
# lm-eval's own defaults, so that the questions and their shots are those of its command line.
LOADING_SEED, SHOTS_SEED = 0, 1234


class HarnessModel(LM):
    """For lm-eval's `simple_evaluate(model=…)`."""

    tokenizer_name = "lmexp"  # lm-eval wants one for a cache that is not used here

    def __init__(self, examinee: Examinee) -> None:
        super().__init__()
        self.examinee = examinee

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        if not self.examinee.chat:
            raise UserError("apply_chat_template needs an Examinee with chat=True.")
        if add_generation_prompt:
            return self.examinee.prompt(chat_history)
        return self.examinee.prompt(chat_history[:-1], opening=chat_history[-1]["content"])

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return self.examinee.log_likelihood([request.args for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        raise UserError("This benchmark measures perplexity. Use task=loss with its text.")

    def generate_until(self, requests: list[Any]) -> list[str]:
        engine, prepared, changes = self.examinee.engine, [], Counter[str]()
        for index, (context, given) in enumerate(request.args for request in requests):
            options = normalize_gen_kwargs(given)
            length = min(options["max_gen_toks"], engine.target.context // 2)
            prompt, room = self.examinee.encode(context), engine.target.context - length
            if len(prompt) > room:
                changes["lose their start, to fit the model's context"] += 1
            if length < options["max_gen_toks"]:
                changes[f"get only {length} new tokens, half of the model's context"] += 1
            for name in options.keys() - GENERATION_KEYS:
                changes[f"ask for {name}, which lmexp ignores"] += 1
            sampling = Sampling.of(options.get("temperature", 0), *map(options.get, SAMPLING_KEYS))
            stop = [text for text in options["until"] if text]
            prepared.append(Request(prompt[-room:], length, sampling, index, stop))
        for change, count in changes.items():
            console.warn(f"{count:,} of {len(requests):,} prompts {change}.")
        return _answers(engine, prepared)


def _answers(engine: InferenceEngine, requests: list[Request]) -> list[str]:
    """Without any reasoning. A stop string ends the answer, so one within the reasoning does not count."""

    def split(request: Request, generation: Generation) -> tuple[str, str]:
        return split_reasoning(engine.tokenizer, request.prompt, generation.text)

    generations = engine.complete(requests, label="Answering")
    stopped_early = []
    for index, (request, generation) in enumerate(zip(requests, generations, strict=True)):
        answer = split(request, generation)[1]
        has_reasoned = answer != generation.text or opens_reasoning(engine.tokenizer, request.prompt)
        is_by_string = (
            generation.finish_reason == "stop" and generation.token_ids[-1] not in engine.tokenizer.stop_ids
        )
        if has_reasoned and is_by_string and not answer:
            stopped_early.append(index)
    if stopped_early:
        again = engine.complete(
            [replace(requests[index], stop=()) for index in stopped_early], label="Reasoning"
        )
        for index, generation in zip(stopped_early, again, strict=True):
            generations[index] = generation

    answers, unfinished = [], 0
    for request, generation in zip(requests, generations, strict=True):
        thought, answer = split(request, generation)
        unfinished += bool(thought and not answer)
        answers.append(any_of(request.stop).split(answer, maxsplit=1)[0])
    if unfinished:
        console.warn(
            f"{unfinished:,} of {len(requests):,} answers ended within the model's reasoning, and count as empty. "
            "Raise the benchmark's max_gen_toks, or switch reasoning off in tokenizer.template_args."
        )
    return answers


class HarnessSuite:
    """A task, or all tasks of a group, by its name or its YAML file."""

    def __init__(self, spec: str, shots: int | None, samples: int | None) -> None:
        file = Path(spec).expanduser() if spec.endswith(".yaml") else None
        self.name, self.samples = file.stem if file else spec, samples
        self.loaded = _load(spec, file)
        for name, task in self.loaded["tasks"].items():
            _check_task(name, task)
            if shots and task.get_config("num_fewshot") == 0:
                console.warn(f"{name} is defined without shots, so it ignores task.shots.")
            elif shots is not None or task.get_config("num_fewshot") is None:
                task.set_config("num_fewshot", shots or 0)
        tasks = self.loaded["tasks"].values()
        asked = [list(map(str, itertools.islice(task.eval_docs, samples))) for task in tasks]
        self.fingerprint = digest(asked, file_digest(file) if file else None)

    def answers(self, examinee: Examinee) -> list[Answer]:
        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(SHOTS_SEED)
        with _explained(f"run {self.name}", "Check task.shots and the task's rows"):
            found = evaluate(
                HarnessModel(examinee),
                self.loaded,
                limit=self.samples,
                bootstrap_iters=0,
                system_instruction=examinee.system,
                apply_chat_template=examinee.chat,
                fewshot_as_multiturn=examinee.chat,
            )
        return [
            _answer(sample, self.loaded["tasks"][name])
            for name, samples in found["samples"].items()
            for sample in samples
            if sample["filter"] == samples[0]["filter"]  # the first way to extract an answer
        ]


@cache
def _standard_tasks() -> Any:
    return TaskManager()  # which reads thousands of files


def _load(spec: str, file: Path | None) -> Any:
    if file and not file.is_file():
        raise UserError(f"benchmarks: there is no file {spec}.")
    manager = TaskManager(include_defaults=False) if file else _standard_tasks()
    if not file and spec not in manager.all_tasks:
        fix = suggestion(spec, manager.all_tasks) or " `lm-eval ls tasks` lists them."
        raise UserError(f"benchmarks: {spec} is neither a file nor a benchmark of lm-eval.{fix}")
    random.seed(LOADING_SEED)  # some tasks shuffle their choices
    with _explained(
        f"load {spec}", "Check the network and the task's definition, or give your questions as a file"
    ):
        return manager.load(str(file or spec))


@contextmanager
def _explained(action: str, fix: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a task's own code and its download can raise anything
        reason = first_line(error)
        raise UserError(
            f"benchmarks: lm-eval cannot {action} ({type(error).__name__}: {reason}). {fix}."
        ) from None


def _check_task(name: str, task: Any) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(
            f"benchmarks: {name} runs the code that a model writes. Run it in lm-eval, against task=serve."
        )
    if not set(task.higher_is_better()) & set(ACCURACIES):
        raise UserError(
            f"benchmarks: {name} reports {', '.join(task.higher_is_better())}, and no accuracy. "
            "For a perplexity use task=loss; for the others, run lm-eval against task=serve."
        )


def _answer(sample: dict[str, Any], task: Any) -> Answer:
    correct = next(float(sample[name]) for name in ACCURACIES if name in sample)
    correct_norm = float(sample["acc_norm"]) if "acc_norm" in sample else None
    has_choices = task.OUTPUT_TYPE == "multiple_choice"
    chance = 1 / len(task.doc_to_choice(sample["doc"])) if has_choices else None
    return Answer(_question(sample), correct, correct_norm, chance)


def _question(sample: dict[str, Any]) -> str:
    """Without the task's wording around it: the longest field that the prompt holds, or else the longest."""
    prompt = str(sample["arguments"][0][0])
    texts = [value for value in sample["doc"].values() if isinstance(value, str)]
    return max(texts, key=lambda text: (len(text.split()) > 2 and text in prompt, len(text)), default="")
