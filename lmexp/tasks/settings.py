"""The flat keys that only some tasks read, beside those that every training has."""

from dataclasses import dataclass, field

from lmexp.checks import NonNegative, Whole
from lmexp.training.previews import Preview
from lmexp.training.settings import Settings


@dataclass(frozen=True)
class TaskSettings(Settings):
    init_weights: str | None = None
    z_loss_weight: NonNegative = 0.0
    previews: list[Preview] | None = None
    score_samples: Whole = 0
    scorers: list[str] = field(default_factory=list)
    benchmarks: list[str] | str | None = None
    benchmarks_chat: bool | None = None

    location_keys = ("init_weights",)
    runtime_keys = ("previews",)
    measuring_keys = ("score_samples",)
