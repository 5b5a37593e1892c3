"""What the user sees while the loop runs. Nothing here changes a result."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lmexp.models.base import LanguageModel
from lmexp.tracking import console

PREVIEW_SECONDS = 120  # between previews in the terminal. wandb and the run's folder get each one.


class Display:
    def __init__(self, show_previews: Callable[[LanguageModel, int], None], starts_trained: bool) -> None:
        self.show_previews = show_previews
        self.starts_trained = starts_trained
        self._previewed = time.monotonic()

    @contextmanager
    def progress_bar(self, steps: int, done: int) -> Iterator[None]:
        with console.bar("step", steps, done) as self._bar:
            yield

    def stepped(self, step: int, row: dict[str, Any] | None) -> None:
        """`row` holds the step's metrics, if they are logged."""
        if row is None:
            note = None
        elif row.get("train_reward") is not None:  # the loss of such a run says nothing
            note = f"reward {row['train_reward']:.4f}"
        else:
            note = f"loss {console.cell(row['train_loss'])}  {row['tokens_per_second']:,.0f} tokens/s"
        self._bar.update(step, note)

    def validated(self, step: int, validation: dict[str, Any], is_best: bool, model: LanguageModel) -> None:
        """Only the first process calls this."""
        numbers = [
            f"{key} {console.cell(value)}" for key, value in validation.items() if isinstance(value, float)
        ]
        line = "  ".join([f"step {step}", *numbers])
        console.say(f"{line}  (best)" if is_best else line, "bold")
        if step or self.starts_trained:  # random weights have nothing to show
            # The last ones are part of the run's summary.
            is_due = step < self._bar.total and time.monotonic() - self._previewed > PREVIEW_SECONDS
            with console.quiet(not is_due):
                self.show_previews(model, step)
            if is_due:
                self._previewed = time.monotonic()
        if not step:
            self._bar.restart_clock()
