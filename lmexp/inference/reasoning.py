"""A model's reasoning, which comes before its answer and between think tags."""

from collections.abc import Sequence

from lmexp.data.chat.messages import END_THINK, THINK
from lmexp.inference.text_stream import Vocabulary, unfinished_length

TAIL_TOKENS = 16  # enough for the tag and the white space after it, a byte at a time


def opens_reasoning(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    """Some chat templates write the opening tag themselves."""
    return vocabulary.decode(prompt[-TAIL_TOKENS:], False).rstrip().endswith(THINK)


class ReasoningFilter:
    """Splits a generation as it comes. The tags, and the white space beside them, belong to neither part."""

    def __init__(self, is_open: bool) -> None:
        self._part = "thought" if is_open else "unknown"
        self._held = ""
        self._drops_space = is_open  # at the start of the current part

    def push(self, piece: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are certain now. After the `last` piece, nothing is held back."""
        text, self._held = self._held + piece, ""
        if self._part == "unknown":
            start = text.lstrip()
            if start.startswith(THINK):
                text, self._part, self._drops_space = start.removeprefix(THINK), "thought", True
            elif THINK.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "answer":
            return "", self._opened(text)
        text, is_closed, answer = self._opened(text).partition(END_THINK)
        if is_closed or last:
            self._part, self._drops_space = "answer", True
            return text.rstrip(), self._opened(answer)
        thought = text[: len(text) - unfinished_length(text, [END_THINK])].rstrip()
        self._held = text[len(thought) :]
        return thought, ""

    def _opened(self, text: str) -> str:
        if self._drops_space:
            text = text.lstrip()
            self._drops_space = not text
        return text


def split_reasoning(vocabulary: Vocabulary, prompt: Sequence[int], text: str) -> tuple[str, str]:
    """The reasoning and the answer of a whole generation."""
    return ReasoningFilter(opens_reasoning(vocabulary, prompt)).push(text, last=True)
