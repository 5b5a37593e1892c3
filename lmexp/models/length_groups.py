"""Pads documents of similar length into rectangles, so that attention needs neither a dense mask nor many calls."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lmexp.runtime.hardware import upload

# Each call has a fixed cost, so a document this close to its group's longest is padded to that length.
SLACK_TOKENS = 64
GPU_SLACK_SHARE = 0.25
# Up to this many attention scores for each head, padding everything costs a GPU less than a second call.
GPU_ONE_CALL = 1 << 23


class LengthGroups:
    """Groups of consecutive documents. Padding follows a document's end, where causal attention ignores it."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.tokens = sum(lengths)
        share = 0.0 if device.type == "cpu" else GPU_SLACK_SHARE
        is_small = device.type != "cpu" and len(lengths) * max(lengths) ** 2 <= GPU_ONE_CALL
        self.shapes: list[tuple[int, int]] = []  # documents, length
        padded_lengths = [max(lengths)] * len(lengths) if is_small else lengths
        for length in padded_lengths:
            count, longest = self.shapes[-1] if self.shapes else (0, -1)
            if 0 <= longest - length <= max(SLACK_TOKENS, share * longest):
                self.shapes[-1] = count + 1, longest
            else:
                self.shapes.append((1, length))
        firsts = itertools.accumulate((count for count, _ in self.shapes), initial=0)
        self.documents = [slice(*pair) for pair in itertools.pairwise(firsts)]

        self._fill: Tensor | None = None
        widths = np.array([length for count, length in self.shapes for _ in range(count)])
        if widths.sum() > sum(lengths):
            sizes = np.array(lengths)
            place = np.arange(widths.sum()) - np.repeat(widths.cumsum() - widths, widths)
            real = place < sizes.repeat(widths)
            self._fill = upload(torch.from_numpy(real.cumsum() - 1), device)  # padding repeats the last token
            self._real = upload(torch.from_numpy(np.flatnonzero(real)), device)

    def split(self, x: Tensor) -> list[Tensor]:
        """(tokens, …) to a (documents, length, …) tensor for each group."""
        if self._fill is not None:
            x = x.index_select(0, self._fill)
        parts = x.split([count * length for count, length in self.shapes]) if len(self.shapes) > 1 else [x]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        x = torch.cat([part.flatten(0, 1) for part in parts]) if len(parts) > 1 else parts[0].flatten(0, 1)
        return x if self._fill is None else x.index_select(0, self._real)
