"""Loss on held-out tokens: overall, per byte, and by domain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.data.micro_batches import rank_micro_batches
from lmexp.data.spans import Spans
from lmexp.data.store.corpus import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel, Readout
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware
from lmexp.runtime.threads import POOL_THREADS, side_by_side

POSITION_EDGES = 2 ** np.arange(4, 32)  # the last position of each range


@dataclass(frozen=True)
class LossReport:
    loss: float  # nats for each supervised token
    perplexity: float
    bits_per_byte: float  # end tokens add to the bits, not to the bytes
    tokens: int
    domain_loss: dict[str, float]
    position_loss: dict[str, float]  # by how many tokens a prediction follows in its window, as in "17-32"


@dataclass(frozen=True)
class Validation:
    """The held-out spans that a model is measured on. The processes share them."""

    corpus: Corpus
    tokenizer: Tokenizer
    spans: Spans
    hardware: Hardware
    micro_batch_tokens: int
    in_halves: bool = False  # which go through the model side by side
    step: int = 0  # of training, that the model has behind it

    def batches(self) -> Iterator[Batch]:
        """This process's share."""
        tokens, parts = self.micro_batch_tokens, POOL_THREADS if self.in_halves else 1
        return rank_micro_batches(self.corpus.val, self.spans, tokens, self.hardware.sharded, parts)


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def evaluate_loss(model: LanguageModel, validation: Validation, observe: Readout | None = None) -> LossReport:
    """`observe` is shown each micro-batch's hidden states, so that other measures need no second pass."""

    def readout(model: LanguageModel, hidden: Tensor, batch: Batch) -> Tensor:
        if observe:
            observe(model, hidden, batch)
        return model.token_losses(hidden, batch)[0]

    @torch.no_grad()
    def forward(batch: Batch) -> tuple[Batch, Tensor]:
        with hardware.autocast():
            return batch, model(batch.to(hardware.device), readout=readout)

    model.eval()
    hardware, domains = validation.hardware, np.unique(validation.spans.domains)
    sums = np.zeros((3, len(domains)))  # nats, tokens and bytes of each domain
    by_position = np.zeros((3, len(POSITION_EDGES)))
    apply: Any = side_by_side if validation.in_halves else map
    for batch, losses in apply(forward, validation.batches()):
        assert batch.supervised is not None and batch.targets is not None
        rows = batch.supervised.numpy()
        is_first = np.diff(batch.examples, prepend=-1) != 0  # of a pair, only the chosen answer counts
        counted = np.repeat(is_first, batch.lengths)[rows]
        target_bytes = validation.tokenizer.token_bytes[batch.targets.numpy()]
        domain_columns = domains.searchsorted(np.repeat(batch.domains, batch.lengths)[rows])
        position_columns = POSITION_EDGES.searchsorted(batch.positions().numpy()[rows] + 1)
        for index, amounts in enumerate((losses.cpu().numpy(), 1, target_bytes)):
            weights = np.where(counted, amounts, 0)
            sums[index] += np.bincount(domain_columns, weights, minlength=len(domains))
            by_position[index] += np.bincount(position_columns, weights, minlength=len(POSITION_EDGES))

    nats, tokens, sizes = processes.total(torch.from_numpy(sums)).numpy()
    if not tokens.sum():
        raise UserError("The validation data has no supervised token. Raise seq_len or eval_max_tokens.")
    loss = float(nats.sum() / tokens.sum())
    # Several domains may share one name.
    names = np.array([validation.corpus.domain_name(int(domain)) for domain in domains])
    by_domain = {
        str(name): float(nats[names == name].sum() / count)
        for name in np.unique(names)
        if (count := tokens[names == name].sum())
    }
    return LossReport(
        loss=loss,
        perplexity=perplexity(loss),
        bits_per_byte=float(nats.sum() / math.log(2) / max(sizes.sum(), 1)),
        tokens=int(tokens.sum()),
        domain_loss=by_domain,
        position_loss=_position_losses(by_position, int(validation.spans.lengths.max())),
    )


def _position_losses(sums: np.ndarray, longest: int) -> dict[str, float]:
    nats, tokens, _ = processes.total(torch.from_numpy(sums)).numpy()
    losses = {}
    for index in np.flatnonzero(tokens):
        first = POSITION_EDGES[index - 1] + 1 if index else 1
        losses[f"{first}-{min(POSITION_EDGES[index], longest)}"] = float(nats[index] / tokens[index])
    return losses
