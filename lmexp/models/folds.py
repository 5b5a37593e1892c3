"""Places where a scale can move from a layer's input into its weights, leaving the block's output as it was."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lmexp.models.layers import MLP, Block, GatedMLP, RMSNorm
from lmexp.models.parts import is_builtin


@dataclass(frozen=True)
class Fold:
    """Input channel i of every reader is proportional to row `rows[i]` of the source.

    Under grouped-query attention several channels come from one row of the values, and must share its scale.
    """

    source: nn.Module  # a norm or a linear layer
    readers: tuple[nn.Linear, ...]
    rows: Tensor

    def shared(self, statistic: Tensor, reduction: str) -> Tensor:
        """(channels,) with the "mean" or "amax" over each set of channels that share a scale."""
        by_row = statistic.new_zeros(int(self.rows.max()) + 1)
        return by_row.scatter_reduce_(0, self.rows, statistic, reduction, include_self=False)[self.rows]

    def apply(self, scales: Tensor) -> None:
        """Divide the readers' input by `scales` (channels,), and multiply their columns."""
        for param in self.source.parameters():  # its weight, and its bias
            by_row = scales.new_ones(len(param)).index_put_((self.rows,), scales)
            param.div_(by_row[:, None] if param.ndim == 2 else by_row)
        for reader in self.readers:
            reader.weight.mul_(scales)


def block_folds(block: Block, readers: tuple[nn.Linear, ...], values: Fold | None) -> list[Fold]:
    """`readers` take the attention's normed input, and `values` leads into its output projection.

    A scale is folded only through lmexp's own parts, and not into a norm that has no weight.
    """
    mlp, folds = block.mlp, []
    if readers and type(block.attention_norm) is RMSNorm:
        folds.append(Fold(block.attention_norm, readers, input_channels(readers[0])))
    if values:
        folds.append(values)
    if not isinstance(mlp, GatedMLP | MLP) or not is_builtin(type(mlp)):
        return folds
    if type(block.mlp_norm) is RMSNorm:
        mlp_readers = (mlp.gate_proj, mlp.up_proj) if isinstance(mlp, GatedMLP) else (mlp.up_proj,)
        folds.append(Fold(block.mlp_norm, mlp_readers, input_channels(mlp.up_proj)))
    if isinstance(mlp, GatedMLP):  # without a gate, the activation lies between the two layers
        folds.append(Fold(mlp.up_proj, (mlp.down_proj,), input_channels(mlp.down_proj)))
    return folds


def input_channels(layer: nn.Linear) -> Tensor:
    return torch.arange(layer.in_features, device=layer.weight.device)
