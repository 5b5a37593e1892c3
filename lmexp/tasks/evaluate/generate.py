"""`task=generate`: continue prompts, or talk to the model."""

import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lmexp.checks import Count, UserError, listed
from lmexp.data.readers.prompts import check_system, read_prompts
from lmexp.inference.engine import InferenceEngine, warm_up
from lmexp.inference.requests import Generation, Request, acceptance_rate
from lmexp.inference.sampling import Sampling
from lmexp.models.sources import Pretrained
from lmexp.runtime.files import digest
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console
from lmexp.tracking.metric import Metric

DEFAULT_PROMPTS = {False: "The", True: "What can you do?"}  # by `chat`, when nobody is there to type one
HELP = {
    "/reset": "start a new conversation, as an empty line does",
    "/exit": "leave, as Ctrl-D does",
    "Ctrl-C": "stop the answer",
    "↑ and ↓": "earlier prompts",
}
ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}
ENDINGS = {"length": " […]", "context": " [the context is full]"}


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

    headline = Metric("tokens_per_second", higher_is_better=True)
    location_keys = ("draft",)
    reads_data = None

    def run(self, job: Job) -> dict[str, Any]:
        sampling = Sampling.of(self.temperature, self.top_p, self.top_k, self.repetition_penalty, self.min_p)
        check_system(self.system, self.chat)
        stop = self._unescaped(listed(self.stop))
        [system] = self._unescaped([self.system or ""])
        if isinstance(self.prompts, str):
            prompts = read_prompts(self.prompts, job.config["data"].get("encoding"))
        else:
            prompts = self._unescaped(self.prompts or [])
        if not prompts and not sys.stdin.isatty():
            prompts = [DEFAULT_PROMPTS[self.chat]]
            console.say(
                "No task.prompts were given and there is no terminal to ask at, so this prompt is a default."
            )
        engine = job.engine(self.draft, self.draft_length)

        def request(tokens: list[int], seed: int = job.settings.seed) -> Request:
            return Request(tokens, self.max_new_tokens, sampling, seed, stop)

        requests = [request(engine.encode(prompt, self.chat, system)) for prompt in prompts or [""]]
        stream = engine.decode(requests)  # refuses a prompt that is too long, before the run starts
        fingerprints = {"model": job.model.fingerprint, "input": digest([each.prompt for each in requests])}
        job.run.start(fingerprints | ({"draft": Pretrained(self.draft).fingerprint} if self.draft else {}))
        longest = min(max(len(each.prompt) for each in requests) + self.max_new_tokens, engine.target.context)
        if engine.draft and engine.draft.context < longest:
            console.warn(
                f"The draft's context is {engine.draft.context} tokens. Past that it proposes nothing."
            )
        warm_up(engine, requests[0].prompt[0], sampling)

        if prompts:
            started = time.perf_counter()
            pairs = list(zip(prompts, self._show(prompts, stream), strict=True))
            seconds = time.perf_counter() - started
        else:
            pairs, seconds = self._converse(engine, request, job.settings.seed, system)

        generations = [{"prompt": prompt, **generation.as_result()} for prompt, generation in pairs]
        speed = sum(len(generation.token_ids) for _, generation in pairs) / seconds if pairs else 0.0
        rate = acceptance_rate([generation for _, generation in pairs])
        accepted = "" if rate is None else f", {rate:.0%} of the draft's tokens accepted"
        console.say(f"\n{speed:,.1f} tokens/s{accepted}", "dim")
        columns = ("prompt", "text", "finish_reason")
        rows = [[row[key] for key in columns] for row in generations]
        job.run.wandb.table("previews/generations", columns, rows, None)
        drafted = {"acceptance_rate": rate} if self.draft else {}
        return {"generations": generations, "tokens_per_second": speed, **drafted}

    def _unescaped(self, texts: list[str]) -> list[str]:
        if self.escapes:
            return [re.sub(r"\\[nt\\]", lambda match: ESCAPES[match[0]], text) for text in texts]
        if self.escapes is None and any("\\n" in text for text in texts):
            console.warn("\\n is taken as two characters. For a new line, add task.escapes=true.")
        return texts

    def _show(self, prompts: list[str], stream: Iterator[tuple[int, str, Generation]]) -> list[Generation]:
        """Stream the prompts in order. Those behind the one on screen are decoded with it, and catch up."""
        generations: dict[int, Generation] = {}
        for index, prompt in enumerate(prompts):
            console.say(f"\n{prompt}" if prompt else "", "bold", end="\n" if self.chat and prompt else "")
            generation = generations.get(index, Generation())
            console.say(generation.text, end="")
            while not generation.finish_reason:
                owner, piece, generations[owner] = next(stream)
                if owner == index:
                    generation = generations[index]
                    console.say(piece, end="")
            console.say(ENDINGS.get(generation.finish_reason, ""), "dim")
        return [generations[index] for index in range(len(prompts))]

    def _converse(
        self, engine: InferenceEngine, request: Callable[[list[int], int], Request], seed: int, system: str
    ) -> tuple[list[tuple[str, Generation]], float]:
        """Prompts typed at the terminal, with their generations, and the seconds spent on those."""
        with suppress(ImportError):  # Windows has none, and its console keeps a history itself
            import readline  # noqa: F401  (gives input() line editing and a history)
        console.say("Type a prompt, or /help.")
        pairs, turns, seconds = [], list[dict[str, str]](), 0.0
        seeds = itertools.count(seed)
        while True:
            try:
                prompt = input("\n> ")
            except (EOFError, KeyboardInterrupt):
                break
            line_seed = next(seeds)
            command = prompt.strip().lower()
            if command == "/exit":
                break
            if command == "/help":
                console.facts("Commands", HELP)
                continue
            if command in ("", "/reset"):
                turns = []
                console.say("A new conversation." if self.chat else "", "dim")
                continue
            asked, started = [*turns, {"role": "user", "content": prompt}], time.perf_counter()
            try:
                tokens = engine.encode_chat(asked, system=system) if self.chat else engine.encode(prompt)
                stream = engine.decode([request(tokens, line_seed)])
                [generation] = self._show(["" if self.chat else prompt], stream)
            except UserError as error:
                console.error(str(error))
            except KeyboardInterrupt:  # ends this answer only
                console.say()
            else:
                seconds += time.perf_counter() - started
                pairs.append((prompt, generation))
                turns = [*asked, {"role": "assistant", "content": generation.text}]
        return pairs, seconds
