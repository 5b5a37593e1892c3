"""One sequence's place in its grammar."""

from collections.abc import Iterator, Sequence

import numpy as np

from lmexp.checks import UserError
from lmexp.inference.grammars import Grammar


class Constraint:
    def __init__(self, grammar: Grammar, is_reasoning: bool) -> None:
        """`is_reasoning` says whether the prompt has opened the reasoning."""
        self._matcher = (grammar.opened if is_reasoning else grammar.direct).deep_copy()
        self._opening = None if is_reasoning else grammar.opening
        self._grammar = grammar
        self._proposed = 0  # the tokens that the matcher may have to take back
        self._masks: list[np.ndarray] = []  # before each of the tokens that are proposed, and after them

    @property
    def may_reason(self) -> bool:
        return self._opening is not None

    def begin(self, likeliest: int) -> None:
        """A model that is lost would pick the think tag among the few tokens allowed, so it has to want it."""
        if self._opening and (opening := self._opening.deep_copy()).validate_tokens([likeliest]):
            self._matcher = opening
        self._opening = None

    def ruled_out(self, proposed: Sequence[int]) -> np.ndarray:
        """The tokens that may not follow the accepted ones and these. Ask for each longer start in turn."""
        if len(proposed) == len(self._masks):
            # Nothing follows an end token, and the matcher could not take one back.
            if proposed and proposed[-1] not in self._grammar.end_ids:
                self._matcher.consume_token(proposed[-1])
                self._proposed += 1
            self._masks.append(self._next_mask())
        return self._masks[len(proposed)]

    def accept(self, tokens: Sequence[int]) -> None:
        """All but the last are proposed ones."""
        if rejected := self._proposed - (len(tokens) - 1):
            self._matcher.rollback(rejected)
        self._matcher.consume_token(tokens[-1])
        self._masks, self._proposed = [], 0

    def error(self) -> UserError | None:
        """A matcher that has failed allows the end token alone, which must not pass for a finished answer."""
        if not self._matcher.is_error():
            return None
        reason = self._matcher.get_error().partition("\n")[0][:200]
        return UserError(f"The schema could not be followed to the end ({reason}). Simplify it.")

    def _next_mask(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._grammar.tokens, bitorder="little") == 0


def ruled_out_along(grammar: Grammar, is_reasoning: bool, answer: Sequence[int]) -> Iterator[np.ndarray]:
    """The mask that each token of a sampled answer was drawn under."""
    constraint = Constraint(grammar, is_reasoning)
    constraint.begin(answer[0])
    for token in answer:
        yield constraint.ruled_out([])
        constraint.accept([token])
