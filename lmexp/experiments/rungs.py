"""One entrant at one depth of a ladder, and the overrides of its runs."""

from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from typing import Any

from lmexp.checks import UserError
from lmexp.comparison.contest.rules import Values
from lmexp.experiments.run import idle_job
from lmexp.experiments.search import Overrides
from lmexp.experiments.sweep import SearchSweep
from lmexp.tasks import Pretrain
from lmexp.tasks.train.length import new_model_parameters
from lmexp.tracking.keys import LENGTH_KEYS, override_key

SHORTER = (0.25, 0.5)  # the lengths that are measured besides the whole
# With steps in multiples of this, each length's decay starts at a checkpoint of the whole run.
STEP_MULTIPLE = 20
CHECKPOINTS = 5


@dataclass(frozen=True)
class Rung:
    words: Overrides  # the entrant and the size
    config: dict[str, Any]
    parameters: int
    steps: int
    epoch_tokens: int

    @classmethod
    def of(cls, sweep: SearchSweep, entrant: Overrides, depth: int) -> "Rung":
        has_size = any(override_key(word) == "size" for word in sweep.overrides)
        words = (*entrant, *([] if has_size else ["size=scaled"]), f"size.depth={depth}")
        config = sweep.config_of(words)
        task, job = idle_job(config, sweep.folder)
        if not isinstance(task, Pretrain):
            raise UserError("A ladder pretrains new models, so it needs task=pretrain.")
        for key in *LENGTH_KEYS, "early_stopping_patience":
            if config.get(key):
                raise UserError(f"A ladder's lengths follow from size.tokens_per_parameter. Drop {key}.")
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # each job will say all this
            task.check(job)
            data = task.training_data(job)
        parameters = new_model_parameters(job, data)
        steps = config["size"]["tokens_per_parameter"] * parameters / (job.settings.batch_size * job.seq_len)
        steps = STEP_MULTIPLE * max(round(steps / STEP_MULTIPLE), 1)
        return cls(words, config, parameters, steps, len(data.corpus.train.tokens))

    @property
    def tokens(self) -> int:
        return self.steps * self.config["batch_size"] * self.config["seq_len"]

    @property
    def flops(self) -> float:
        """Roughly, which is enough to plan by."""
        return 6.0 * self.parameters * self.tokens

    @property
    def branches(self) -> bool:
        """Whether a shorter run can start from a checkpoint of the whole one."""
        return self.config["schedule"] == "wsd" and not self.config["eval_interval"]

    @property
    def cost_of_a_seed(self) -> float:
        """With all its lengths, in runs of the whole length."""
        return 1 + sum(SHORTER) * (self.config["decay_ratio"] if self.branches else 1)

    def plain_run(self, values: Values, steps: int | None = None) -> Overrides:
        """As the user would type it."""
        return (*self.words, *(f"{key}={value}" for key, value in values), f"max_steps={steps or self.steps}")

    def run(self, values: Values, seed: int, share: float = 1) -> Overrides:
        own = dict(values) | {"seed": seed, "max_steps": round(share * self.steps), "previews": "[]"}
        own["eval_interval"] = self.config["eval_interval"] or self.steps
        if self.branches:
            # All lengths need the same warm-up, and it must end before the shortest one's decay.
            ratio = dict(values).get("warmup_ratio", self.config["warmup_ratio"])
            warmup = max(round(ratio * self.steps), self.config["min_warmup_steps"])
            interval = self.steps // CHECKPOINTS
            own |= {"warmup_ratio": 0, "min_warmup_steps": min(warmup, interval)}
            own |= {"save_interval": interval, "keep_checkpoints": CHECKPOINTS}
        return (*self.words, *(f"{key}={value}" for key, value in own.items()))
