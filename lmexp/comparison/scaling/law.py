"""L(N, D) = E + A / N^α + B / D^β, for N parameters and D tokens, and its fit in log space with a Huber loss.

Everything works on many laws at once, since an interval needs a thousand fits.
"""

import itertools
from dataclasses import dataclass

import numpy as np

HUBER_DELTA = 1e-3  # as Hoffmann et al. (2022) have it
START_EXPONENTS = (0.1, 0.3, 0.6)
START_FLOORS = (0.1, 0.5, 0.9)  # E, as a share of the lowest loss
# Of log E, the logs of the two terms at the centre, α and β. A term at its lower bound has vanished.
LOWEST, HIGHEST = np.array([-12, -12, -12, 0.02, 0.02]), np.array([12, 12, 12, 2, 2])


@dataclass(frozen=True)
class Laws:
    """A row of `theta` is one law. Sizes are measured from a centre, which keeps the fit well conditioned."""

    theta: np.ndarray  # (laws, 5), in the order of the bounds above
    centre: tuple[float, float]  # log N and log D
    is_tied: bool  # whether β is α

    def terms(self, log_n: np.ndarray, log_d: np.ndarray) -> np.ndarray:
        """(3, laws, points). The arguments are (points,), or (laws, points)."""
        log_e, log_a, log_b, alpha, beta = self.theta.T[..., None]
        of_size = log_a - alpha * (log_n - self.centre[0])
        of_length = log_b - beta * (log_d - self.centre[1])
        return np.exp(np.stack(np.broadcast_arrays(log_e, of_size, of_length)))

    def log_loss(self, log_n: np.ndarray, log_d: np.ndarray) -> np.ndarray:
        return np.log(self.terms(log_n, log_d).sum(0))

    def best_log_n(self, log_budget: np.ndarray, size_exponent: float) -> np.ndarray:
        """The size with the lowest loss among all with N^size_exponent × D = budget."""
        _, log_a, log_b, alpha, beta = self.theta.T[..., None]
        # There, α × the size term = size_exponent × β × the length term.
        balance = log_a - log_b + np.log(alpha / (size_exponent * beta))
        shift = alpha * self.centre[0] + beta * (log_budget - self.centre[1])
        return (balance + shift) / (alpha + size_exponent * beta)

    def constants(self) -> dict[str, float]:
        """Of the first law, as papers give them."""
        log_e, log_a, log_b, alpha, beta = self.theta[0].tolist()
        return {
            "E": float(np.exp(log_e)),
            "A": float(np.exp(log_a + alpha * self.centre[0])),
            "B": float(np.exp(log_b + beta * self.centre[1])),
            "alpha": alpha,
            "beta": beta,
        }


def fit(log_n: np.ndarray, log_d: np.ndarray, log_loss: np.ndarray, is_tied: bool) -> Laws:
    """The best of several starts."""
    starts = []
    for exponent, share in itertools.product(START_EXPONENTS, START_FLOORS):
        floor = share * np.exp(log_loss.min())
        half_of_rest = np.log((np.exp(log_loss.mean()) - floor) / 2)
        starts.append([np.log(floor), half_of_rest, half_of_rest, exponent, exponent])
    centre = float(log_n.mean()), float(log_d.mean())
    laws = refit(Laws(np.array(starts), centre, is_tied), log_n, log_d, log_loss, iterations=200)
    best = _huber(log_loss - laws.log_loss(log_n, log_d)).argmin()
    return Laws(laws.theta[[best]], centre, is_tied)


def refit(laws: Laws, log_n: np.ndarray, log_d: np.ndarray, log_loss: np.ndarray, iterations: int) -> Laws:
    """Levenberg-Marquardt on reweighted least squares. Each law may have its own row of `log_loss`."""
    # Takes the free parameters to all five.
    expand = np.eye(5)[[0, 1, 2, 3, 3], :4] if laws.is_tied else np.eye(5)
    damping = np.full(len(laws.theta), 1e-3)
    for _ in range(iterations):
        terms = laws.terms(log_n, log_d)
        shares = terms / terms.sum(0)
        residuals = log_loss - np.log(terms.sum(0))
        of_exponents = -shares[1] * (log_n - laws.centre[0]), -shares[2] * (log_d - laws.centre[1])
        jacobian = np.stack([*shares, *of_exponents], axis=-1) @ expand
        weights = HUBER_DELTA / np.maximum(np.abs(residuals), HUBER_DELTA)
        weighted = np.swapaxes(jacobian * weights[..., None], 1, 2)
        curvature = weighted @ jacobian + damping[:, None, None] * np.eye(expand.shape[1])
        step = np.linalg.solve(curvature, weighted @ residuals[..., None])[..., 0] @ expand.T

        moved = Laws(np.clip(laws.theta + step, LOWEST, HIGHEST), laws.centre, laws.is_tied)
        is_better = _huber(log_loss - moved.log_loss(log_n, log_d)) < _huber(residuals)
        laws = Laws(np.where(is_better[:, None], moved.theta, laws.theta), laws.centre, laws.is_tied)
        damping = np.clip(np.where(is_better, damping / 4, damping * 4), 1e-10, 1e6)
    return laws


def _huber(residuals: np.ndarray) -> np.ndarray:
    size = np.abs(residuals)
    return np.where(size < HUBER_DELTA, size**2 / 2, HUBER_DELTA * (size - HUBER_DELTA / 2)).sum(-1)
