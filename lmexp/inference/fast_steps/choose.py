"""Chooses the fast decoding step for a model, after checking it against the ordinary forward pass."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lmexp.data.batch import Batch
from lmexp.inference.fast_steps.graphed_step import GraphedStep
from lmexp.kernels.fast_path import FastPath, Pairs, Unavailable
from lmexp.models.base import LanguageModel
from lmexp.models.llama.model import Llama
from lmexp.models.parts import part_classes
from lmexp.models.quantized import INT4_KERNEL_TOKENS, quantized_layers


class FastStep(Protocol):
    """Computes the logits of a few tokens faster than the model does, on the model's own weights and caches."""

    def takes(self, batch: Batch, caches: Sequence[Any]) -> bool: ...

    def __call__(self, batch: Batch, caches: Sequence[Any], rows: Sequence[int]) -> Tensor: ...


def choose_fast_step(model: LanguageModel) -> FastStep | None:
    """The step for the model's current device and dtype, if there is one."""
    if not (isinstance(model, Llama) and model.architecture.is_standard):
        return None  # the steps repeat Llama's forward pass, which a subclass may have changed
    modules = model.blocks[0].modules()
    layers = frozenset((type(layer), getattr(layer, "has_kernel", None)) for layer in modules)
    case = model.cache_like.dtype, model.head_dim, layers, part_classes(model)
    return _step_for(model) if DECODING_STEP.works(model.device, *case, model=model) else None


def _step_for(model: Llama) -> FastStep | None:
    if GraphedStep.suits(model):
        return GraphedStep(model)
    if not model.cache_like.is_cpu:
        return None
    from lmexp.inference.fast_steps.cpu_step import CpuStep  # imported late, since it loads numba

    return CpuStep(model) if CpuStep.suits(model) else None


@torch.inference_mode()
def _try_step(device: torch.device, *case: object, model: Llama) -> Pairs:
    """Checks only the first block, which is quick and keeps rounding errors from adding up."""
    short = copy.copy(model)
    short._modules = model._modules | {"blocks": model.blocks[:1]}
    short.windows = model.windows[:1]
    step = _step_for(short)
    if step is None:
        raise Unavailable("it is for the parts that it knows, on CUDA or in fp32, int8 and int4 on a CPU")
    # With this many tokens, quantized layers on a CPU multiply in fp32, which makes a precise reference.
    tokens = [token % model.vocab_size for token in range(INT4_KERNEL_TOKENS["cpu"] + 1)]
    plain = short.head_logits(short.hidden_states(Batch.from_documents([tokens]).to(device))[:6])
    if not plain.isfinite().all():
        return []  # the model is at fault, not the step, and the decoder will report it
    cache = short.new_cache(6)
    fast = [step(Batch.from_documents([[token]]), [cache], [0]) for token in tokens[:2]]
    fast.append(step(Batch.from_documents([tokens[2:6]]), [cache], range(4)))
    expected = plain.bfloat16() if quantized_layers(model) else plain  # its dtype sets the tolerance
    return [(torch.cat(fast), expected)]


DECODING_STEP = FastPath("Llama's decoding step", _try_step, missed_on=("cuda",))
