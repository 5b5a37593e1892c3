"""What a model remembers of its sequences while it decodes them, within a budget of memory."""

from collections.abc import Callable
from typing import Any, Protocol


class Cache(Protocol):
    """What a model remembers of one sequence."""

    length: int  # tokens seen

    def crop(self, length: int) -> None:
        """Forget all tokens after the first `length`."""


def fork(cache: Cache, length: int, capacity: int) -> Cache | None:
    """A cache with this one's first `length` tokens and room for `capacity`, or None if there can be none."""
    return cache.fork(length, capacity) if hasattr(cache, "fork") else None


class CachePool:
    """The caches of all running sequences. This one gives each a cache of its own, and counts their tokens.

    `allocate` and `fork` do not refuse. Whoever can wait asks `has_room` first.
    """

    shares_prefixes = False  # whether a fork can start anywhere, and takes no memory for what it shares

    def __init__(self, new_cache: Callable[[int], Any], max_tokens: int, longest: int | None = None) -> None:
        """A cache never holds more than `longest` tokens, whatever its capacity."""
        self._new_cache, self.max_tokens, self._longest = new_cache, max_tokens, longest
        self._held: dict[int, int] = {}  # tokens by id(), since a plugin's cache may not be hashable

    @property
    def used_tokens(self) -> int:
        return sum(self._held.values())

    def has_room(self, capacity: int, shared: int = 0) -> bool:
        """For a sequence of up to `capacity` tokens, whose first `shared` ones come from a fork."""
        return self.used_tokens + self._size(capacity) <= self.max_tokens

    def allocate(self, capacity: int) -> Any:
        cache = self._new_cache(capacity)
        self._held[id(cache)] = self._size(capacity)
        return cache

    def fork(self, cache: Any, length: int, capacity: int) -> Any:
        """None if the cache cannot be forked there."""
        forked = fork(cache, length, capacity)
        if forked is not None:
            self._held[id(forked)] = self._size(capacity)
        return forked

    def free(self, cache: Any) -> None:
        self._held.pop(id(cache), None)

    def _size(self, capacity: int) -> int:
        return min(capacity, self._longest or capacity)
