"""How close a quantized model stays to its source, and how fast each decodes."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.inference.engine import InferenceEngine, Request
from lmexp.inference.sampling import Sampling
from lmexp.models.base import LanguageModel, supervised_rows
from lmexp.models.loss import logit_slices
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
    sums, tokens = torch.zeros(4, dtype=torch.float64), 0
    for batch in console.track(batches, "Comparing", len(batches)):
        batch = batch.to(source.device)
        assert batch.targets is not None
        hidden = [
            (model, supervised_rows(model.hidden_states(batch), batch)) for model in (source, quantized)
        ]
        for rows in logit_slices(hidden[0][1], source.vocab_size):
            before, after = (model.head(states[rows]).float().log_softmax(1) for model, states in hidden)
            losses = [-each.gather(1, batch.targets[rows, None]).sum() for each in (before, after)]
            agreeing = (before.max(1).indices == after.max(1).indices).sum()
            kl = after.neg_().add_(before).mul_(before.exp_()).sum()
            sums += torch.stack([*losses, kl, agreeing.float()]).cpu()
        tokens += len(batch.targets)
    if not tokens:
        raise UserError("The validation data has no supervised token. Raise seq_len or eval_max_tokens.")
    means = sums / tokens
    return Fidelity(*means[:2].exp().tolist(), *means[2:].tolist(), tokens)  # type: ignore[call-arg]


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
