"""What a benchmark is, wherever its questions come from."""

from dataclasses import dataclass
from typing import Protocol

from lmexp.evaluation.benchmarks.examinee import Examinee


@dataclass(frozen=True)
class Answer:
    question: str
    correct: float
    correct_norm: float | None  # where each choice's log-probability is divided by its length
    chance: float | None  # of guessing right, where there are choices


class Suite(Protocol):
    name: str
    fingerprint: str  # of the questions

    def answers(self, examinee: Examinee) -> list[Answer]:
        """To the same questions, in the same order, for every model."""
