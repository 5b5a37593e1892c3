"""Where quantization can fold scales in XoneLM's blocks."""

from torch import nn

from lmexp.models.architecture import Architecture
from lmexp.models.folds import Fold, block_folds, input_channels
from lmexp.models.layers import Block
from lmexp.models.xonelm.attention import LatentAttention


class XoneLMArchitecture(Architecture):
    def folds(self, block: nn.Module) -> list[Fold]:
        if not isinstance(block, Block) or not isinstance(block.attention, LatentAttention):
            return super().folds(block)
        attention = block.attention
        # The hub's rows take the same norm and latent_down, so a fold leaves them as they were too.
        readers = attention.q_proj, attention.latent_down
        first_value_row = attention.latent_up.out_features // 2  # the keys come first
        rows = first_value_row + input_channels(attention.o_proj)
        return block_folds(block, readers, Fold(attention.latent_up, (attention.o_proj,), rows))
