"""The caches of several sequences as one of transformers', so that one pass continues them all."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from lmexp.runtime.hardware import upload

# Exactly these, since a subclass may keep more than its keys, values and states.
JOINABLE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)
STATES = ("conv_states", "recurrent_states")


class JointCache:
    """Keys are padded on the left. That keeps the distances between tokens, and so the windows."""

    def __init__(self, states: Sequence[Any], lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self.state = copy.copy(states[0])
        by_layer = zip(*(state.layers for state in states), strict=True)
        self.state.layers = [_joined(layers, max(lengths)) for layers in by_layer]

    def advance(self, count: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The (sequences, count) positions of the next tokens, and transformers' attention mask for them."""
        starts = np.array(self.lengths)[:, None]
        mask = np.arange(starts.max() + count) >= starts.max() - starts
        self.lengths = [length + count for length in self.lengths]
        positions = upload(torch.from_numpy(starts + np.arange(count)), device)
        if not any(map(_has_keys, self.state.layers)):
            return (
                positions,
                None,
            )  # nothing is padded, and Mamba would take the mask for one of the new tokens
        return positions, upload(torch.from_numpy(mask).long(), device)

    def row(self, index: int) -> Any:
        """One sequence's cache, as views."""
        state = copy.copy(self.state)
        state.layers = [_row_of(layer, index, self.lengths[index]) for layer in self.state.layers]
        return state


def cloned(state: Any) -> Any:
    """A deep copy would take the whole of a joint cache that `state` is a view of."""
    tensors = [
        tensor
        for layer in getattr(state, "layers", ())
        for value in vars(layer).values()
        for tensor in (value.values() if isinstance(value, dict) else [value])
        if isinstance(tensor, Tensor)
    ]
    return copy.deepcopy(state, {id(tensor): tensor.clone() for tensor in tensors})


def _joined(layers: Sequence[Any], length: int) -> Any:
    joint = _copied(layers[0], length)
    if _has_keys(joint):
        sizes = np.array([layer.keys.shape[2] for layer in layers])[:, None]
        # Padding repeats a sequence's first key, which the mask hides.
        places = sizes.cumsum(0) - sizes + np.maximum(np.arange(sizes.max()) - (sizes.max() - sizes), 0)
        rows = upload(torch.from_numpy(places.ravel()), joint.keys.device)
        for name in "keys", "values":
            end_to_end = torch.cat([getattr(layer, name)[0] for layer in layers], dim=1)
            setattr(joint, name, end_to_end.index_select(1, rows).unflatten(1, places.shape).transpose(0, 1))
    for name in STATES:
        for key, state in getattr(layers[0], name, {}).items():
            if state is not None:
                getattr(joint, name)[key] = torch.cat([getattr(layer, name)[key] for layer in layers])
    return joint


def _row_of(joint: Any, index: int, length: int) -> Any:
    layer, row = _copied(joint, length), slice(index, index + 1)
    if _has_keys(joint):
        layer.keys, layer.values = joint.keys[row, :, -length:], joint.values[row, :, -length:]
    for name in STATES:
        for key, state in getattr(joint, name, {}).items():
            if state is not None:
                getattr(layer, name)[key] = state[row]
    return layer


def _copied(layer: Any, length: int) -> Any:
    """With the same tensors, for a sequence of this length."""
    own = copy.copy(layer)
    vars(own).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
    if hasattr(layer, "cumulative_length"):
        own.cumulative_length = length
    if hasattr(layer, "cumulative_length_linear"):
        own.cumulative_length_linear = torch.tensor(length)  # a count, which may stay on the CPU
    return own


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.ndim == 4
