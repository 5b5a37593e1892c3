"""Which quicker step a Llama decodes with, once that has given the logits of the ordinary one."""

import copy

import torch

from lmexp.data.batch import Batch
from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable
from lmexp.models.architecture import FastStep
from lmexp.models.llama.graphed_step import GraphedStep
from lmexp.models.llama.model import Llama
from lmexp.models.quantized import INT4_KERNEL_TOKENS, quantized_layers


def fast_step(model: Llama) -> FastStep | None:
    layers = frozenset(
        (type(layer), getattr(layer, "has_kernel", None)) for layer in model.blocks[0].modules()
    )
    case = model.norm.weight.dtype, model.head_dim, layers
    return _step_for(model) if DECODING_STEP.works(model.device, *case, model=model) else None


def _step_for(model: Llama) -> FastStep | None:
    if GraphedStep.suits(model):
        return GraphedStep(model)
    if not model.norm.weight.is_cpu:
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
        raise Unavailable("it is for fp32, int8 and int4 on a CPU, and for CUDA")
    # So many tokens that a CPU's quantized layers multiply in fp32. In bf16 they would round inputs otherwise.
    tokens = [token % model.vocab_size for token in range(INT4_KERNEL_TOKENS["cpu"] + 1)]
    plain = short.head(short.hidden_states(Batch.from_documents([tokens]).to(device))[:3])
    if not plain.isfinite().all():
        return []  # the decoder says so, whichever step it has
    cache = short.new_cache(3)
    fast = torch.cat([step(Batch.from_documents([[token]]), [cache], [0]) for token in tokens[:3]])
    return [(fast, plain.bfloat16() if quantized_layers(model) else plain)]  # its type sets the tolerance


DECODING_STEP = FastPath("Llama's decoding step", _try_step)
