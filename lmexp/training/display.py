"""What the user sees while the loop runs. Nothing here changes a result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lmexp.models.base import LanguageModel
from lmexp.tracking import console


class Display:
    def __init__(self, show_previews: Callable[[LanguageModel, int], None], starts_trained: bool) -> None:
        self.show_previews = show_previews
        self.starts_trained = starts_trained

    @contextmanager
    def progress_bar(self, steps: int, done: int) -> Iterator[None]:
        with console.bar("step", steps, done) as self._bar:
            yield

    def stepped(self, step: int, row: dict[str, Any] | None) -> None:
        """`row` holds the step's metrics, if they are logged."""
        note = f"loss {row['train_loss']:.4f}  {row['tokens_per_second']:,.0f} tokens/s" if row else None
        if (
            row and row.get("train_reward") is not None
        ):  # it tells how such a run is going, and the loss does not
            note = f"reward {row['train_reward']:.4f}"
        self._bar.update(step, note)

    def validated(self, step: int, validation: dict[str, Any], is_best: bool, model: LanguageModel) -> None:
        """Only the first process calls this."""
        numbers = [f"{key} {value:.4f}" for key, value in validation.items() if isinstance(value, float)]
        line = "  ".join([f"step {step}", *numbers])
        console.say(f"{line}  (best)" if is_best else line, "bold")
        if step or self.starts_trained:  # random weights have nothing to show
            self.show_previews(model, step)
        if not step:
            self._bar.restart_clock()
