"""Places where a scale can move from a layer's input into its weights, leaving the block's output as it was."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.models.layers import Block
from lmexp.models.llama import Attention
from lmexp.models.xonelm_attention import LatentAttention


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


def folds_of(block: nn.Module) -> list[Fold]:
    if not isinstance(block, Block) or not isinstance(block.attention, Attention | LatentAttention):
        raise UserError(
            f"lmexp does not know where to fold scales in a {type(block).__name__}, which AWQ and smoothing "
            "need. Use int4_gptq, int4_rtn or fp8, or int8_dynamic without calibration."
        )
    attention, mlp, device = block.attention, block.mlp, block.mlp_norm.weight.device

    def channels(layer: nn.Linear) -> Tensor:
        return torch.arange(layer.in_features, device=device)

    readers: tuple[nn.Linear, ...]
    if isinstance(attention, Attention):
        readers, values = (attention.q_proj, attention.k_proj, attention.v_proj), attention.v_proj
        heads = torch.arange(values.out_features, device=device).view(-1, attention.head_dim)
        rows = heads.repeat_interleave(attention.o_proj.in_features // values.out_features, dim=0).flatten()
    else:  # the hub's rows take the same norm and latent_down, so they stay as they were too
        readers, values = (attention.q_proj, attention.latent_down), attention.latent_up
        rows = values.out_features // 2 + channels(attention.o_proj)
    return [
        Fold(block.attention_norm, readers, channels(attention.q_proj)),
        Fold(values, (attention.o_proj,), rows),
        Fold(block.mlp_norm, (mlp.gate_proj, mlp.up_proj), channels(mlp.up_proj)),
        Fold(mlp.up_proj, (mlp.down_proj,), channels(mlp.down_proj)),
    ]
