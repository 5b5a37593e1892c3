"""`task=generate` at a terminal: answers as they are written, and prompts as they are typed."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from lmexp.checks import UserError
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.requests import Generation, Request
from lmexp.tracking import console

HELP = {
    "/reset": "start a new conversation, as an empty line does",
    "/exit": "leave, as Ctrl-D does",
    "Ctrl-C": "stop the answer",
    "↑ and ↓": "earlier prompts",
}
ENDINGS = {"length": " […]", "context": " [the context is full]"}


def show(prompts: list[str], chat: bool, stream: Iterator[tuple[int, str, Generation]]) -> list[Generation]:
    """Stream the prompts in order. Those behind the one on screen are decoded with it, and catch up."""
    generations: dict[int, Generation] = {}
    for index, prompt in enumerate(prompts):
        console.say(f"\n{prompt}" if prompt else "", "bold", end="\n" if chat and prompt else "")
        generation = generations.get(index, Generation())
        console.say(generation.text, end="")
        while not generation.finish_reason:
            owner, piece, generations[owner] = next(stream)
            if owner == index:
                generation = generations[index]
                console.say(piece, end="")
        console.say(ENDINGS.get(generation.finish_reason, ""), "dim")
    return [generations[index] for index in range(len(prompts))]


def converse(
    engine: InferenceEngine, chat: bool, request: Callable[[list[int], int], Request], seed: int, system: str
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
            console.say("A new conversation." if chat else "", "dim")
            continue
        asked, started = [*turns, {"role": "user", "content": prompt}], time.perf_counter()
        try:
            tokens = engine.encode_chat(asked, system=system) if chat else engine.encode(prompt)
            stream = engine.decode([request(tokens, line_seed)])
            [generation] = show(["" if chat else prompt], chat, stream)
        except UserError as error:
            console.error(str(error))
        except KeyboardInterrupt:  # ends this answer only
            console.say()
        else:
            seconds += time.perf_counter() - started
            pairs.append((prompt, generation))
            turns = [*asked, {"role": "assistant", "content": generation.text}]
    return pairs, seconds
