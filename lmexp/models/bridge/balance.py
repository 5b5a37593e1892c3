"""The load-balancing loss of a mixture of experts that transformers runs."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def balance_weight(whole: Any) -> float:
    """The config's weight of the loss. It is 0 for an architecture that has none, such as DeepSeek V3."""
    config = whole.config.get_text_config()
    has_loss = hasattr(sys.modules[type(whole).__module__], "load_balancing_loss_func")
    weight = getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None)
    return float(weight) if has_loss and weight else 0.0


def balance_losses(whole: Any, router_logits: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """For each token, the loss that transformers gives its document alone, so packing cannot change it.

    `router_logits` has a (tokens, experts) tensor for each layer with experts.
    """
    their_loss = sys.modules[type(whole).__module__].load_balancing_loss_func
    top_k = whole.config.get_text_config().num_experts_per_tok
    experts = router_logits[0].shape[-1]
    by_layer = [logits.split(list(lengths)) for logits in router_logits]
    losses = []
    for length, of_document in zip(lengths, zip(*by_layer, strict=True), strict=True):
        losses.append(their_loss(of_document, experts, top_k).expand(length))
    return torch.cat(losses)
