"""How large a model's weights will be on disk."""

from lmexp.models.base import LanguageModel
from lmexp.models.formats.compressed_tensors import narrowed
from lmexp.models.formats.weights import distinct_weights
from lmexp.quant.scheme import Scheme

GIGABYTE = 1e9


def estimate_model_size(model: LanguageModel, embeddings: bool = False) -> dict[str, float]:
    """`params`, and the size in each format, with its scales and with the layers that stay float."""
    params = model.num_parameters()
    return {
        "params": params,
        "fp32_gb": 4 * params / GIGABYTE,
        "fp16_gb": 2 * params / GIGABYTE,
        "int8_gb": quantized_bytes(model, Scheme("int8_dynamic", embeddings=embeddings)) / GIGABYTE,
        "int4_gb": quantized_bytes(model, Scheme("int4_rtn", embeddings=embeddings)) / GIGABYTE,
    }


def quantized_bytes(model: LanguageModel, scheme: Scheme) -> int:
    grids = {f"{name}.weight": grid for name, grid in scheme.plan(model).grids.items()}
    return sum(
        grids[name].bytes_of(*weight.shape) if name in grids else narrowed(weight.detach()).nbytes
        for name, weight in distinct_weights(model).items()
    )
