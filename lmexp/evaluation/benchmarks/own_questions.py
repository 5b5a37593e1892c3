"""A user's multiple-choice questions, asked and judged by lm-eval's rules."""

import itertools
import random
from collections.abc import Iterable

import numpy as np

from lmexp.checks import UserError
from lmexp.data.chat.messages import Message
from lmexp.data.readers.questions import Question
from lmexp.evaluation.benchmarks.examinee import Examinee
from lmexp.evaluation.benchmarks.suite import Answer
from lmexp.inference.likelihood import Likelihood
from lmexp.runtime.files import digest


class OwnQuestions:
    def __init__(self, name: str, questions: list[Question], shots: int, samples: int | None) -> None:
        if shots >= len(questions):
            raise UserError(
                f"task.shots={shots} needs more than the {len(questions)} questions of {name}. Lower it."
            )
        self.name, self.fingerprint = name, digest(questions)
        self.questions, self.shots, self.asked = questions, shots, questions[:samples]

    def answers(self, examinee: Examinee) -> list[Answer]:
        pairs = []
        for index, question in enumerate(self.asked):
            pairs += _pairs(examinee, self._shots(index), question)
        likelihoods = iter(examinee.log_likelihood(pairs))
        return [_judged(each, itertools.islice(likelihoods, len(each.choices))) for each in self.asked]

    def _shots(self, index: int) -> list[Question]:
        """Other questions of the file, drawn anew for each question, but alike in every run."""
        drawn = random.Random(index).sample(self.questions, self.shots + 1)
        return [each for each in drawn if _prompt(each) != _prompt(self.questions[index])][: self.shots]


def _pairs(examinee: Examinee, shots: list[Question], question: Question) -> list[tuple[str, str]]:
    """The context with each choice."""
    if examinee.chat:
        turns = []
        for shot in shots:
            turns += [_asking(shot), {"role": "assistant", "content": shot.choices[shot.answer]}]
        context = examinee.prompt([*turns, _asking(question)])
        return [(context, examinee.gap + choice) for choice in question.choices]
    solved = [f"{_prompt(each)} {each.choices[each.answer]}" for each in shots]
    context = "\n\n".join([*solved, _prompt(question)])
    return [(context, f" {choice}") for choice in question.choices]


def _asking(question: Question) -> Message:
    return {"role": "user", "content": f"{question.passage}\n{question.text}".lstrip("\n")}


def _prompt(question: Question) -> str:
    return f"{question.passage}\nQuestion: {question.text}\nAnswer:".lstrip("\n")


def _judged(question: Question, likelihoods: Iterable[Likelihood]) -> Answer:
    log_probs = np.array([each.log_prob for each in likelihoods])
    per_character = log_probs / [len(choice) for choice in question.choices]
    correct, correct_norm = (float(each.argmax() == question.answer) for each in (log_probs, per_character))
    return Answer(question.text, correct, correct_norm, chance=1 / len(question.choices))
