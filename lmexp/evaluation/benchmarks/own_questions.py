"""A user's multiple-choice questions, asked and judged by lm-eval's rules."""

import itertools
import random

import numpy as np

from lmexp.checks import UserError
from lmexp.data.readers.questions import Question
from lmexp.evaluation.benchmarks.suite import Answer
from lmexp.inference.engine import InferenceEngine
from lmexp.runtime.files import digest


class OwnQuestions:
    def __init__(self, name: str, questions: list[Question], shots: int, samples: int | None) -> None:
        if shots >= len(questions):
            raise UserError(
                f"task.shots={shots} needs more than the {len(questions)} questions of {name}. Lower it."
            )
        self.name, self.fingerprint = name, digest(questions)
        self.questions, self.shots, self.asked = questions, shots, questions[:samples]

    def answers(self, engine: InferenceEngine) -> list[Answer]:
        contexts = map(self._context, range(len(self.asked)))
        pairs = [
            (context, f" {choice}")
            for context, question in zip(contexts, self.asked, strict=True)
            for choice in question.choices
        ]
        log_probs = (each.log_prob for each in engine.log_likelihood(pairs))
        return [
            _judged(each, np.array(list(itertools.islice(log_probs, len(each.choices)))))
            for each in self.asked
        ]

    def _context(self, index: int) -> str:
        """The shots are other questions of the file, drawn anew for each question, but alike in every run."""
        question = self.questions[index]
        drawn = random.Random(index).sample(self.questions, self.shots + 1)
        shots = [each for each in drawn if _prompt(each) != _prompt(question)][: self.shots]
        solved = [f"{_prompt(each)} {each.choices[each.answer]}" for each in shots]
        return "\n\n".join([*solved, _prompt(question)])


def _prompt(question: Question) -> str:
    return f"{question.passage}\nQuestion: {question.text}\nAnswer:".lstrip("\n")


def _judged(question: Question, log_probs: np.ndarray) -> Answer:
    per_character = log_probs / [len(choice) for choice in question.choices]
    correct, correct_norm = (float(each.argmax() == question.answer) for each in (log_probs, per_character))
    return Answer(question.text, correct, correct_norm, chance=1 / len(question.choices))
