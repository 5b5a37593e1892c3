"""What changes the logits before sampling: penalties, a bias, and the tokens that a grammar rules out."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmexp.inference.sampling import Sampling, indices
from lmexp.runtime.hardware import upload


class Place(NamedTuple):
    """Where a row of logits stands in its sequence."""

    sampling: Sampling
    prompt: Sequence[int]
    answer: Sequence[int]  # so far
    is_ruled_out: np.ndarray | None = None  # (vocabulary,)


def adjusted(logits: Tensor, places: Sequence[Place]) -> Tensor:
    """The given logits stay as they are."""
    changes = [_changes(place) for place in places]
    if any(changes):
        width = logits.shape[1]
        entries = indices([row * width + token for row, own in enumerate(changes) for token in own], logits)
        table = torch.tensor([change for own in changes for change in own.values()], dtype=logits.dtype)
        penalty, shift = upload(table, logits.device).unbind(1)
        picked = logits.flatten().index_select(0, entries)
        lowered = torch.where(picked < 0, picked * penalty, picked / penalty)  # Keskar et al., 2019
        logits = logits.flatten().index_copy(0, entries, lowered + shift).view(-1, width)
    if any(place.is_ruled_out is not None for place in places):
        mask = np.zeros(logits.shape, bool)
        for row, place in zip(mask, places, strict=True):
            if place.is_ruled_out is not None:
                row[:] = place.is_ruled_out
        logits = logits.masked_fill(upload(torch.from_numpy(mask), logits.device), -math.inf)
    return logits


def _changes(place: Place) -> dict[int, tuple[float, float]]:
    """By token: the repetition penalty, and what is then added to its logit."""
    sampling = place.sampling
    shifts = dict(sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(place.answer).items():
            penalty = count * sampling.frequency_penalty + sampling.presence_penalty
            shifts[token] = shifts.get(token, 0.0) - penalty
    changes = {token: (1.0, shift) for token, shift in shifts.items()}
    if sampling.repetition_penalty != 1:
        for token in {*place.prompt, *place.answer}:
            changes[token] = sampling.repetition_penalty, shifts.get(token, 0.0)
    return changes
