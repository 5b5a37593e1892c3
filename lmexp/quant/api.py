"""`lmexp.quantize_model`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from lmexp.models.adapters.merge import merge
from lmexp.models.base import LanguageModel
from lmexp.quant.calibration import batches_of
from lmexp.quant.journal import Journal
from lmexp.quant.own_text import own_text
from lmexp.quant.quantizer import Quantizer, check_request, evaluating
from lmexp.quant.scheme import FLOAT_TYPES, Scheme
from lmexp.runtime.hardware import LAPTOP_TOKENS

OWN_TEXT = 128, 512  # windows, and their length


def quantize_model(
    model: LanguageModel,
    quant_type: str | None = None,
    group_size: int = 128,
    calibration_data: Any = None,
    embeddings: bool | str = False,
    *,
    symmetric: bool = True,
    double_quant: bool = False,
    compute_dtype: str | torch.dtype = "auto",
    skip: Sequence[str] | str = (),
) -> LanguageModel:
    """A quantized copy of the model, on its device. The options are the `quant` keys of conf/quantize.yaml.

    `calibration_data` is token ids: a (documents, length) array, or documents of any lengths. Without a
    `quant_type`, it is int4_gptq if there is such data, and int4_rtn if not. Without data, int4_distill
    calibrates on text that the model writes.
    """
    quant_type = quant_type or ("int4_rtn" if calibration_data is None else "int4_gptq")
    scheme = Scheme(quant_type, group_size, symmetric, double_quant, embeddings, compute_dtype, skip)
    if model.adapter_base or quant_type in FLOAT_TYPES:
        model = merge(copy.deepcopy(model))
    if calibration_data is None and quant_type == "int4_distill":
        count, length = OWN_TEXT
        check_request(model, scheme, count * length)
        length = min(length, model.max_positions or length)
        with evaluating(model):
            calibration_data = own_text(model, count, length, 0, Journal())
    batches = [] if calibration_data is None else batches_of(calibration_data, model, LAPTOP_TOKENS)
    return Quantizer(model, scheme, batches).run()
