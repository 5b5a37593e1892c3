"""The cache of a model that is run through transformers. It can be cropped whatever its layers are."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

FEW_TOKENS = 4
TOKENS_PER_PASS = 12  # a pass over one token costs about as much as so many in a long one
# From (tokens,) ids, their first position and transformers' cache to their hidden states and the new cache.
Read = Callable[[Tensor, int, Any], tuple[Tensor, Any]]


class TransformersCache:
    """Keeps the tokens too, to read them again after a crop: convolutions, recurrences and windows cannot rewind."""

    def __init__(self, is_usable: bool, short_context: int | None = None) -> None:
        self.is_usable = is_usable  # whether transformers' cache gives the results of a whole pass
        self.short_context = short_context  # LongRoPE's, beyond which all keys and values change
        self.was_long = False  # whether `state` was computed beyond it
        self.tokens = torch.zeros(0, dtype=torch.long)
        self.length = 0
        self.state: Any = None

    def crop(self, length: int) -> None:
        if length >= self.length:
            return
        if length and self._holds_keys_only():
            self.state.crop(length - self.length)
        else:
            self.state = None
        self.tokens, self.length = self.tokens[:length], length

    def fork(self, length: int, capacity: int) -> "TransformersCache | None":
        if not self.is_usable or (length < self.length and not self._holds_keys_only()):
            return None
        forked = copy.deepcopy(self)
        forked.crop(length)
        return forked

    def extend(self, tokens: Tensor, read: Read) -> Tensor:
        room = (self.short_context or 0) - self.length
        if self.length and 0 < room < len(tokens):
            # A draft's tokens within the short context must get the logits that they would get one by one.
            return torch.cat([self._extend(tokens[:room], read), self._extend(tokens[room:], read)])
        return self._extend(tokens, read)

    def _extend(self, tokens: Tensor, read: Read) -> Tensor:
        start, self.length = self.length, self.length + len(tokens)
        self.tokens = torch.cat([self.tokens, tokens]) if start else tokens
        is_long = self.short_context is not None and self.length > self.short_context
        if is_long != self.was_long:
            self.state, self.was_long = None, is_long
        at_once = self._has_only(DynamicLayer, DynamicSlidingWindowLayer)  # others continue a token at a time
        is_quicker_anew = not at_once and len(tokens) > max(FEW_TOKENS, self.length / TOKENS_PER_PASS)
        if self.state is None or not self.is_usable or is_quicker_anew:
            hidden, self.state = read(self.tokens, 0, None)
            return hidden[start:]
        parts = []
        pieces = [tokens] if at_once else tokens.split(1)
        for part in pieces:
            hidden, self.state = read(part, start, self.state)
            parts.append(hidden)
            start += len(part)
        return torch.cat(parts)

    def _holds_keys_only(self) -> bool:
        return self._has_only(DynamicLayer)

    def _has_only(self, *kinds: type) -> bool:
        """A subclass of the cache, such as MiniMax's, may keep a recurrent state beside its layers."""
        return type(self.state) is DynamicCache and all(type(layer) in kinds for layer in self.state.layers)
