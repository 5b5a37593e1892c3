"""The prompts that one model gets, for another with a tokenizer or a chat template of its own."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lmexp.checks import UserError
from lmexp.data.chat.messages import Message
from lmexp.data.examples import Example
from lmexp.data.records import message_of
from lmexp.data.source import DataSource
from lmexp.data.tokenizer import Tokenizer
from lmexp.evaluation.scoring import Baseline
from lmexp.inference.engine import InferenceEngine
from lmexp.tracking import console

PLAIN_TURNS = {"user": "Question: {}\n", "assistant": "Answer: {}\n\n"}
Conversation = tuple[list[Message], dict[str, Any] | None]  # with its template's arguments


def as_baseline(
    engine: InferenceEngine, examples: list[Example], data: DataSource, tokenizer: Tokenizer
) -> Baseline:
    """The examples are in the tokens of `tokenizer`."""
    own = engine.tokenizer
    if own.fingerprint == tokenizer.fingerprint:
        return Baseline(engine, [example.prompt for example in examples])
    conversations = _conversations_of(examples, data, tokenizer)
    if own.chat_template:
        return Baseline(engine, [own.template.encode_prompt(*each) for each in conversations])
    console.say("The baseline has no chat template, so it is asked with Question: and Answer:.")
    prompts = [engine.encode(_as_plain_text(messages)) for messages, _ in conversations]
    return Baseline(engine, prompts, stop=["\nQuestion:"])


def _conversations_of(examples: list[Example], data: DataSource, tokenizer: Tokenizer) -> list[Conversation]:
    """A token store keeps no messages. They are those of the conversation that gives the same tokens."""
    wanted, found = {tuple(example.prompt) for example in examples}, {}
    for conversation in _held_out_prompts(data):
        with suppress(UserError):  # such a row is in no store
            if (tokens := tuple(tokenizer.template.encode_prompt(*conversation))) in wanted:
                found[tokens] = conversation
        if len(found) == len(wanted):
            return [found[tuple(example.prompt)] for example in examples]
    raise UserError(
        f"task.baseline has another tokenizer or chat template, and {data} does not give the messages of every "
        "prompt. Name the conversations' own file with data.path."
    )


def _held_out_prompts(data: DataSource) -> Iterator[Conversation]:
    for turns, arguments in data.held_out_conversations():
        messages = [message_of(turn) for turn in turns]
        for index in reversed(range(1, len(turns))):
            if turns[index].role == "assistant":
                yield messages[:index], arguments


def _as_plain_text(messages: list[Message]) -> str:
    turns = (PLAIN_TURNS.get(each["role"], "{}\n\n").format(each["content"] or "") for each in messages)
    return "".join(turns) + "Answer:"
