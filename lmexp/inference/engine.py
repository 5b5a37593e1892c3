"""The one decoding loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.data.records import Turn
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.sampling import Sampling
from lmexp.inference.text_stream import TextStream
from lmexp.models.base import LanguageModel

MAX_SEQUENCES = 16  # decoded together
PREFILL_TOKENS = 512  # of each prompt at a time, which bounds the activations


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int | None = None  # None draws one from torch's global generator
    stop: Sequence[str] = ()


@dataclass
class Generation:
    """`finish_reason` is "stop" (an end token or a stop string), "length" or "context"."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # new ones only, an end token included
    finish_reason: str | None = None


class InferenceEngine:
    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, device: str | torch.device | None = None
    ) -> None:
        """The model is moved to `device`, if one is given, and put in eval mode."""
        if len(tokenizer) > model.vocab_size:
            raise UserError(
                f"The tokenizer has {len(tokenizer):,} ids, but the model only {model.vocab_size:,}."
            )
        self.model = (model if device is None else model.to(device)).eval()
        self.tokenizer = tokenizer

    def generate(
        self,
        prompt: str | Sequence[str],
        max_new_tokens: int = 50,
        temperature: float = 0.7,
        top_p: float | None = 0.9,
        top_k: int | None = 50,
        stream: bool = False,
        *,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        chat: bool = False,
    ) -> Any:
        """The new text, a list of texts for a list of prompts, or with `stream` an iterator of pieces.

        With `chat`, each prompt is a user's turn in the model's chat template.
        """
        sampling = Sampling(temperature, 1.0 if top_p is None else top_p, top_k or 0)
        stops = [stop] if isinstance(stop, str) else stop
        prompts = [prompt] if isinstance(prompt, str) else prompt
        requests = [
            Request(self.encode(text, chat), max_new_tokens, sampling, seed, stops) for text in prompts
        ]
        if stream:
            if not isinstance(prompt, str):
                raise UserError("stream=True takes one prompt, not a list.")
            return (piece for _, piece, _ in self.decode(requests) if piece)
        texts = [generation.text for generation in self.complete(requests)]
        return texts[0] if isinstance(prompt, str) else texts

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        if chat:
            return self.tokenizer.template.encode_prompt([Turn("user", prompt)])
        return self.tokenizer.encode(prompt) or [self.tokenizer.start_id]

    def complete(self, requests: Sequence[Request]) -> list[Generation]:
        generations = {index: generation for index, _, generation in self.decode(requests)}
        return [generations[index] for index in range(len(requests))]

    def decode(self, requests: Sequence[Request]) -> Iterator[tuple[int, str, Generation]]:
        """For each new token: the request's index, the text that it adds, and the generation so far."""
        for request in requests:  # now, not when the iterator is first read
            self.check(request)
        return self._decode(requests)

    def check(self, request: Request) -> None:
        context = self.model.max_positions
        if context is not None and len(request.prompt) >= context:
            raise UserError(
                f"The prompt has {len(request.prompt)} tokens, which leaves no room in the model's "
                f"context of {context}. Shorten it."
            )
        if request.max_new_tokens < 1 or not all(request.stop):
            raise UserError("max_new_tokens must be at least 1, and a stop string must not be empty.")

    @torch.inference_mode()
    def _decode(self, requests: Sequence[Request]) -> Iterator[tuple[int, str, Generation]]:
        waiting = list(enumerate(requests))[::-1]
        active: dict[int, _Sequence] = {}
        while waiting or active:
            while waiting and len(active) < MAX_SEQUENCES:
                index, request = waiting.pop()
                active[index] = _Sequence(request, self.model, self.tokenizer)
            for (index, sequence), logits in zip(
                list(active.items()), self._advance(list(active.values())), strict=True
            ):
                if not sequence.unread:
                    piece = sequence.append(sequence.request.sampling.choose(logits, sequence.generator))
                    yield index, piece, sequence.generation
                    if sequence.generation.finish_reason:
                        del active[index]

    def _advance(self, sequences: list["_Sequence"]) -> Tensor:
        """Feed each its unread tokens. Gives (sequences, ids that the tokenizer has) next-token logits."""
        batch = Batch.from_documents([sequence.unread[:PREFILL_TOKENS] for sequence in sequences])
        hidden = self.model.hidden_states(
            batch.to(self.model.device), [sequence.cache for sequence in sequences]
        )
        for sequence in sequences:
            del sequence.unread[:PREFILL_TOKENS]
        if len(hidden) > len(sequences):
            hidden = hidden[torch.tensor(batch.lengths).cumsum(0) - 1]
        logits = self.model.head(hidden)[:, : len(self.tokenizer)].float()
        if not logits.amax(1).isfinite().all():
            raise UserError("The model's logits are not finite. Use a higher precision, or an earlier model.")
        return logits


class _Sequence:
    """One request while it is decoded. Its own cache and generator keep it apart from its neighbours."""

    def __init__(self, request: Request, model: LanguageModel, tokenizer: Tokenizer) -> None:
        self.request, self.generation = request, Generation()
        self.room = min(request.max_new_tokens, (model.max_positions or 2**62) - len(request.prompt))
        self.cache = model.new_cache(len(request.prompt) + self.room)
        self.unread = list(request.prompt)
        seed = int(torch.randint(2**62, ())) if request.seed is None else request.seed
        self.generator = torch.Generator().manual_seed(seed)
        self.stream, self.stop_ids = TextStream(tokenizer, request.prompt, request.stop), tokenizer.stop_ids

    def append(self, token: int) -> str:
        generation = self.generation
        generation.token_ids.append(token)
        self.unread.append(token)
        ended, full = token in self.stop_ids, len(generation.token_ids) == self.room
        piece = self.stream.push([] if ended else [token], last=ended or full)
        generation.text += piece
        if ended or self.stream.stopped:
            generation.finish_reason = "stop"
        elif full:
            generation.finish_reason = "length" if self.room == self.request.max_new_tokens else "context"
        return piece
