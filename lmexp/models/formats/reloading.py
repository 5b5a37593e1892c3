"""Checks that a model's config.json would build the same model again, before it is trained or saved."""

import json

import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel
from lmexp.models.formats.empty import build_empty
from lmexp.models.quantized import quantized_layers
from lmexp.runtime.files import to_json
from lmexp.runtime.seeds import seeded

PROBE_TOKENS = 24
TOLERANCE = 1e-5  # of the largest logit; both models run the same operations on the same weights


def check_reloadable(model: LanguageModel) -> None:
    """Refuses a model that would compute something else once it is saved and loaded."""
    rebuilt = check_same_shapes(model)
    if rebuilt is None or model.architecture.runs_in_transformers:  # which builds it from config.json anyway
        return
    rebuilt.load_state_dict(model.state_dict(), assign=True)  # they share the weights, so no memory is needed
    rebuilt.to(model.device, next(model.parameters()).dtype)
    expected, found = _logits(model), _logits(rebuilt)
    # Logits that are not finite compare as False, and training reports those itself.
    differs = (found - expected).abs().max() > TOLERANCE * expected.abs().max()
    # A window may be longer than the probe.
    if differs or getattr(rebuilt, "windows", None) != getattr(model, "windows", None):
        raise UserError(
            f"A saved {type(model).__name__} could not be loaded again: with the same weights, its constructor's "
            "arguments give other logits. Make every setting an argument, and every random tensor a parameter "
            "or a persistent buffer."
        )


def check_same_shapes(model: LanguageModel) -> LanguageModel | None:
    """Gives the model that config.json builds, without weights, or None if quantization or an adapter changed it."""
    try:
        stored = json.loads(to_json(model.architecture.write_config(model.model_type, model.config)))
        rebuilt = build_empty(type(model), model.architecture.read_config(type(model), stored))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"A saved {type(model).__name__} could not be loaded again ({error}). "
            "Its constructor must take JSON values, by name."
        ) from None
    if quantized_layers(model) or model.adapter_base:
        return None
    if _shapes(rebuilt) != _shapes(model):
        raise UserError(
            f"A saved {type(model).__name__} could not be loaded again: its constructor's arguments give "
            "other weights than it has. Make every choice of layers or sizes an argument."
        )
    return rebuilt


def _shapes(model: LanguageModel) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.state_dict().items()}


@torch.no_grad()
def _logits(model: LanguageModel) -> Tensor:
    """In eval mode, which each module leaves again."""
    length = min(PROBE_TOKENS, model.max_positions or PROBE_TOKENS)
    tokens = [token % model.vocab_size for token in range(length + 1)]
    batch = Batch.from_sequences([tokens], domains=(0,), origins=(0,), examples=(0,)).to(model.device)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with seeded(model.device, "probe"):
        logits = model.head_logits(model.hidden_states(batch)).float()
    for module, training in modes.items():
        module.training = training
    return logits
