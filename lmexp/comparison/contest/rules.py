"""What a contest is asked, and the runs that it is made of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

SEEDS_PER_LOOK = 3
LEVEL = 0.05  # the chance that equal entrants yield a winner, over all pairs and looks

Values = tuple[tuple[str, float], ...]  # of the tuned keys


class Trial(NamedTuple):
    entrant: str
    values: Values
    seed: int


class Score(NamedTuple):
    cost: float | None  # lower is better; None if the run crashed, or diverged without one
    diverged: bool = False

    @property
    def crashed(self) -> bool:
        return self.cost is None and not self.diverged


Scores = Mapping[Trial, Score]


@dataclass(frozen=True)
class Rules:
    starts: dict[str, Values]  # each entrant's own defaults
    tuning_seed: int
    max_seeds: int
    margin: float

    @property
    def looks(self) -> list[int]:
        """The numbers of seeds at which the pairs are judged."""
        return [*range(SEEDS_PER_LOOK, self.max_seeds, SEEDS_PER_LOOK), self.max_seeds]

    @property
    def confidence(self) -> float:
        """Of one pair at one look, by Bonferroni's bound."""
        pairs = len(self.starts) * (len(self.starts) - 1) / 2
        return 1 - LEVEL / pairs / len(self.looks)

    def fresh_seeds(self, count: int) -> range:
        return range(self.tuning_seed + 1, self.tuning_seed + 1 + count)
