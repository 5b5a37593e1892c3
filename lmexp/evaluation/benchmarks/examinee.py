"""A model that is asked questions: as plain text, or through its chat template."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lmexp.data.chat.messages import Message
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.likelihood import Likelihood, Pair, log_likelihoods


@dataclass(frozen=True)
class Examinee:
    """With `chat`, every context must come from `prompt`, since its control tokens count as such."""

    engine: InferenceEngine
    chat: bool = False
    system: str | None = None

    def prompt(self, messages: Sequence[Message], opening: str = "") -> str:
        """Up to the assistant's answer, and its `opening`."""
        template = self.engine.tokenizer.template
        needs_system = self.system and messages[0]["role"] != "system"
        system: list[Message] = [{"role": "system", "content": self.system}] if needs_system else []
        return template.prompt_text([*system, *messages]) + template.escaped(opening)

    def encode(self, context: str) -> list[int]:
        return (
            self.engine.tokenizer.template.encode([context])[0] if self.chat else self.engine.encode(context)
        )

    def log_likelihood(self, pairs: Iterable[tuple[str, str]]) -> list[Likelihood]:
        if not self.chat:
            return self.engine.log_likelihood(pairs)
        return log_likelihoods(self.engine.model, [self._pair(*each) for each in pairs])

    def _pair(self, context: str, answer: str) -> Pair:
        """As in plain text, white space at the end of the context belongs to the answer."""
        answer = self.engine.tokenizer.template.escaped(answer)
        first = self.encode(context.rstrip())
        whole = self.encode(context + answer)
        return Pair(tuple(first), tuple(whole[len(first) :] or self.encode(answer)))
