"""`task=grpo`: sample answers, have rewards judge them, and make the better ones likelier."""

import json
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import Field

from lmexp.checks import Count, NonNegative, Positive, RewardFailed, listed
from lmexp.data.batch_source import BatchSource
from lmexp.data.sampler import Sampler
from lmexp.data.store.prompts import PromptRows
from lmexp.evaluation.rewards import load_rewards
from lmexp.evaluation.scorers import load_scorers
from lmexp.inference.grammars import Grammars, read_schema
from lmexp.models.base import LanguageModel
from lmexp.models.formats.folder import load_tokenizer
from lmexp.runtime import processes
from lmexp.runtime.files import digest
from lmexp.tasks.job import Job
from lmexp.tasks.train import summaries
from lmexp.tasks.train.base import TrainingTask, check_on_policy, warn_of_random_weights
from lmexp.tasks.train.data import TrainingData, prepare_data
from lmexp.tasks.train.sft import score_best
from lmexp.tracking.commands import command
from lmexp.tracking.comparability import REWARD
from lmexp.tracking.run import MENDABLE_CODE, Run
from lmexp.tracking.user_code import code_fingerprints
from lmexp.training.groups import Groups, Judge
from lmexp.training.objectives.base import Objective
from lmexp.training.objectives.policy_gradient import PolicyGradient
from lmexp.training.previews import FEWEST, ShowPreviews, report_previews
from lmexp.training.rollouts import Answerer, held_out_prompts

MAX_GROUP_SIZE = 1024


@dataclass(frozen=True)
class Grpo(TrainingTask):
    rewards: list[str] | str | None
    group_size: Annotated[int, Field(ge=2, le=MAX_GROUP_SIZE)]
    max_new_tokens: Count
    temperature: Positive
    beta: NonNegative
    schema: str | None
    eval_prompts: Count
    default_max_steps: Count

    code_keys = ("rewards",)
    file_keys = ("schema",)

    @cached_property
    def judge(self) -> Judge:
        return Judge(load_rewards(listed(self.rewards)), under_schema=bool(self.schema))

    def check(self, job: Job) -> None:
        super().check(job)
        job.data.use_prompts(with_columns=any(reward.reads_columns for reward in self.judge.rewards))
        check_on_policy(job, "task=grpo")
        read_schema(self.schema)
        load_scorers(job.settings.scorers)
        warn_of_random_weights(job, "GRPO")

    def training_data(self, job: Job) -> TrainingData:
        return prepare_data(job, adds_template=False)  # nothing here could teach a model new chat tokens

    def objective(self, job: Job, data: TrainingData) -> Objective:
        held_out = held_out_prompts(data.corpus, job.seq_len, self.eval_prompts)
        rows, names = PromptRows(data.corpus, "val"), sorted(listed(self.rewards))
        judged_rows = rows.fingerprint([prompt.origin for prompt in held_out])
        job.run.inputs.measured_on[REWARD] = digest(
            names, code_fingerprints(names), judged_rows, self.max_new_tokens, read_schema(self.schema)
        )
        return PolicyGradient(
            self._answerer(job, data), self.judge, held_out, rows, self.temperature, self.beta
        )

    def batches(self, job: Job, data: TrainingData, sampler: Sampler) -> BatchSource:
        rows, answerer = PromptRows(data.corpus, "train"), self._answerer(job, data)
        self.judge.steps_per_epoch = sampler.steps_per_epoch
        return Groups(sampler, rows, answerer, self.judge, self.group_size, self.temperature, self.beta > 0)

    def default_steps(self, sampler: Sampler) -> int:
        return self.default_max_steps

    def previews(self, job: Job, data: TrainingData, objective: Objective) -> ShowPreviews:
        if job.settings.previews is None and isinstance(objective, PolicyGradient):
            return partial(_show_answers, objective, job.run)
        return super().previews(job, data, objective)

    def run(self, job: Job) -> dict[str, Any]:
        data = self.training_data(job)
        try:
            result = self.train(job, data)
        except RewardFailed as error:
            job.run.so_far |= {MENDABLE_CODE: list(code_fingerprints(listed(self.rewards)))}
            again = command("train", {"resume": job.run.path})
            raise RewardFailed(
                f"{error} The steps so far are saved. Mend it, and continue with: {again}"
            ) from None
        result["val_reward_before"] = processes.on_main(lambda: _first_row(job.run)["val_reward"])
        if job.settings.score_samples:
            schema = read_schema(self.schema)
            result |= processes.on_main(lambda: score_best(job, data, self.max_new_tokens, schema))
        return result

    def report(self, job: Job, result: dict[str, Any]) -> None:
        has_template = bool(load_tokenizer(job.run.folder / "best").chat_template)
        summaries.show_result(job.run, result, is_chat=has_template)

    def _answerer(self, job: Job, data: TrainingData) -> Answerer:
        schema = read_schema(self.schema)
        grammar = None if schema is None else Grammars(data.tokenizer).compile(schema)
        return Answerer(data.tokenizer, self.max_new_tokens, job.seq_len, grammar)


def _first_row(run: Run) -> dict[str, Any]:
    with (run.folder / "metrics.jsonl").open("rb") as lines:
        return json.loads(lines.readline())


def _show_answers(objective: PolicyGradient, run: Run, model: LanguageModel, step: int) -> None:
    """A few of the held-out answers that were just judged."""
    rollouts, judgement = objective.latest
    rows = []
    for index, (rollout, total) in enumerate(zip(rollouts[:FEWEST], judgement.totals(), strict=False)):
        notes = ["not judged" if total is None else f"reward {total:.3g}"]
        notes += [
            f"{name} {values[index]}" for name, values in judgement.extras.items() if index < len(values)
        ]
        rows.append(
            (
                step,
                ", ".join(notes),
                objective.rows.at(rollout.prompt.origin).question,
                rollout.generation.text,
            )
        )
    report_previews(rows, run, is_chat=True)
