"""The architecture of nanochat (Karpathy, 2025), as transformers has it."""

from typing import Any

from torch import Tensor

from lmexp.checks import Count, Positive, Rate
from lmexp.models.layers import WeightlessRMSNorm
from lmexp.models.llama.architecture import StandardNanoChat
from lmexp.models.llama.model import Llama, Windows
from lmexp.models.parts import Part, norm_factory


class NanoChat(Llama):
    """A Llama whose norms have no weights, with one after the embedding, and with other defaults."""

    model_type = "nanochat"
    architecture = StandardNanoChat()
    is_thread_safe = compiles_well = True
    optional_keys = ()
    default_norm = WeightlessRMSNorm

    def __init__(
        self,
        vocab_size: Count = 32000,
        dim: Count = 512,
        num_layers: Count = 12,
        num_heads: Count = 8,
        num_kv_heads: Count | None = None,
        mlp_dim: Count | None = None,
        max_positions: Count = 2048,
        dropout: Rate = 0.0,
        tie_embeddings: bool = False,
        rope_theta: Positive = 10000.0,
        norm_eps: Positive = 1e-6,
        *,
        head_dim: Count | None = None,
        rope_scaling: dict[str, Any] | None = None,
        attention_bias: bool = False,
        windows: Windows = None,
        qk_norm: bool = True,
        mlp: Part | list[Part] = "relu2",
        attention: Part | list[Part] | None = None,
        norm: Part | None = None,
        logit_softcap: Positive | None = 15.0,
    ) -> None:
        super().__init__(
            vocab_size, dim, num_layers, num_heads, num_kv_heads, mlp_dim or 4 * dim, max_positions, dropout,
            tie_embeddings, rope_theta, norm_eps, head_dim=head_dim, rope_scaling=rope_scaling,
            attention_bias=attention_bias, windows=windows, qk_norm=qk_norm, mlp=mlp, attention=attention,
            norm=norm, logit_softcap=logit_softcap,
        )  # fmt: skip
        self.embedding_norm = norm_factory(norm, norm_eps, self.default_norm)(dim)

    def input_states(self, tokens: Tensor) -> Tensor:
        return self.embedding_norm(self.embedding(tokens))

    def _set_rotary(self, scaling: dict[str, Any] | None) -> None:
        """nanochat rotates the other way, and normalizes queries and keys afterwards.

        A rotation keeps their length, so normalizing first is the same. Only YaRN's amplitude is cancelled by
        the later norm, apart from what it does to `eps`.
        """
        super()._set_rotary(scaling)
        frequencies, amplitude = self.rotary
        norms = [each for name, each in self.blocks.named_modules() if name.endswith((".q_norm", ".k_norm"))]
        for norm in norms:
            if isinstance(norm, WeightlessRMSNorm):
                norm.eps = self._norm_eps / amplitude**2
        self.rotary = -frequencies, 1.0 if norms else amplitude
