"""What a user asks of quantization, and from that, which layer gets which grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from lmexp.checks import UserError
from lmexp.models.base import LanguageModel, layers_named
from lmexp.models.grids import GROUP_SIZES, Fp8Grid, Grid, Int4Grid, Int8Grid, fitting_group
from lmexp.models.quantized import COMPUTE_DTYPES, quantized_layers
from lmexp.models.xonelm.attention import LatentAttention

TYPES = ("int4_gptq", "int4_awq", "int4_distill", "int4_rtn", "int8_dynamic", "int8_static", "fp8")
FLOAT_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
NEED_DATA = ("int4_gptq", "int4_awq", "int4_distill", "int8_static")
MIN_OUTPUTS = 64
# fp16 is also float16 and torch.float16.
DTYPE_SPELLINGS: dict[Any, torch.dtype | None] = {
    spelling: dtype
    for name, dtype in COMPUTE_DTYPES.items()
    for spelling in (name, dtype, str(dtype).removeprefix("torch.") if dtype else name)
}


class Plan(NamedTuple):
    grids: dict[str, Grid]  # by layer; a tied head is there as the embedding only
    left_float: dict[str, str]  # with the reason


@dataclass(frozen=True)
class Scheme:
    """The `quant` keys of conf/quantize.yaml."""

    type: str
    group_size: int = 128
    symmetric: bool = True
    double_quant: bool = False
    embeddings: bool | str = False
    compute_dtype: str | torch.dtype | None = "auto"
    skip: Sequence[str] | str = ()

    def __post_init__(self) -> None:
        choices: dict[str, tuple[Any, ...]] = {
            "type": (*TYPES, *FLOAT_TYPES),
            "group_size": GROUP_SIZES,
            "symmetric": (True, False),
            "double_quant": (True, False),
            "embeddings": (True, False, "int8"),
            "compute_dtype": tuple(COMPUTE_DTYPES),
        }
        for key, options in choices.items():
            value = getattr(self, key)
            valid = tuple(DTYPE_SPELLINGS) if key == "compute_dtype" else options
            if value not in valid or isinstance(value, float):
                listed = ", ".join(str(option).lower() for option in options)
                raise UserError(f"quant.{key}={value} is not valid. Choose from: {listed}.")
        if not isinstance(self.skip, Sequence):
            raise UserError(
                f"quant.skip={self.skip} is not valid. Give layer names, as in [down_proj, blocks.0]."
            )

    @property
    def is_int4(self) -> bool:
        return self.type.startswith("int4")

    @property
    def dtype(self) -> torch.dtype | None:
        return DTYPE_SPELLINGS[self.compute_dtype]

    def plan(self, model: LanguageModel) -> Plan:
        if self.type in FLOAT_TYPES:
            return Plan({}, {})
        if quantized_layers(model):
            raise UserError("This model is quantized already. Start from the float model.")
        layers = {
            name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Embedding)
        }
        skipped = layers_named(model, list(layers), self.skip, "quant.skip")
        if model.head.weight is model.embedding.weight:
            if "head" in skipped:
                skipped.add("embedding")
            del layers["head"]
        special = model.architecture.special_layers(model)
        plan = Plan({}, {})
        for name, layer in layers.items():
            choice = "in quant.skip" if name in skipped else self._choose(model, name, *layer.weight.shape)
            if name in special.not_linear or name in special.read_directly:
                choice = "not used as a plain linear layer"
            if isinstance(choice, str):
                plan.left_float[name] = choice
            else:
                plan.grids[name] = choice
        return plan

    def _choose(self, model: LanguageModel, name: str, rows: int, width: int) -> Grid | str:
        """A grid, or the reason why the layer stays float."""
        owner, _, own_name = name.rpartition(".")
        if name in ("embedding", "head"):
            if not self.embeddings:
                return "quant.embeddings=false"
            if self.embeddings == "int8":
                return Int8Grid()
        elif not name.startswith("blocks."):
            return "outside the blocks"
        elif isinstance(model.get_submodule(owner), LatentAttention) and own_name.startswith("latent_"):
            return "a latent map"
        if rows < MIN_OUTPUTS:
            return f"under {MIN_OUTPUTS} outputs"
        if not self.is_int4:
            return Fp8Grid() if self.type == "fp8" else Int8Grid()
        size = fitting_group(width, self.group_size)
        if size is None:
            return f"no group divides its width, {width}"
        return Int4Grid(size, self.symmetric, self.double_quant)
