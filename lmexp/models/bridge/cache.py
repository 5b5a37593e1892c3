"""The cache of a model that is run through transformers. It can be cropped whatever its layers are."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lmexp.models.bridge.joint_cache import JOINABLE_LAYERS, JointCache, cloned

FEW_TOKENS = 4
SHORT_TOKENS = 512
TOKENS_PER_PASS = 12  # a pass over one token costs about as much as so many in a long one
# From (tokens,) ids, their first position and transformers' cache to their hidden states and the new cache.
Read = Callable[[Tensor, int, Any], tuple[Tensor, Any]]
# The same for (sequences, count) ids and their joint cache, which it advances.
ReadTogether = Callable[[Tensor, JointCache], Tensor]


class TransformersCache:
    """Keeps the tokens too, to read them again after a crop: convolutions, recurrences and windows cannot rewind."""

    def __init__(self, is_usable: bool, short_context: int | None = None) -> None:
        self.is_usable = is_usable  # whether transformers' cache gives the results of a whole pass
        self.short_context = short_context  # LongRoPE's, beyond which all keys and values change
        self.was_long = False  # whether `state` was computed beyond it
        self.length = 0
        self._tokens: list[Tensor] = []  # in the pieces that they came in
        self._state: Any = None
        self._place: tuple[JointCache, int] | None = None  # while its state is a row of a joint cache

    @property
    def state(self) -> Any:
        """transformers' cache for this sequence alone."""
        if self._place:
            joint, row = self._place
            self.state = joint.row(row)
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._state, self._place = state, None

    def crop(self, length: int) -> None:
        if length >= self.length:
            return
        if length and self._holds_keys_only():
            self.state.crop(length - self.length)
        else:
            self.state = None
        self._tokens, self.length = [torch.cat(self._tokens)[:length]], length

    def fork(self, length: int, capacity: int) -> "TransformersCache | None":
        if not self.is_usable or (length < self.length and not self._holds_keys_only()):
            return None
        forked = copy.copy(self)
        forked.state, forked._tokens = cloned(forked.state), list(self._tokens)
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
        self._tokens.append(tokens)
        is_long = self.short_context is not None and self.length > self.short_context
        if is_long != self.was_long:
            self.state, self.was_long = None, is_long
        at_once = self._continues_at_once()
        is_quicker_anew = not at_once and len(tokens) > max(FEW_TOKENS, self.length / TOKENS_PER_PASS)
        if self.state is None or not self.is_usable or is_quicker_anew:
            hidden, self.state = read(torch.cat(self._tokens), 0, None)
            return hidden[start:]
        parts = []
        pieces = [tokens] if at_once else tokens.split(1)
        for part in pieces:
            hidden, self.state = read(part, start, self.state)
            parts.append(hidden)
            start += len(part)
        return torch.cat(parts)

    def joins_with(self, count: int) -> Hashable | None:
        """Caches with the same answer can read `count` more tokens each in one pass. None has to read alone."""
        is_long = self.short_context is not None and self.length + count > self.short_context
        is_joinable = self.is_usable and is_long == self.was_long and self._has_only(*JOINABLE_LAYERS)
        if not is_joinable or count > (FEW_TOKENS if self._continues_at_once() else 1):
            return None
        # Sequences of very different lengths would be mostly padding.
        return count, is_long, (self.length // SHORT_TOKENS).bit_length()

    def _continues_at_once(self) -> bool:
        """Other layers continue a token at a time."""
        return self._has_only(DynamicLayer, DynamicSlidingWindowLayer)

    def _holds_keys_only(self) -> bool:
        return self._has_only(DynamicLayer)

    def _has_only(self, *kinds: type) -> bool:
        """A subclass of the cache, such as MiniMax's, may keep a recurrent state beside its layers."""
        state = self._place[0].state if self._place else self._state
        return type(state) is DynamicCache and all(type(layer) in kinds for layer in state.layers)


def extend_all(
    caches: Sequence[TransformersCache], documents: Sequence[Tensor], read: Read, together: ReadTogether
) -> Tensor:
    """The hidden states of each cache's next tokens, from as few passes as can be."""
    groups = defaultdict(list)
    for index, (cache, tokens) in enumerate(zip(caches, documents, strict=True)):
        groups[cache.joins_with(len(tokens)) or index].append(index)
    hidden: dict[int, Tensor] = {}
    for members in groups.values():
        if len(members) == 1:
            hidden[members[0]] = caches[members[0]].extend(documents[members[0]], read)
            continue
        joint = _joint_of([caches[index] for index in members])
        rows = together(torch.stack([documents[index] for index in members]), joint)
        for index, own in zip(members, rows, strict=True):
            caches[index]._tokens.append(documents[index])
            caches[index].length += len(own)
            hidden[index] = own
    return torch.cat([hidden[index] for index in range(len(caches))])


def _joint_of(caches: list[TransformersCache]) -> JointCache:
    """The one from the last pass, for as long as no sequence joins, leaves or is cropped."""
    if caches[0]._place:
        joint = caches[0]._place[0]
        if [cache._place for cache in caches] == [(joint, row) for row in range(len(joint.lengths))]:
            return joint
    joint = JointCache([cache.state for cache in caches], [cache.length for cache in caches])
    for row, cache in enumerate(caches):
        cache._state, cache._place = None, (joint, row)
    return joint
