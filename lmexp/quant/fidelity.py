"""How close a quantized model stays to its source, and how fast each decodes."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.inference.engine import InferenceEngine
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.models.base import LanguageModel
from lmexp.models.teacher import Agreement, agreement, teacher_for
from lmexp.tracking import console

TIMED_TOKENS = 32
TIMED_ROUNDS = 3


class Fidelity(NamedTuple):
    source_perplexity: float
    perplexity: float
    kl: float  # KL(source ‖ quantized), in nats for each token
    top1_agreement: float
    tokens: int


@torch.inference_mode()
def compare(source: LanguageModel, quantized: LanguageModel, batches: Sequence[Batch]) -> Fidelity:
    """At the supervised positions of `batches`."""
    tokens = sum(batch.num_targets for batch in batches)
    if not tokens:
        raise UserError("The validation data has no supervised token. Raise seq_len or eval_max_tokens.")
    sums = torch.zeros(len(Agreement._fields), dtype=torch.float64)
    for batch in console.track(batches, "Comparing", len(batches)):
        batch = batch.to(source.device)
        teacher = teacher_for(source, batch)
        sums += torch.stack(agreement(teacher, quantized, quantized.hidden_states(batch), batch)).cpu()
    means = Agreement(*sums / tokens)
    return Fidelity(
        source_perplexity=float(means.teacher_cross_entropy.exp()),
        perplexity=float(means.cross_entropy.exp()),
        kl=float(means.kl),
        top1_agreement=float(means.same_top1),
        tokens=tokens,
    )


def decoding_speeds(engines: Sequence[InferenceEngine]) -> list[float]:
    """Tokens/s of each, for one greedy sequence: the best of a few rounds, taken in turns."""
    rounds = [[_decoding_speed(engine) for engine in engines] for _ in range(TIMED_ROUNDS)]
    return [max(speeds) for speeds in zip(*rounds, strict=True)]


def _decoding_speed(engine: InferenceEngine) -> float:
    tokens, start = 0, time.perf_counter()
    while tokens < TIMED_TOKENS:  # a sequence may end early; with a one-token prompt, every step is alike
        request = Request([engine.tokenizer.start_id], TIMED_TOKENS - tokens, Sampling(temperature=0), seed=0)
        tokens += len(engine.complete([request])[0].token_ids)
    return tokens / (time.perf_counter() - start)
