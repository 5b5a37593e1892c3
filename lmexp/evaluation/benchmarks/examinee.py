"""A model that is asked questions: as plain text, or through its chat template."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from lmexp.checks import UserError
from lmexp.data.chat.messages import Message
from lmexp.data.chat.template import PROBE
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.likelihood import Likelihood, encode_pair, log_likelihoods
from lmexp.tracking import console


@dataclass(frozen=True)
class Examinee:
    """With `chat`, every context must come from `prompt`, since its control tokens count as such."""

    engine: InferenceEngine
    chat: bool = False
    system: str | None = None

    def prompt(self, messages: Sequence[Message], opening: str = "") -> str:
        """Up to the assistant's answer, and its `opening`."""
        template = self.engine.tokenizer.template
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        if messages[0]["role"] == "system" and not self._takes_system:
            messages = messages[1:]
        return template.prompt_text(messages) + template.escaped(opening)

    @cached_property
    def _takes_system(self) -> bool:
        try:
            self.engine.tokenizer.template.prompt_text([{"role": "system", "content": "probe0"}, PROBE[0]])
        except UserError:
            console.warn("The chat template takes no system text, so the questions are asked without it.")
            return False
        return True

    @cached_property
    def gap(self) -> str:
        """The white space that the template writes before an answer, and that its prompt lacks."""
        template = self.engine.tokenizer.template
        before = template.render(PROBE[:2], {}).rpartition("probe2")[0]
        before = before.removeprefix(template.prompt_text(PROBE[:1]))
        return before if before.isspace() else ""

    def encode(self, context: str) -> list[int]:
        if self.chat:
            return self.engine.tokenizer.template.encode([context])[0]
        return self.engine.encode(context)

    def log_likelihood(self, pairs: Iterable[tuple[str, str]]) -> list[Likelihood]:
        if not self.chat:
            return self.engine.log_likelihood(pairs)
        tokenizer = self.engine.tokenizer
        encoded = [
            encode_pair(tokenizer, context, tokenizer.template.escaped(answer), self.encode)
            for context, answer in pairs
        ]
        return log_likelihoods(self.engine.model, encoded)
