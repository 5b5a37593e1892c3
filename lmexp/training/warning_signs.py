"""The checks that every training has: loss spikes, parameters that never train, and a run that got worse."""

import math
import statistics

from torch import nn

from lmexp.tracking import console
from lmexp.tracking.metric import Metric
from lmexp.training.progress import Progress

RECENT_STEPS = 50  # that a loss is compared with
# A spike lies above the recent median by all three of these.
SPIKE_DEVIATIONS, SPIKE_SHARE, SPIKE_NATS = 6, 0.2, 0.5
FEWEST_STEPS, EARLY_SPIKE_SHARE = 10, 2  # so few steps say little of the noise, so a spike must be larger
MAD_TO_DEVIATION = 1.4826
STEPS_TO_GET_A_GRADIENT = 20  # an expert of a mixture may be chosen by no token for a while
SHOWN_NAMES = 4


def check_for_spike(progress: Progress, loss: float) -> None:
    """Count and report a spike at the latest step. Several high steps in a row are one.

    One batch of unusual text, such as a page in another script, makes a single step high. So a spike must last for
    two steps, or double the loss.
    """
    recent = progress.recent_losses or [loss]
    median = statistics.median(recent)
    deviation = MAD_TO_DEVIATION * statistics.median(abs(each - median) for each in recent)
    share = SPIKE_SHARE if len(recent) >= FEWEST_STEPS else EARLY_SPIKE_SHARE
    is_high = loss > median + max(SPIKE_DEVIATIONS * deviation, share * abs(median), SPIKE_NATS)
    was_high, was_in_spike = progress.is_loss_high, progress.is_in_spike
    progress.is_loss_high = is_high
    progress.is_in_spike = is_high and (was_high or loss > 2 * abs(median))
    if progress.is_in_spike and not was_in_spike:
        progress.loss_spikes += 1
        if progress.loss_spikes == 1:  # the summary gives their number
            console.warn(
                f"The loss spiked at step {progress.step}, to {loss:.4g} from about {median:.4g}. "
                "If that recurs, lower lr. diagnostics=true shows which layers grow."
            )
    progress.recent_losses = [*progress.recent_losses, loss][-RECENT_STEPS:]


def check_for_gain(progress: Progress, metric: Metric) -> None:
    first, last = progress.first_loss, metric.cost(progress.validation[metric.name])
    if first is not None and math.isfinite(first) and last > first:
        console.warn(
            f"The run ended worse than it began: {metric.name} went from {console.cell(metric.value_of(first))} to "
            f"{console.cell(metric.value_of(last))}. Lower lr, or train for fewer epochs."
        )
    elif first is not None and progress.best_loss == first:
        console.warn(
            f"best/ is the model from before training, since no later {metric.name} was better. final/ has the last "
            "step. If few rows are held out, raise data.val_fraction."
        )


class UnusedParameters:
    """Finds the trainable parameters that the loss does not depend on."""

    def __init__(self, model: nn.Module) -> None:
        self.waiting = {name: param for name, param in model.named_parameters() if param.requires_grad}
        self.steps = 0

    def see_gradients(self) -> None:
        self.waiting = {name: param for name, param in self.waiting.items() if param.grad is None}
        self.steps += 1
        if self.steps == STEPS_TO_GET_A_GRADIENT:
            self.report()

    def report(self) -> None:
        if self.waiting and self.steps:
            names = ", ".join(list(self.waiting)[:SHOWN_NAMES])
            more = f" and {len(self.waiting) - SHOWN_NAMES} more" if len(self.waiting) > SHOWN_NAMES else ""
            console.warn(
                f"{names}{more} got no gradient in {self.steps} step(s), and so did not train. "
                "Use each in the forward pass, or freeze it with requires_grad_(False)."
            )
        self.waiting = {}
