"""A rough estimate of what training will need of one device's memory, before any of it is asked for."""

from typing import Any, NamedTuple

from torch import nn

from lmexp.checks import UserError
from lmexp.data.sampler import Sampler
from lmexp.models.base import LanguageModel
from lmexp.models.formats.weights import distinct_weights
from lmexp.models.loss import SLICE_LOGITS
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware
from lmexp.tracking import console

OVERHEAD = 0.6e9  # torch itself on a CPU, and CUDA's context on a GPU
MOMENTS = 2  # AdamW's and LuminaV's, in fp32
# Numbers that a block keeps for the backward pass, for each input and output of its layers.
KEPT_PER_FEATURE = 1.1


class Estimate(NamedTuple):
    """In bytes."""

    weights: float
    training: float  # gradients, and the optimizer's state
    activations: float

    @property
    def total(self) -> float:
        return sum(self) + OVERHEAD

    def __str__(self) -> str:
        weights, training, activations = map(console.size, self)
        return (
            f"about {console.size(self.total)}: weights {weights}, gradients and optimizer {training}, "
            f"activations {activations}"
        )


def trained_parameters(model: LanguageModel) -> int:
    return sum(param.numel() for param in model.parameters() if param.requires_grad)


def non_embedding_parameters(model: LanguageModel) -> int:
    """Without the embedding and the head, so that tying them changes nothing."""
    tables = nn.ModuleList([model.embedding, model.head])
    packed = sum(getattr(module, "num_packed_weights", 0) for module in tables.modules())
    return model.num_parameters() - packed - sum(param.numel() for param in tables.parameters())


def micro_batch_tokens(model: LanguageModel, hardware: Hardware) -> int:
    width, layers = model.embedding.embedding_dim, len(model.blocks)
    return hardware.micro_batch_tokens(width, layers, is_frozen=bool(model.adapter_base))


def estimate_memory(model: LanguageModel, sampler: Sampler, hardware: Hardware) -> Estimate:
    size, shards = hardware.weight_dtype.itemsize, processes.count() if hardware.sharded else 1
    stored = distinct_weights(model).values()
    weights = sum(size * each.numel() if isinstance(each, nn.Parameter) else each.nbytes for each in stored)
    training = trained_parameters(model) * (size + 4 * MOMENTS)

    longest = sampler.longest_example
    tokens = min(max(micro_batch_tokens(model, hardware), longest), sampler.batch_size * longest)
    width, layers = model.embedding.embedding_dim, len(model.blocks)
    linears: list[Any] = [
        each for each in model.blocks.modules() if isinstance(each, nn.Linear) or _is_quantized(each)
    ]
    kept = KEPT_PER_FEATURE * sum(each.in_features + each.out_features for each in linears)
    if hardware.activation_checkpointing(width, layers):
        kept = kept / layers + width * layers
    logits = 4 * min(
        SLICE_LOGITS["cpu" if hardware.device.type == "cpu" else "gpu"], tokens * model.vocab_size
    )
    return Estimate(
        weights / shards, training / shards, tokens * kept * hardware.inference_dtype.itemsize + 2 * logits
    )


def check_memory(model: LanguageModel, sampler: Sampler, hardware: Hardware) -> Estimate:
    """Refuses what no batch size can make fit, and warns of the rest, since that is only an estimate."""
    estimate = estimate_memory(model, sampler, hardware)
    available = hardware.memory_bytes()
    if estimate.total <= available:
        return estimate
    fixes = [] if model.adapter_base else ["add adapter=lora"]
    if estimate.total - estimate.activations < available:
        if not hardware.activation_checkpointing(model.embedding.embedding_dim, len(model.blocks)):
            fixes.append("set hardware.activation_checkpointing=true")
        fixes.append("lower seq_len and hardware.micro_batch_tokens")
    is_quantized = any(map(_is_quantized, model.modules()))
    fixes.append("use a smaller model" if is_quantized else "train an adapter on an int4 base")
    message = f"Training needs {estimate}. There are {console.size(available)}. To make it fit, {', or '.join(fixes)}."
    if estimate.weights + estimate.training / (1 + MOMENTS) > available:  # whatever the optimizer
        raise UserError(message)
    console.warn(message)
    return estimate


def _is_quantized(layer: nn.Module) -> bool:
    return hasattr(layer, "num_packed_weights")
