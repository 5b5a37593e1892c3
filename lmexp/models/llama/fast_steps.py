"""Which quicker step a Llama decodes with, once that has given the logits of the ordinary one."""

import copy
import platform

import torch

from lmexp.data.batch import Batch
from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable
from lmexp.models.architecture import FastStep
from lmexp.models.llama.graphed_step import GraphedStep
from lmexp.models.llama.model import Llama
from lmexp.models.quantized import quantized_layers


def fast_step(model: Llama) -> FastStep | None:
    layers = frozenset(
        (type(layer), getattr(layer, "has_kernel", None)) for layer in model.blocks[0].modules()
    )
    case = model.norm.weight.dtype, model.head_dim, layers
    return _step_for(model) if DECODING_STEP.works(model.device, *case, model=model) else None


def _step_for(model: Llama) -> FastStep | None:
    if GraphedStep.suits(model):
        return GraphedStep(model)
    # Elsewhere numba has no OpenMP threads, and its own are slow to wake.
    if not model.norm.weight.is_cpu or platform.machine() not in ("x86_64", "AMD64"):
        return None
    from lmexp.models.llama.cpu_step import CpuStep  # and with it numba

    return CpuStep(model) if CpuStep.suits(model) else None


@torch.inference_mode()
def _try_step(device: torch.device, *case: object, model: Llama) -> Pairs:
    """On the model's first block, which is quick and leaves rounding no room to grow."""
    short = copy.copy(model)
    short._modules = model._modules | {"blocks": model.blocks[:1]}
    short.windows = model.windows[:1]
    step = _step_for(short)
    if step is None:
        raise Unavailable("it is for fp32, int8 and int4 on an x86 CPU, and for float models on CUDA")
    fast_cache, plain_cache, pairs = short.new_cache(3), short.new_cache(3), []
    for token in range(3):
        batch = Batch.from_documents([[token % model.vocab_size]])
        plain = short.head(short.hidden_states(batch.to(device), [plain_cache]))
        if not plain.isfinite().all():
            return []  # the decoder says so, whichever step it has
        # torch's packed kernels round their inputs to bf16.
        pairs.append((step(batch, [fast_cache], [0]), plain.bfloat16() if quantized_layers(model) else plain))
    return pairs


DECODING_STEP = FastPath("Llama's decoding step", _try_step)
