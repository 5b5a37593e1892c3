"""All that the points say: laws, predictions and multipliers. It is saved as scaling.json."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from lmexp.comparison.scaling.estimate import Estimate, Unsupported
from lmexp.comparison.scaling.multipliers import Pair, compare_entrants
from lmexp.comparison.scaling.points import Evidence

FORMAT_VERSION = 1
PREDICTED = "predicted"  # the folder of a ladder in which its predicted runs go, and stay out of the fit
FAR = 30  # times the compute of the largest run
SPLIT_REACH = 4  # an advised split may lie this factor beyond the measured tokens for each parameter
ROUGH = 0.03  # an error on the left-out runs that deserves a warning


@dataclass
class Prediction:
    name: str
    parameters: float
    tokens: float
    loss: float
    interval: tuple[float, float]
    best_split: dict[str, Any]  # of the same FLOPs: parameters, tokens and loss
    command: str | None = None
    actual: float | None = None  # the loss of that run, once it exists

    @property
    def held(self) -> bool | None:
        return None if self.actual is None else self.interval[0] <= self.actual <= self.interval[1]


@dataclass
class Outcome:
    evidence: Evidence
    estimates: dict[str, Estimate]
    refusals: dict[str, str]  # why an entrant has no law
    pairs: list[Pair]
    warnings: list[str]
    predictions: list[Prediction] = field(default_factory=list)

    @classmethod
    def of(cls, evidence: Evidence) -> "Outcome":
        estimates, refusals, warnings = {}, {}, list(evidence.warnings)
        for index, (name, points) in enumerate(sorted(evidence.points.items())):
            try:
                estimates[name] = Estimate(sorted(points, key=lambda point: point[:3]), seed=index)
            except Unsupported as reason:
                refusals[name] = f"No law is fitted to {name}: {reason}."
        for name, estimate in estimates.items():
            if estimate.holdout.error > ROUGH:
                warnings.append(
                    f"The law of {name} is rough: fitted without its largest runs, it misses them by "
                    f"{estimate.holdout.error:.1%}."
                )
            middle = np.mean(estimate.measured_range(), keepdims=True)
            log_n, log_d = (each[0, 0] for each in estimate.best_split(middle, estimate.flops))
            beyond = estimate.best_split(middle, estimate.flops, SPLIT_REACH)[0][0, 0]
            if abs(beyond - log_n) > 0.1:
                side = "more" if beyond < log_n else "fewer"
                warnings.append(
                    f"{name} would do better with {side} than {np.exp(log_d - log_n):.3g} tokens for each parameter, "
                    "which no run had. Its multipliers hold at that number."
                )
        return cls(evidence, estimates, refusals, compare_entrants(estimates), warnings)

    def predict(self, name: str, parameters: float, tokens: float) -> Prediction:
        estimate = self.estimates[name]
        log_n, log_d = np.log([parameters]), np.log([tokens])
        log_flops = estimate.flops.log_of(log_n, log_d)
        best_parameters, best_tokens = (
            float(np.exp(each[0, 0])) for each in estimate.best_split(log_flops, estimate.flops, SPLIT_REACH)
        )
        best_loss, _ = estimate.predict(best_parameters, best_tokens)
        best = {"parameters": round(best_parameters), "tokens": round(best_tokens), "loss": best_loss}
        prediction = Prediction(name, parameters, tokens, *estimate.predict(parameters, tokens), best)
        self.predictions.append(prediction)

        compute = float(np.exp(log_flops[0])) / max(point.flops for point in estimate.points)
        outside = float(np.exp(estimate.distance(log_n, log_d)[0]))
        place = f"{name} with {parameters:.3g} parameters and {tokens:.3g} tokens is a far extrapolation"
        if compute > FAR:
            self.warnings.append(f"{place}: it takes {compute:,.0f} times the compute of the largest run.")
        elif outside**2 > FAR:
            self.warnings.append(
                f"{place}: its size or length lies a factor of {outside:,.0f} outside the runs."
            )
        return prediction

    def result(self) -> dict[str, Any]:
        laws = {
            name: estimate.law.constants() | {"holdout_error": estimate.holdout.error}
            for name, estimate in self.estimates.items()
        }
        return {
            "format_version": FORMAT_VERSION,
            "metric": self.evidence.metric,
            "laws": laws,
            "predictions": [asdict(each) | {"held": each.held} for each in self.predictions],
            "multipliers": [asdict(each) for pair in self.pairs for each in pair.multipliers],
            "warnings": [*self.refusals.values(), *self.warnings],
        }
