"""Documents of a token store, read back for people: as prompts, and with their supervised parts marked."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmexp.data.sampler import stratified_order
from lmexp.data.store.corpus import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.tracking import console

OPENING_TOKENS = 12
SAMPLED_DOCUMENTS = 100_000  # that examples are chosen from
SHOWN_CHARS = 400  # of each stretch


class Example(NamedTuple):
    domain: str
    prompt: list[int]
    answer: list[int]  # with its end token, unless it was truncated


def held_out_examples(corpus: Corpus) -> Iterator[Example]:
    """Each conversation up to its last answer, or each text's opening. One of every domain comes first."""
    step = corpus.val.documents_per_example  # of a pair, the chosen one
    for index in step * stratified_order(corpus.val.domains[::step]):
        tokens, supervised = corpus.val.document(index)
        supervised[:1] = False
        if not supervised.any():
            continue
        end = int(np.flatnonzero(supervised)[-1]) + 1
        start = int(np.flatnonzero(~supervised[:end])[-1]) + 1
        if corpus.kind == "text":
            start = min(OPENING_TOKENS, end - 1)
        domain = corpus.domain_name(int(corpus.val.domains[index]))
        yield Example(domain, tokens[:start].tolist(), tokens[start:end].tolist())


def show_supervision(corpus: Corpus, tokenizer: Tokenizer, count: int) -> None:
    stride = (1 + len(corpus.train) // SAMPLED_DOCUMENTS) * corpus.train.documents_per_example
    for index in stride * stratified_order(corpus.train.domains[: len(corpus.train) : stride])[:count]:
        domain = corpus.domain_name(int(corpus.train.domains[index]))
        console.say(f"\nA training example ({domain}), with the supervised tokens in ⟦brackets⟧:", "bold")
        for side in range(corpus.train.documents_per_example):
            if side:
                console.say("The same, with its rejected answer:", "bold")
            console.say_parts(_marked(*corpus.train.document(index + side), tokenizer))


def _marked(tokens: np.ndarray, supervised: np.ndarray, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Stretches of text, each with its style."""
    supervised[:1] = False
    parts = []
    marked = zip(supervised, tokens.tolist(), strict=True)
    for learned, run in itertools.groupby(marked, key=lambda pair: pair[0]):
        text = shortened(tokenizer.decode([token for _, token in run], skip_special_tokens=False))
        parts.append((f"⟦{text}⟧", "green") if learned else (text, "dim"))
    return parts


def shortened(text: str, limit: int = SHOWN_CHARS) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"
