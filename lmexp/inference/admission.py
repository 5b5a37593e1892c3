"""Which requests run and which wait, and where each gets its cache from."""

from collections.abc import Callable

from lmexp.data.batch import shared_length
from lmexp.inference.decoder import Decoder
from lmexp.inference.decoding import Decoding
from lmexp.inference.prefixes import KeptPrefixes
from lmexp.models.cache_pool import Cache

MAX_SEQUENCES = 256  # in a round, which bounds its logits
PREFILL_TOKENS = 512  # of one prompt in a round
ROUND_TOKENS = 1024  # of all prompts in a round, roughly, which bounds the wait of those that are answering
SCORED_TOKENS = 64  # of a prompt that is scored, since each gets a row of logits
SHORT_TOKENS = 256  # more in a round, for short prompts that would otherwise wait behind long ones
WORTH_SHARING = 32  # tokens at the start of a running sequence's prompt

OnFailure = Callable[[Decoding, Exception], None]


class Admission:
    """A sequence gets all the memory that it may need when it starts, so none is ever set back."""

    def __init__(self, target: Decoder, draft: Decoder | None, keeps_prefixes: bool) -> None:
        self.target, self.draft = target, draft
        self.prefixes, self.keeps_prefixes = KeptPrefixes(target), keeps_prefixes
        self.waiting: list[Decoding] = []
        self.running: list[Decoding] = []

    def admit(self, on_failure: OnFailure) -> None:
        """In their order. One whose prompt another is reading lets that finish, and then shares it."""
        readers = [each for each in self.running if each.is_reading_prompt]
        room, short_room = ROUND_TOKENS - sum(map(_tokens_in_a_round, readers)), SHORT_TOKENS
        for sequence in self.waiting[: MAX_SEQUENCES - len(self.running)]:
            if room <= 0 and len(sequence.prompt) > short_room:
                continue
            if any(self._gains_by_waiting(sequence, reader) for reader in readers):
                continue
            try:
                cache = self._cache_for(sequence)
            except Exception as error:  # such as no memory for it
                self.waiting.remove(sequence)
                on_failure(sequence, error)
                continue
            if cache is None:
                return
            self._start(sequence, cache)
            readers.append(sequence)
            if room > 0:
                room -= _tokens_in_a_round(sequence)
            else:
                short_room -= len(sequence.prompt)

    def fork_twins(self, reader: Decoding) -> list[Decoding]:
        """Starts the waiting sequences that have the prompt which `reader` has just finished."""
        twins = [each for each in self.waiting if each.prompt_key == reader.prompt_key]
        started = []
        for twin in twins[: MAX_SEQUENCES - len(self.running)]:
            length = len(twin.prompt)
            if not self.target.has_room(twin.capacity, length):
                break
            if (cache := self.target.fork(reader.cache, length, twin.capacity)) is None:
                break
            self._start(twin, cache)
            twin.generation.prompt_scores = reader.generation.prompt_scores
            started.append(twin)
        return started

    def remove(self, sequence: Decoding, is_sound: bool = True) -> None:
        """Nothing is kept of a cache that is not sound."""
        if sequence.cache is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        try:
            is_wanted = self.keeps_prefixes or (self.waiting and self.target.shares_prefixes)
            if is_wanted and is_sound and not sequence.request.scores_prompt:
                self.prefixes.keep(sequence.tokens, sequence.cache)
        finally:
            self.target.free(sequence.cache)
            if self.draft and sequence.draft_cache is not None:
                self.draft.free(sequence.draft_cache)
            sequence.cache = sequence.draft_cache = None

    def clear(self) -> None:
        for sequence in self.waiting + self.running:
            self.remove(sequence, is_sound=False)
        while self.prefixes.kept:
            self.prefixes.drop_oldest()

    def _start(self, sequence: Decoding, cache: Cache) -> None:
        sequence.cache, sequence.generation.reused = cache, cache.length
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _gains_by_waiting(self, sequence: Decoding, reader: Decoding) -> bool:
        if sequence.prompt_key == reader.prompt_key:
            return hasattr(reader.cache, "fork")
        if sequence.request.scores_prompt or not self.target.shares_prefixes:
            return False
        return shared_length(sequence.prompt, reader.prompt) >= reader.cache.length + WORTH_SHARING

    def _cache_for(self, sequence: Decoding) -> Cache | None:
        """One that has read as much of the prompt as possible, or None if it has to wait for memory."""
        while True:
            starts = self._starts_of(sequence)
            if self.target.has_room(sequence.capacity, starts[0][0] if starts else 0):
                break
            if self.prefixes.kept:
                self.prefixes.drop_oldest()
            elif self.running:
                return None
            else:
                break  # no wait would free any memory
        for length, cache in starts:
            if (forked := self.target.fork(cache, length, sequence.capacity)) is not None:
                return forked
        return self.target.new_cache(sequence.request.prompt, sequence.request.audio, sequence.capacity)

    def _starts_of(self, sequence: Decoding) -> list[tuple[int, Cache]]:
        """The caches that have read a start of the prompt, the longest first. Its last token is left to read."""
        if sequence.request.scores_prompt or sequence.request.audio is not None:
            return []
        prompt, starts = sequence.prompt[:-1], []
        for tokens, cache in self.prefixes.kept:
            if length := shared_length(tokens, prompt):
                starts.append((length, cache))
        for other in self.running:
            length = min(shared_length(other.prompt, prompt), other.cache.length)
            if length >= WORTH_SHARING:
                starts.append((length, other.cache))
        return sorted(starts, key=lambda start: -start[0])


def _tokens_in_a_round(reader: Decoding) -> int:
    most = SCORED_TOKENS if reader.is_scoring_prompt else PREFILL_TOKENS
    return min(len(reader.prompt) - reader.cache.length, most)
