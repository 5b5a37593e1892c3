"""The caches of finished sequences, so that a conversation's next turn reads only what is new."""

from collections import deque
from collections.abc import Sequence

from lmexp.data.batch import shared_length
from lmexp.models.base import Cache, fork

MAX_KEPT = 16
MAX_KEPT_TOKENS = 8192  # over all of them; the newest is kept whatever its length


class KeptPrefixes:
    def __init__(self) -> None:
        self._kept: deque[tuple[list[int], Cache]] = deque()  # the oldest first

    def keep(self, tokens: list[int], cache: Cache) -> None:
        tokens = tokens[: cache.length]
        exact = fork(cache, len(tokens), capacity=len(tokens)) if tokens else None  # without its spare room
        if exact is None:
            return
        # Drop the entries that are prefixes of the new one, since it can serve all their prompts.
        self._kept = deque((old, kept) for old, kept in self._kept if tokens[: len(old)] != old)
        self._kept.append((tokens, exact))
        while len(self._kept) > MAX_KEPT or (len(self._kept) > 1 and self._tokens() > MAX_KEPT_TOKENS):
            self._kept.popleft()

    def start_of(self, prompt: Sequence[int], capacity: int) -> Cache | None:
        """A new cache that has read as much of the prompt as possible. The last token is left, for its logits."""
        matches = [(shared_length(tokens, prompt[:-1]), cache) for tokens, cache in self._kept]
        for length, cache in sorted(matches, key=lambda match: -match[0]):
            if length and (started := fork(cache, length, capacity)):
                return started
        return None

    def _tokens(self) -> int:
        return sum(len(tokens) for tokens, _ in self._kept)
