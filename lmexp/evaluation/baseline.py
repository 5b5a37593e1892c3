"""The prompts that one model gets, for another with a tokenizer or a chat template of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from lmexp.checks import UserError
from lmexp.data.chat.messages import Message
from lmexp.data.examples import Example
from lmexp.data.tokenizer import Tokenizer
from lmexp.evaluation.held_out_rows import HeldOutRow
from lmexp.inference.engine import InferenceEngine
from lmexp.tracking import console

PLAIN_TURNS = {"user": "Question: {}\n", "assistant": "Answer: {}\n\n"}


class Baseline(NamedTuple):
    name: str
    engine: InferenceEngine
    prompts: list[list[int]]  # the same conversations, in its own tokens
    stop: Sequence[str] = ()


def as_baseline(
    name: str,
    engine: InferenceEngine,
    examples: list[Example],
    rows: list[HeldOutRow | None],
    tokenizer: Tokenizer,
) -> Baseline:
    """The examples are in the tokens of `tokenizer`, and each has its row if that was found."""
    own = engine.tokenizer
    if own.fingerprint == tokenizer.fingerprint:
        return Baseline(name, engine, [example.prompt for example in examples])
    found = [row for row in rows if row]
    if len(found) < len(rows):
        raise UserError(
            "task.baseline has another tokenizer or chat template, and the data does not give the messages of "
            "every prompt. Name the conversations' own file with data.path."
        )
    if own.chat_template:
        prompts = [own.template.encode_prompt(row.messages, row.template_args) for row in found]
        return Baseline(name, engine, prompts)
    console.say("The baseline has no chat template, so it is asked with Question: and Answer:.")
    prompts = [engine.encode(_as_plain_text(row.messages)) for row in found]
    return Baseline(name, engine, prompts, stop=["\nQuestion:"])


def _as_plain_text(messages: list[Message]) -> str:
    turns = (PLAIN_TURNS.get(each["role"], "{}\n\n").format(each["content"] or "") for each in messages)
    return "".join(turns) + "Answer:"
