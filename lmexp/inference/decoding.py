"""One request while it is decoded."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lmexp.inference.constraint import Constraint
from lmexp.inference.penalties import Place
from lmexp.inference.reasoning import opens_reasoning
from lmexp.inference.requests import Generation, Request, TokenScore
from lmexp.inference.speculation import Proposal
from lmexp.inference.text_stream import TextStream, Vocabulary


class Decoding:
    """Its own generator keeps its answer apart from its neighbours'."""

    def __init__(self, request: Request, context: int, vocabulary: Vocabulary) -> None:
        self.request, self.generation = request, Generation()
        self.capacity = min(len(request.prompt) + request.max_new_tokens, context)
        self.prompt = np.array(request.prompt)  # which compares quickly with others
        self.tokens = list(request.prompt)
        self.cache: Any = None  # while it waits
        self.draft_cache: Any = None
        seed = int(torch.randint(2**62, ())) if request.seed is None else request.seed
        self.proposal = Proposal(request.sampling, torch.Generator().manual_seed(seed))
        self.stream, self.stop_ids = TextStream(vocabulary, request.prompt, request.stop), vocabulary.stop_ids
        self.constraint = None
        if request.grammar:
            is_reasoning = opens_reasoning(vocabulary, request.prompt)
            self.constraint = Constraint(request.grammar, is_reasoning)
        # Requests with the same key read the same prompt in the same way.
        scored = request.top_log_probs if request.scores_prompt else None
        self.prompt_key = (
            (self.prompt.tobytes(), request.scores_prompt, scored) if request.audio is None else self
        )

    @property
    def is_reading_prompt(self) -> bool:
        return not self.generation.token_ids

    @property
    def is_scoring_prompt(self) -> bool:
        return self.request.scores_prompt and self.is_reading_prompt

    def place_after(self, count: int) -> Place:
        """Of the token that follows the first `count` proposed ones."""
        proposed, answer = self.proposal.tokens[:count], self.generation.token_ids
        is_ruled_out = self.constraint.ruled_out(proposed) if self.constraint else None
        answer = answer + proposed if proposed else answer
        return Place(self.request.sampling, self.request.prompt, answer, is_ruled_out)

    def commit(self, tokens: list[int]) -> None:
        """Takes the verified tokens, and crops the draft's rejected ones from both caches."""
        accepted = len(tokens) - 1
        self.generation.accepted += accepted
        if accepted < len(self.proposal.tokens):
            self.generation.rejected += 1
            self.cache.crop(len(self.tokens) + accepted)
            self.draft_cache.crop(len(self.tokens) + accepted)
        self.proposal = Proposal(self.proposal.sampling, self.proposal.generator)
        if self.constraint and self.stop_ids.isdisjoint(tokens):
            self.constraint.accept(tokens)

    def append(self, tokens: list[int], scores: list[TokenScore]) -> Iterator[str]:
        """Gives the text that each token adds, up to the one that ends the generation."""
        generation = self.generation
        for index, token in enumerate(tokens):
            generation.token_ids.append(token)
            generation.scores += scores[index : index + 1]
            self.tokens.append(token)
            ended, full = token in self.stop_ids, len(self.tokens) == self.capacity
            piece = self.stream.push([] if ended else [token], last=ended or full)
            generation.text += piece
            if ended or self.stream.stopped:
                generation.finish_reason = "stop"
            elif full:
                asked = len(generation.token_ids) == self.request.max_new_tokens
                generation.finish_reason = "length" if asked else "context"
            yield piece
            if generation.finish_reason:
                return
