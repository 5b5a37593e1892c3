"""GRPO's batch source: a group of answers for each prompt, each with its advantage over the group."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import torch

from lmexp.data.batch import Batch
from lmexp.data.batch_source import BatchSource
from lmexp.data.sampler import Sampler
from lmexp.data.store.prompts import PromptRows
from lmexp.evaluation.rewards import Answer, Judgement, Reward, TrainerState, judge
from lmexp.models.base import LanguageModel
from lmexp.runtime import processes
from lmexp.runtime.seeds import derive_seed
from lmexp.tracking import console
from lmexp.training.rollouts import Answerer, Rollout, batch_of, prompts_in

# The names of a batch's values for each token.
ADVANTAGE, SAMPLED_LOG_PROB = "advantage", "sampled log prob"
WATCHED_STEPS = 3  # a warning needs its sign in so many steps together
COLLAPSED_SHARE = 0.9  # of the answers to different prompts being one and the same


@dataclass
class Judge:
    """Only the first process calls the rewards, so they may keep state or call a service."""

    rewards: Sequence[Reward]
    steps: int = 0  # of the whole run
    steps_per_epoch: int = 1
    under_schema: bool = False

    def __call__(self, rollouts: Sequence[Rollout], rows: PromptRows, steps_done: int) -> Judgement:
        answers = [
            Answer(rows.at(each.prompt.origin), each.generation.text, each.answer, self.under_schema)
            for each in rollouts
        ]
        state = TrainerState(steps_done, self.steps, steps_done / self.steps_per_epoch)
        return processes.on_main(lambda: judge(self.rewards, answers, state))


def mean_of(values: Iterable[float | None]) -> float | None:
    """Of those that are not None."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def summary(rollouts: Sequence[Rollout], judgement: Judgement, prefix: str) -> dict[str, Any]:
    """The numbers that training and validation both log."""
    by_name = {name: mean_of(values) for name, values in (judgement.metrics | judgement.values).items()}
    return {
        f"{prefix}_reward": mean_of(judgement.totals()),
        f"{prefix}_rewards": {name: value for name, value in by_name.items() if value is not None},
        f"{prefix}_answer_length": fmean(len(each.answer) for each in rollouts),
        f"{prefix}_cut_off": fmean(each.generation.finish_reason != "stop" for each in rollouts),
    }


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Each reward less the group's mean. An answer that no reward judged has none, and is not in the mean."""
    judged = {reward for reward in rewards if reward is not None}
    if len(judged) < 2:  # exactly zero, which the subtraction might miss by a rounding error
        return [0.0] * len(rewards)
    mean = mean_of(rewards) or 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


class Groups(BatchSource):
    """A step's answers depend only on the seed, the step and the weights, so it has no state to save."""

    def __init__(
        self,
        sampler: Sampler,
        rows: PromptRows,
        answerer: Answerer,
        judge: Judge,
        group_size: int,
        temperature: float,
        trains_on_all: bool,
    ) -> None:
        """`trains_on_all` keeps the answers without an advantage, which only a KL term learns from."""
        self.sampler, self.rows, self.answerer, self.judge = sampler, rows, answerer, judge
        self.group_size, self.temperature, self.trains_on_all = group_size, temperature, trains_on_all
        self._metrics: dict[str, Any] = {}
        self._watch = Watch()

    def batch(self, step: int, model: LanguageModel) -> Batch:
        prompts = prompts_in(self.sampler.batch(step), "chat")
        seed = derive_seed(self.sampler.seed, "answers", step)
        groups = self.answerer.answer(model, prompts, self.group_size, self.temperature, seed)
        # In this order, answers that start alike share more than their prompt.
        groups = [sorted(group, key=lambda each: each.answer) for group in groups]
        rollouts = [each for group in groups for each in group]

        judgement = self.judge(rollouts, self.rows, step - 1)
        totals, size = judgement.totals(), self.group_size
        gains = [advantages(totals[start : start + size]) for start in range(0, len(totals), size)]

        log_probs = [score.log_prob for each in rollouts for score in each.generation.scores]
        self._metrics = summary(rollouts, judgement, "train") | {
            "entropy": -fmean(log_probs),
            "no_signal": fmean(not any(own) for own in gains),
        }
        self._watch.see(Seen(step, rollouts, self._metrics), self.judge.steps)
        return self._weighted_batch(groups, gains, len(log_probs), model.reads_shared_starts)

    def __str__(self) -> str:
        answers = f"{self.group_size} answers of up to {self.answerer.max_new_tokens} tokens"
        return f"{self.sampler.batch_size} prompts × {answers}"

    def metrics(self) -> dict[str, Any]:
        return self._metrics

    def _weighted_batch(
        self, groups: list[list[Rollout]], gains: list[list[float]], tokens: int, shares_prompts: bool
    ) -> Batch:
        kept = [
            [(each, gain) for each, gain in zip(group, own, strict=True) if gain or self.trains_on_all]
            for group, own in zip(groups, gains, strict=True)
        ]
        batch = batch_of([[each for each, _ in group] for group in kept], shares_prompts)
        # The trainer divides by the tokens that it gets, and the loss is over those of all answers.
        scale = batch.num_targets / tokens
        values: dict[str, list[float]] = {ADVANTAGE: [], SAMPLED_LOG_PROB: []}
        for each, gain in (pair for group in kept for pair in group):
            of_prompt = [0.0] * (len(each.prompt.tokens) - 1)
            values[ADVANTAGE] += of_prompt + [gain * scale] * len(each.answer)
            values[SAMPLED_LOG_PROB] += of_prompt + [score.log_prob for score in each.generation.scores]
        return replace(batch, token_values={name: torch.tensor(own) for name, own in values.items()})


class Seen(NamedTuple):
    step: int
    rollouts: list[Rollout]
    metrics: dict[str, Any]


class Watch:
    """Warns once of each way in which a run stops learning."""

    def __init__(self) -> None:
        self._recent: deque[Seen] = deque(maxlen=WATCHED_STEPS)
        self._given: set[str] = set()

    def see(self, seen: Seen, steps: int) -> None:
        self._recent.append(seen)
        if len(self._recent) < min(WATCHED_STEPS, steps):
            return
        if all(each.metrics["no_signal"] == 1 for each in self._recent):
            self._warn(
                "no group had any signal: all answers to a prompt got the same reward. Use prompts that the "
                "model gets right sometimes, a reward with partial credit, or a larger task.group_size"
            )
        if fmean(each.metrics["train_cut_off"] for each in self._recent) > 0.5:
            self._warn(
                "most answers were cut off. Raise task.max_new_tokens and seq_len, or reward short answers"
            )
        rollouts = [rollout for each in self._recent for rollout in each.rollouts]
        [(_, repeats)] = Counter(each.generation.text.strip() for each in rollouts).most_common(1)
        if repeats >= COLLAPSED_SHARE * len(rollouts) and len({each.prompt.origin for each in rollouts}) > 1:
            self._warn(
                "the answers have collapsed: nearly all are the same, whatever the prompt. Lower lr, "
                "set task.beta, or see whether a reward pays for that answer"
            )

    def _warn(self, sign: str) -> None:
        if sign not in self._given:
            self._given.add(sign)
            console.warn(
                f"In the last {len(self._recent)} step(s) up to step {self._recent[-1].step}, {sign}."
            )
