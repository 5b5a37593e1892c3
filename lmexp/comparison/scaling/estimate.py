"""One entrant's scaling law, with a thousand others that its runs could have given. Every interval comes from those."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lmexp.comparison.scaling.law import Laws, fit, refit

DRAWS = 1000
CONFIDENCE = 0.95
SAME = 1.05  # sizes, or lengths for each parameter, that lie this close count as one
FEWEST_SIZES, FEWEST_POINTS = 3, 7
SIZES_FOR_FREE_EXPONENTS = 4
FREE_EXPONENTS_MUST_GAIN = 2  # in the error on the left-out runs
WORST_ERROR = 0.1  # of the loss; a law that is further off than this describes nothing


class Point(NamedTuple):
    """A finished run."""

    parameters: float
    tokens: float
    loss: float
    run: object  # points with an equal one are lengths of the same run, and so share their luck
    flops: float
    seconds: float | None = None


class Unsupported(Exception):
    """The points cannot support a law. The message says why, and what would."""


class Cost(NamedTuple):
    """log cost = offset + size_exponent × log N + log D. For 6ND, these are log 6 and 1."""

    offset: float
    size_exponent: float

    def log_of(self, log_n: np.ndarray, log_d: np.ndarray) -> np.ndarray:
        return self.offset + self.size_exponent * log_n + log_d


@dataclass(frozen=True)
class Holdout:
    """How a law of the smaller runs did on the largest ones. Errors are in log loss, so 0.01 is 1%."""

    errors: np.ndarray
    distance: float  # in log N, from the largest size that was fitted

    @property
    def error(self) -> float:
        return float(np.sqrt(np.mean(self.errors**2)))


class Estimate:
    """Arrays of results have a row for each law. Row 0 is the fit itself, and the others are the draws."""

    def __init__(self, points: Sequence[Point], seed: int = 0) -> None:
        self.points = points
        self._random = np.random.default_rng(seed)
        logs = np.log([point[:3] for point in points])
        # The seeds of one size and length are averaged, or the cheap sizes would outvote the large ones.
        self._cell_of = _numbered(list(zip(_bins(logs[:, 0], 1.001), _bins(logs[:, 1], 1.001), strict=True)))
        self._averaging = _averaging(self._cell_of)
        self.log_n, self.log_d, self.log_loss = (self._averaging @ logs).T
        self.sizes = _bins(self.log_n, SAME).max() + 1
        self._check_design()

        is_tied, self.holdout = self._choose_exponents()
        self.law = fit(self.log_n, self.log_d, self.log_loss, is_tied)
        residuals = logs[:, 2] - self.law.log_loss(logs[:, 0], logs[:, 1])[0]
        self._check_fit(residuals)
        self.laws, noise = self._draw_laws(residuals)

        # The left-out runs' mean error is taken for a bend, which grows with the distance. Their spread does not grow.
        self._bends = self._normal() * abs(self.holdout.errors.mean()) / self.holdout.distance
        self._scatter = self._normal() * np.maximum(noise, self.holdout.errors.std())

    @cached_property
    def flops(self) -> Cost:
        return self._cost([point.flops for point in self.points])

    @cached_property
    def seconds(self) -> Cost | None:
        seconds = [point.seconds for point in self.points if point.seconds]
        return self._cost(seconds) if len(seconds) == len(self.points) else None

    def predict(self, parameters: float, tokens: float) -> tuple[float, tuple[float, float]]:
        """The loss of one new run, and its interval."""
        log_losses = self.log_losses(np.log([parameters]), np.log([tokens])) + self._scatter
        low, high = interval(np.exp(log_losses), CONFIDENCE)
        return float(np.exp(log_losses[0, 0])), (float(low[0]), float(high[0]))

    def log_losses(self, log_n: np.ndarray, log_d: np.ndarray) -> np.ndarray:
        return self.laws.log_loss(log_n, log_d) + self._bends * self.distance(log_n, log_d)

    def distance(self, log_n: np.ndarray, log_d: np.ndarray) -> np.ndarray:
        """How far outside the runs, in log N or log D."""
        beyond = [
            np.maximum(x - seen.max(), seen.min() - x)
            for x, seen in ((log_n, self.log_n), (log_d, self.log_d))
        ]
        return np.maximum(np.maximum(*beyond), 0)

    def best_split(self, log_cost: np.ndarray, cost: Cost, reach: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """log N and log D with the lowest loss at this cost.

        The tokens for each parameter stay within a factor `reach` of those that were measured.
        """
        log_budget, exponent = log_cost - cost.offset, cost.size_exponent
        log_ratios = self.log_d - self.log_n
        smallest = (log_budget - log_ratios.max() - np.log(reach)) / (1 + exponent)
        largest = (log_budget - log_ratios.min() + np.log(reach)) / (1 + exponent)
        log_n = np.clip(self.laws.best_log_n(log_budget, exponent), smallest, largest)
        return log_n, log_budget - exponent * log_n

    def frontier(self, log_cost: np.ndarray, cost: Cost) -> np.ndarray:
        """The log loss at the best split."""
        return self.log_losses(*self.best_split(log_cost, cost))

    def measured_range(self) -> tuple[float, float]:
        """In log FLOPs. It ends early where the best split would take a larger model than any that was run."""
        spent = np.log([point.flops for point in self.points])
        grid = np.linspace(spent.min(), spent.max(), 101)
        is_inside = self.best_split(grid, self.flops)[0][0] <= self.log_n.max()
        return float(grid[0]), float(grid[is_inside].max(initial=grid[50]))

    def _check_design(self) -> None:
        if self.sizes < FEWEST_SIZES:
            raise Unsupported(f"it has {self.sizes} size(s), and a law needs {FEWEST_SIZES}")
        if len(self.log_n) < FEWEST_POINTS:
            raise Unsupported(
                f"it has {len(self.log_n)} different sizes and lengths, and a law needs {FEWEST_POINTS}"
            )
        line = np.polyval(np.polyfit(self.log_n, self.log_d, 1), self.log_n)
        if np.ptp(self.log_d - line) < np.log(1.5):
            raise Unsupported(
                "its length follows from its size, so their effects cannot be told apart. "
                "Train the sizes for half as long too"
            )

    def _check_fit(self, residuals: np.ndarray) -> None:
        scatter = float(np.sqrt(np.mean(residuals**2)))
        fall = float(np.ptp(self.law.log_loss(self.log_n, self.log_d)))
        if fall < max(4 * scatter, 0.01):
            raise Unsupported("its loss does not fall with size and length by more than the runs scatter")
        if max(scatter, self.holdout.error) > WORST_ERROR:
            raise Unsupported(
                f"the law misses its runs by {scatter:.0%}, and its largest ones by {self.holdout.error:.0%} when "
                "they are left out. Tune lr at each size, train for longer, or drop the smallest size"
            )

    def _choose_exponents(self) -> tuple[bool, Holdout]:
        tied = self._hold_out(is_tied=True)
        if self.sizes >= SIZES_FOR_FREE_EXPONENTS:
            free = self._hold_out(is_tied=False)
            if FREE_EXPONENTS_MUST_GAIN * free.error < tied.error:
                return False, free
        return True, tied

    def _hold_out(self, is_tied: bool) -> Holdout:
        """Leaves out the largest size, or among many sizes the largest tenth of the runs."""
        is_left_out = self.log_n > np.quantile(self.log_n, 0.9, method="higher") - np.log(SAME)
        log_n, log_d, log_loss = (each[~is_left_out] for each in (self.log_n, self.log_d, self.log_loss))
        if len(log_n) < 5 or np.ptp(log_n) < np.log(SAME):
            raise Unsupported("too few runs are smaller than its largest size to check a law on that one")
        law = fit(log_n, log_d, log_loss, is_tied)
        errors = (law.log_loss(self.log_n, self.log_d)[0] - self.log_loss)[is_left_out]
        return Holdout(errors, float(self.log_n[is_left_out].mean() - log_n.max()))

    def _draw_laws(self, residuals: np.ndarray) -> tuple[Laws, np.ndarray]:
        """Fits the law again to runs with new luck. Also gives each draw's noise of a single run.

        Resampling the runs themselves would not do, since a ladder has a single one at its largest size.
        """
        run_of = _numbered([point.run for point in self.points])
        of_runs = _averaging(run_of) @ residuals
        within = residuals - of_runs[run_of]
        absorbed = min(
            4 if self.law.is_tied else 5, self.sizes
        )  # by the fit, of the runs' degrees of freedom
        run_noise = self._noise(of_runs, len(of_runs) - absorbed)
        point_noise = self._noise(within, len(within) - len(of_runs) - 2)
        luck = run_noise * self._normal(len(of_runs))[:, run_of] + point_noise * self._normal(len(run_of))

        log_loss = self.law.log_loss(self.log_n, self.log_d) + luck @ self._averaging.T
        starts = Laws(self.law.theta.repeat(DRAWS + 1, axis=0), self.law.centre, self.law.is_tied)
        laws = refit(starts, self.log_n, self.log_d, log_loss, iterations=25)
        return laws, np.hypot(run_noise, point_noise)

    def _noise(self, residuals: np.ndarray, df: int) -> np.ndarray:
        """A standard deviation for each draw, since few runs leave that uncertain too, as in Student's t."""
        # The Huber loss lets a wild run pull no harder than others, so the worst tenth do not count in full.
        sizes = np.minimum(np.abs(residuals), np.quantile(np.abs(residuals), 0.9))
        return np.sqrt(np.sum(sizes**2) / self._random.chisquare(max(df, 2), (DRAWS + 1, 1)))

    def _normal(self, columns: int = 1) -> np.ndarray:
        draws = self._random.standard_normal((DRAWS + 1, columns))
        draws[0] = 0
        return draws

    def _cost(self, costs: Sequence[float]) -> Cost:
        per_token = self._averaging @ np.log(costs) - self.log_d
        # Timings are noisy, but a larger model is never the cheaper one.
        exponent = max(float(np.polyfit(self.log_n, per_token, 1)[0]), 0.1)
        return Cost(float(np.mean(per_token - exponent * self.log_n)), exponent)


def interval(values: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    """Of each column, over the draws. It always holds the fit's own value."""
    low, high = np.quantile(values[1:], [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)
    return np.minimum(low, values[0]), np.maximum(high, values[0])


def _bins(logs: np.ndarray, factor: float) -> np.ndarray:
    """Numbers the values from the lowest. Those within `factor` of a bin's first share its number."""
    firsts: list[float] = []
    for value in np.sort(logs):
        if not firsts or value > firsts[-1] + np.log(factor):
            firsts.append(value)
    return np.searchsorted(firsts, logs, side="right") - 1


def _numbered(labels: Sequence[object]) -> np.ndarray:
    numbers: dict[object, int] = defaultdict(lambda: len(numbers))
    return np.array([numbers[label] for label in labels])


def _averaging(group_of: np.ndarray) -> np.ndarray:
    """The matrix that takes the points to their groups' means."""
    membership = group_of == np.arange(group_of.max() + 1)[:, None]
    return membership / membership.sum(1, keepdims=True)
