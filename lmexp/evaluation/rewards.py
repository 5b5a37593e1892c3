"""The checkers that reinforcement learning learns from: lmexp's scorers, and functions written for TRL."""

import asyncio
import atexit
import copy
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lmexp.checks import RewardFailed, UserError, first_line
from lmexp.data.store.prompts import PromptRow
from lmexp.evaluation.scorers import BUILT_IN, find_function, scored

NOT_COLUMNS = ("prompt", "completion", "completion_ids")  # TRL keeps these from its rewards too


class Answer(NamedTuple):
    row: PromptRow
    text: str
    token_ids: list[int]  # with the end token, if it has one
    under_schema: bool = False


class TrainerState(NamedTuple):
    """As much of transformers' as tells how far the run has come."""

    global_step: int  # the steps that are done
    max_steps: int
    epoch: float


@dataclass
class Judgement:
    """What the rewards say of some answers. A value is None where a reward did not judge."""

    values: dict[str, list[float | None]] = field(default_factory=dict)  # by reward
    metrics: dict[str, list[float]] = field(default_factory=dict)  # that a reward passed to log_metric
    extras: dict[str, list[Any]] = field(default_factory=dict)  # and to log_extra, one for each answer

    def totals(self) -> list[float | None]:
        """Each answer's sum, or None if no reward judged it."""
        judged = (
            [value for value in own if value is not None] for own in zip(*self.values.values(), strict=True)
        )
        return [sum(values) if values else None for values in judged]


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, name: str) -> "Reward":
        short, function = find_function(name, "task.rewards")
        if inspect.isclass(function):
            raise UserError(f"task.rewards: {name} should be a function.")
        return cls(short, function)

    @property
    def reads_columns(self) -> bool:
        """Whether it has TRL's form."""
        parameters = inspect.signature(self.function).parameters.values()
        has_only_keywords = all(each.kind is each.VAR_KEYWORD for each in parameters)
        return has_only_keywords or any(
            each.name in ("completions", "completion_ids", "prompts") for each in parameters
        )

    def __call__(self, answers: Sequence[Answer], context: dict[str, Any]) -> list[float | None]:
        """`context` has the keywords that are the same for all answers."""
        try:
            values = self._call(answers, context)
        except Exception as error:
            row = self._failing_row(answers, context)
            what = f"raised {type(error).__name__}{_place_of(error)}: {first_line(error)}"
            if self.reads_columns and isinstance(row.prompt, str) and "string indices" in str(error):
                what += ". Completions are texts here, as the prompt is. For turns, give the prompt as a list of turns"
            raise self._failed(row, what) from None
        if len(values) != len(answers):
            raise self._failed(answers[0].row, f"gave {len(values)} value(s) for {len(answers)} answers")
        return [self._number(value, answer.row) for value, answer in zip(values, answers, strict=True)]

    def _call(self, answers: Sequence[Answer], context: dict[str, Any]) -> list[Any]:
        if not self.reads_columns:
            return [self._score(answer) for answer in answers]
        values = self.function(**_taken_by(self.function, _keywords(answers) | context))
        return list(_event_loop().run(values) if inspect.iscoroutine(values) else values)

    def _score(self, answer: Answer) -> Any:
        reference = answer.row.reference
        texts = answer.text, reference, answer.row.question
        if self.function in BUILT_IN.values():
            return scored(self.name, self.function, *texts, answer.under_schema) if reference else None
        return self.function(*texts)

    def _failing_row(self, answers: Sequence[Answer], context: dict[str, Any]) -> PromptRow:
        """A reward gets many rows at once, so they are tried one by one. If none fails alone, the first stands in."""
        for where in dict.fromkeys(answer.row.where for answer in answers):
            own = [answer for answer in answers if answer.row.where == where]
            try:
                self._call(own, context)
            except Exception:
                return own[0].row
        return answers[0].row

    def _number(self, value: Any, row: PromptRow) -> float | None:
        if value is None:
            return None
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise self._failed(row, f"gave {str(value)[:80]}, where a finite number or None is needed")
        return number

    def _failed(self, row: PromptRow, what: str) -> RewardFailed:
        return RewardFailed(f"{row.where}: the reward {self.name} {what}.")


def load_rewards(names: Sequence[str]) -> list[Reward]:
    rewards = [Reward.load(name) for name in names]
    if not rewards:
        raise UserError("task=grpo needs rewards, as in 'task.rewards=[final_number,my_rewards.brief]'.")
    if len({reward.name for reward in rewards}) < len(rewards):
        raise UserError("task.rewards: two of the functions have the same name. Rename one.")
    return rewards


def judge(rewards: Sequence[Reward], answers: Sequence[Answer], state: TrainerState) -> Judgement:
    judgement = Judgement()
    context = {
        "trainer_state": state,
        "log_metric": lambda name, value: judgement.metrics.setdefault(name, []).append(float(value)),
        "log_extra": lambda name, values: judgement.extras.setdefault(name, []).extend(values),
    }
    for reward in rewards:
        judgement.values[reward.name] = reward(answers, context)
    return judgement


@cache
def _event_loop() -> asyncio.Runner:
    """One for all calls, since an async reward's client stays bound to the loop that first used it."""
    runner = asyncio.Runner()
    atexit.register(runner.close)
    return runner


def _place_of(error: Exception) -> str:
    """The line of the user's function that the error came through, if it got that far."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in frames
        if frame.filename != __file__ and "asyncio" not in Path(frame.filename).parts
    ]
    return f" in {Path(own[0].filename).name}, line {own[0].lineno}" if own else ""


def _keywords(answers: Sequence[Answer]) -> dict[str, Any]:
    """As TRL passes them. They are copies, so that a reward which changes one misleads no other."""
    names = [name for name in answers[0].row.columns if name not in NOT_COLUMNS]
    keywords = {name: [answer.row.columns[name] for answer in answers] for name in names}
    keywords["prompts"] = [answer.row.prompt for answer in answers]
    keywords["completions"] = [
        answer.text if isinstance(answer.row.prompt, str) else [{"role": "assistant", "content": answer.text}]
        for answer in answers
    ]
    keywords["completion_ids"] = [answer.token_ids for answer in answers]
    return copy.deepcopy(keywords)


def _taken_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """A function without **kwargs gets only what it names. It may name a column in lower case."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    lowered = {name.strip().casefold(): value for name, value in keywords.items()}
    named = {name: value for name, value in (lowered | keywords).items() if name in parameters}
    return keywords | named if takes_all else named
