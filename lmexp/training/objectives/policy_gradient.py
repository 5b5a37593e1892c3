"""GRPO's loss (Shao et al., 2024), averaged over the step's answer tokens as in DAPO (Yu et al., 2025).

A token's loss is −advantage × its log-probability. Each batch is used for one update, so the ratio of the new
policy to the sampling one is 1, and there is nothing to clip.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.data.store.corpus import Corpus
from lmexp.data.store.prompts import PromptRows
from lmexp.evaluation.loss import Validation
from lmexp.evaluation.rewards import Judgement
from lmexp.inference.constraint import ruled_out_along
from lmexp.inference.decoder import UNLIKELY
from lmexp.inference.reasoning import opens_reasoning
from lmexp.kernels.softmax import cross_entropy_
from lmexp.models.base import LanguageModel, criterion_sums, supervised_rows
from lmexp.models.loss import Criterion, logit_slices
from lmexp.runtime.hardware import upload
from lmexp.tracking.metric import Metric
from lmexp.training.groups import ADVANTAGE, SAMPLED_LOG_PROB, Judge, summary
from lmexp.training.objectives.base import Objective
from lmexp.training.rollouts import Answerer, Prompt, Rollout, answers_in


@dataclass(frozen=True)
class Policy:
    """From logits to the distribution that a micro-batch's answers were sampled from."""

    targets: Tensor
    temperature: float
    ids: int  # the tokenizer's; a model may have more
    ruled_out: np.ndarray | None  # by the schema: (targets, ids / 8) bits

    def log_probs_(self, logits: Tensor, rows: slice) -> Tensor:
        """Overwrites the logits with softmax − one_hot(target), of the logits over the temperature."""
        if self.temperature != 1:
            logits.div_(self.temperature)
        logits[:, self.ids :] = UNLIKELY
        if self.ruled_out is not None:
            mask = np.unpackbits(self.ruled_out[rows], axis=1, count=self.ids).view(bool)
            logits[:, : self.ids].masked_fill_(upload(torch.from_numpy(mask), logits.device), UNLIKELY)
        return -cross_entropy_(logits, self.targets[rows])[0]

    def log_probs(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = supervised_rows(hidden, batch)
        slices = logit_slices(hidden, model.vocab_size)
        return torch.cat([self.log_probs_(model.head_logits(hidden[rows]).float(), rows) for rows in slices])


class PolicyGradient(Objective):
    metric = Metric("val_reward", higher_is_better=True)
    has_steady_loss = False

    def __init__(
        self,
        answerer: Answerer,
        judge: Judge,
        held_out: list[Prompt],
        rows: PromptRows,
        temperature: float,
        beta: float,
    ) -> None:
        self.answerer, self.judge, self.held_out, self.rows = answerer, judge, held_out, rows
        self.temperature, self.beta = temperature, beta
        self.latest: tuple[list[Rollout], Judgement] = [], Judgement()  # of validation
        self._first_weights: dict[str, Tensor] = {}

    def prepare(self, trainer: Any, corpus: Corpus, steps: int, folder: Path) -> None:
        """The reference is the model with its first weights, so only those that are trained need a copy."""
        self.judge.steps = steps
        if not self.beta:
            return
        copies = {
            weight: weight.detach().clone() for weight in trainer.model.parameters() if weight.requires_grad
        }
        # Each module once. One that has two names would be swapped twice, and then restored to the copy.
        for prefix, module in trainer.model.named_modules():
            own = module.named_parameters(prefix, recurse=False)
            self._first_weights |= {name: copies[weight] for name, weight in own if weight in copies}

    def loss(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        policy = self._policy(batch)
        values = {name: supervised_rows(each, batch) for name, each in batch.token_values.items()}
        reference = self._reference_log_probs(model, batch, policy) if self.beta else None
        apply = partial(
            self._sums_and_gradient_, policy, values[ADVANTAGE], values[SAMPLED_LOG_PROB], reference
        )
        total, kl, gap = criterion_sums(model, hidden, batch, Criterion(apply, sums=3))
        return {"objective": total, "log_prob_gap": gap} | ({"train_kl": kl} if self.beta else {})

    def validate(self, model: LanguageModel, validation: Validation) -> dict[str, Any]:
        """Greedy answers, so that two evaluations differ by the weights alone."""
        groups = self.answerer.answer(model, self.held_out, count=1, temperature=0, seed=0)
        self.answerer.release()
        rollouts = [rollout for [rollout] in groups]
        self.latest = rollouts, self.judge(rollouts, self.rows, validation.step)
        numbers = summary(*self.latest, "val")
        if numbers["val_reward"] is None:
            names = ", ".join(reward.name for reward in self.judge.rewards)
            raise UserError(
                f"No held-out answer was judged by {names}. A built-in reward needs each row's own answer, "
                "in a field named answer or as 'data.fields={completion: NAME}'."
            )
        return numbers

    def _sums_and_gradient_(
        self,
        policy: Policy,
        advantages: Tensor,
        sampled: Tensor,
        reference: Tensor | None,
        logits: Tensor,
        rows: slice,
    ) -> Tensor:
        log_probs = policy.log_probs_(logits, rows)
        log_ratio = torch.zeros_like(log_probs) if reference is None else reference[rows] - log_probs
        kl = log_ratio.exp() - log_ratio - 1  # Schulman's k3
        # TRL multiplies k3 by the policy ratio. The gradient for a log-probability is then −log_ratio, without bias.
        weights = advantages[rows] + self.beta * log_ratio
        logits.mul_(weights[:, None] / self.temperature)
        losses = self.beta * kl - advantages[rows] * log_probs
        return torch.stack([losses.sum(), kl.sum(), (log_probs - sampled[rows]).abs().sum()])

    def _policy(self, batch: Batch) -> Policy:
        assert batch.targets is not None
        tokenizer, grammar = self.answerer.tokenizer, self.answerer.grammar
        ruled_out = None
        if grammar:
            masks = [
                np.packbits(mask)
                for prompt, answer in answers_in(batch)
                for mask in ruled_out_along(grammar, opens_reasoning(tokenizer, prompt), answer)
            ]
            ruled_out = np.stack(masks)
        return Policy(batch.targets, self.temperature, len(tokenizer), ruled_out)

    @torch.no_grad()
    def _reference_log_probs(self, model: LanguageModel, batch: Batch, policy: Policy) -> Tensor:
        model.eval()
        try:
            return torch.func.functional_call(
                model, self._first_weights, (batch,), {"readout": policy.log_probs}, tie_weights=False
            )
        finally:
            model.train()
