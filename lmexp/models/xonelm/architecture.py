"""What XoneLM's memory costs, and where quantization can fold scales in its blocks."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lmexp.models.architecture import Architecture
from lmexp.models.folds import Fold, block_folds, input_channels
from lmexp.models.layers import Block
from lmexp.models.xonelm.attention import LatentAttention


class XoneLMArchitecture(Architecture):
    def other_flops(self, model: Any, lengths: Sequence[int]) -> float:
        """The memory is written between chunks. The positions are projected once, and not for each token."""
        dim, memory = model.embedding.embedding_dim, model.memory
        flops = 0
        if model.positions and any(param.requires_grad for param in model.positions.parameters()):
            flops -= 4 * model.positions.in_features * dim * max(sum(lengths) - model.chunk_size, 0)
        if memory is None:
            return flops
        slots, rows = len(memory.terminals) * len(memory.slots), len(model.hub) - len(model.hub) // 2
        summary = 2 * model.chunk_size * dim * (dim + slots)
        routing = slots * dim * (memory.to_ball.out_features + 2 * rows)
        hub_latents = len(model.blocks) * rows * dim * model.kv_latent_dim
        gate = 2 * rows * dim * dim  # from the second write on
        for length in lengths:
            writes = (length - 1) // model.chunk_size
            flops += 6 * (writes * (summary + routing + hub_latents) + max(writes - 1, 0) * gate)
        return flops

    def folds(self, block: nn.Module) -> list[Fold]:
        if not isinstance(block, Block) or not isinstance(block.attention, LatentAttention):
            return super().folds(block)
        attention = block.attention
        # The hub's rows take the same norm and latent_down, so a fold leaves them as they were too.
        readers = attention.q_proj, attention.latent_down
        first_value_row = attention.latent_up.out_features // 2  # the keys come first
        rows = first_value_row + input_channels(attention.o_proj)
        return block_folds(block, readers, Fold(attention.latent_up, (attention.o_proj,), rows))
