"""Loss on held-out tokens: overall, per byte, and by domain."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lmexp.checks import UserError
from lmexp.data.sampler import own_batches
from lmexp.data.store import Corpus
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware


@dataclass(frozen=True)
class LossReport:
    loss: float  # nats for each supervised token
    perplexity: float
    bits_per_byte: float  # end tokens add to the bits, not to the bytes
    tokens: int
    domain_loss: dict[str, float]


@torch.no_grad()
def evaluate_loss(
    model: LanguageModel,
    tokenizer: Tokenizer,
    corpus: Corpus,
    pieces: np.ndarray,
    hardware: Hardware,
    micro_batch_tokens: int,
) -> LossReport:
    """Over `pieces` of the validation split, which the processes share."""
    model.eval()
    domains = np.unique(pieces[:, 2])
    sums = np.zeros((3, len(domains)))  # nats, tokens and bytes of each domain
    for batch in own_batches(corpus.val, pieces, micro_batch_tokens, hardware.sharded):
        assert batch.supervised is not None and batch.targets is not None
        with hardware.autocast():
            losses, _ = model(batch.to(hardware.device), readout=LanguageModel.token_losses)
        owners = domains.searchsorted(np.repeat(batch.domains, batch.lengths)[batch.supervised.numpy()])
        for row, weights in zip(
            sums, (losses.cpu().numpy(), None, tokenizer.token_bytes[batch.targets.numpy()]), strict=True
        ):
            row += np.bincount(owners, weights, minlength=len(domains))

    nats, tokens, sizes = processes.total(torch.from_numpy(sums)).numpy()
    if not tokens.sum():
        raise UserError("The validation data has no supervised token. Raise seq_len or eval_max_tokens.")
    loss = float(nats.sum() / tokens.sum())
    by_domain = {
        corpus.domain_name(int(d)): float(n / t) for d, n, t in zip(domains, nats, tokens, strict=True) if t
    }
    return LossReport(
        loss=loss,
        perplexity=math.exp(loss) if loss < 700 else math.inf,
        bits_per_byte=float(nats.sum() / math.log(2) / max(sizes.sum(), 1)),
        tokens=int(tokens.sum()),
        domain_loss=dict(sorted(by_domain.items())),
    )
