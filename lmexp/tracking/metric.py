"""A number of a result, and which way is better."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str  # a key of result.json; a dot leads into a nested one, as in after.perplexity
    higher_is_better: bool

    def __str__(self) -> str:
        return f"{self.name} ({'higher' if self.higher_is_better else 'lower'} is better)"

    def cost(self, value: float) -> float:
        """Lower is better."""
        return -value if self.higher_is_better else value

    def value_of(self, cost: float) -> float:
        """The inverse of `cost`."""
        return -cost if self.higher_is_better else cost
