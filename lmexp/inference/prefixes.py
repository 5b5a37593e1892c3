"""The caches of finished sequences, so that a conversation's next turn reads only what is new."""

from collections import deque

import numpy as np

from lmexp.data.batch import shared_length
from lmexp.inference.decoder import Decoder
from lmexp.models.cache_pool import Cache

MAX_KEPT = 16
MAX_KEPT_TOKENS = 8192  # over all of them; the newest is kept whatever its length


class KeptPrefixes:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.kept: deque[tuple[np.ndarray, Cache]] = deque()  # the oldest first

    def keep(self, tokens: list[int], cache: Cache) -> None:
        read = np.array(tokens[: cache.length])
        exact = self.decoder.fork(cache, len(read), len(read)) if len(read) else None  # without spare room
        if exact is None:
            return
        entries, self.kept = self.kept, deque()
        for old, kept in entries:
            if shared_length(old, read) == len(old):  # the new one can serve all of its prompts
                self.decoder.free(kept)
            else:
                self.kept.append((old, kept))
        self.kept.append((read, exact))
        while len(self.kept) > MAX_KEPT or (len(self.kept) > 1 and self._tokens() > MAX_KEPT_TOKENS):
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self.decoder.free(self.kept.popleft()[1])

    def _tokens(self) -> int:
        return sum(len(tokens) for tokens, _ in self.kept)
