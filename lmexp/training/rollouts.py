"""The answers of the model that is being trained: sampling them, and making a batch of them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from lmexp.checks import Diverged
from lmexp.data.batch import Batch, shared_length
from lmexp.data.sampler import evaluation_spans, stratified_order
from lmexp.data.store.corpus import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.decoder import NotFinite
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.grammars import Grammar
from lmexp.inference.requests import Generation, Request
from lmexp.inference.sampling import Sampling
from lmexp.models.base import LanguageModel
from lmexp.runtime import processes
from lmexp.runtime.seeds import derive_seed

# A group with more answer tokens than this is divided, so that it fits in a micro-batch. Each part reads the prompt.
EXAMPLE_TOKENS = 1024


class Prompt(NamedTuple):
    tokens: list[int]
    origin: int  # where its document starts in the store


class Rollout(NamedTuple):
    prompt: Prompt
    generation: Generation

    @property
    def answer(self) -> list[int]:
        return self.generation.token_ids


def prompts_in(batch: Batch, kind: str) -> list[Prompt]:
    """Of each conversation, all before its last answer. Of each stretch of text, its first half."""
    assert batch.supervised is not None
    is_supervised = np.zeros(len(batch.tokens), dtype=bool)
    is_supervised[batch.supervised.numpy()] = True
    ends = np.cumsum(batch.lengths)[:-1]
    documents = zip(
        np.split(batch.tokens.numpy(), ends), np.split(is_supervised, ends), batch.origins, strict=True
    )
    prompts = []
    for tokens, supervised, origin in documents:
        if kind == "text":
            length = (len(tokens) + 1) // 2
        else:
            answer_starts = np.flatnonzero(np.diff(supervised.astype(int), prepend=0) == 1)
            length = answer_starts[-1] + 1
        prompts.append(Prompt(tokens[:length].tolist(), origin))
    return prompts


def held_out_prompts(corpus: Corpus, seq_len: int, count: int) -> list[Prompt]:
    """The same for every run on this data, with every domain in them."""
    spans = evaluation_spans(corpus.val, seq_len)
    chosen = spans.select_examples(stratified_order(spans.domains)[:count])
    return prompts_in(Batch.from_spans(corpus.val, chosen), corpus.kind)


@dataclass
class Answerer:
    """The engine works on the very weights that are trained. It is kept, and with it its fast step and its pool."""

    tokenizer: Tokenizer
    max_new_tokens: int
    seq_len: int
    grammar: Grammar | None = None
    _engine: InferenceEngine | None = None

    def answer(
        self, model: LanguageModel, prompts: Sequence[Prompt], count: int, temperature: float, seed: int
    ) -> list[list[Rollout]]:
        """A group of `count` answers for each prompt. The processes share the work, and each gets all groups."""
        sampling = Sampling(temperature, top_p=1.0, top_k=0)
        groups = []
        for index, prompt in enumerate(prompts):
            length = min(self.max_new_tokens, self.seq_len - len(prompt.tokens))
            request = Request(prompt.tokens, length, sampling, grammar=self.grammar)
            if count > 1:  # only a group is trained on by its log-probabilities
                request = replace(request, top_log_probs=0, scores_as_sampled=True)
            groups.append(
                [replace(request, seed=derive_seed(seed, index, sample)) for sample in range(count)]
            )
        own = list(itertools.chain(*groups[processes.rank() :: processes.count()]))
        shares = [iter(share) for share in processes.from_each(lambda: self._complete(model, own))]
        return [
            [
                Rollout(prompt, generation)
                for generation in itertools.islice(shares[index % len(shares)], count)
            ]
            for index, prompt in enumerate(prompts)
        ]

    def release(self) -> None:
        """Frees the pool, which validation's many prompts may have made large."""
        self._engine = None

    def _complete(self, model: LanguageModel, requests: list[Request]) -> list[Generation]:
        self._engine = self._engine or InferenceEngine(model, self.tokenizer)
        model.eval()
        try:
            # Decoding is limited by reading the weights, and autocast would copy them for every token.
            with torch.autocast(model.device.type, enabled=False):
                return self._engine.complete(requests)
        except NotFinite:
            raise Diverged(
                "Training diverged: the model's logits are not finite. Whatever was saved before is intact. Lower lr."
            ) from None


def batch_of(groups: Sequence[Sequence[Rollout]], shares_prompts: bool = False) -> Batch:
    """Each answer is a document. With `shares_prompts`, a start in common with the one before is read once."""
    sequences: list[list[int]] = []
    shared: list[int] = []
    examples: list[int] = []
    example = -1
    for group in groups:
        room = 0
        for rollout in group:
            sequence = rollout.prompt.tokens + rollout.answer
            if len(rollout.answer) > room:
                example, room = example + 1, EXAMPLE_TOKENS if shares_prompts else 0
                shared.append(0)
            else:
                shared.append(shared_length(sequences[-1][:-1], sequence[:-1]))
            room -= len(rollout.answer)
            sequences.append(sequence)
            examples.append(example)
    prompt_lengths = [len(rollout.prompt.tokens) for group in groups for rollout in group]
    numbers = tuple(range(len(sequences)))
    return Batch.from_sequences(
        sequences,
        prompt_lengths,
        shared=tuple(shared),
        examples=tuple(examples),
        origins=numbers,
        domains=(0,) * len(numbers),
    )


def answers_in(batch: Batch) -> list[tuple[list[int], list[int]]]:
    """The prompt and the answer of each document, in a batch that `batch_of` made or in a part of one."""
    assert batch.supervised is not None and batch.targets is not None
    tokens, targets = batch.tokens.tolist(), iter(batch.targets.tolist())
    ends = np.cumsum(batch.lengths)
    counts = np.diff(batch.supervised.cpu().numpy().searchsorted(ends), prepend=0)
    return [
        (tokens[end - length : end - count + 1], list(itertools.islice(targets, count)))
        for end, length, count in zip(ends, batch.lengths, counts, strict=True)
    ]
