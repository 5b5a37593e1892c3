"""Which of a draft's tokens the target keeps (Leviathan, Kalman and Matias, 2023), for all sequences at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lmexp.inference.sampling import Sampling, choose, draw, indices, probabilities, select_rows


@dataclass(eq=False)
class Proposal:
    """One round's draft tokens. Without any, verifying it is an ordinary decoding step."""

    sampling: Sampling
    generator: torch.Generator
    tokens: list[int] = field(default_factory=list)
    probs: list[Tensor] = field(default_factory=list)  # what each was drawn from, unless greedily


def extend(proposals: Sequence[Proposal], logits: Tensor) -> None:
    """Adds a token to each, from its row of the draft's logits."""
    samplings = [each.sampling for each in proposals]
    tokens = choose(logits, samplings, [each.generator for each in proposals])
    for proposal, token in zip(proposals, tokens, strict=True):
        proposal.tokens.append(token)
    if not all(sampling.is_greedy for sampling in samplings):
        for proposal, probs in zip(proposals, probabilities(logits, samplings), strict=True):
            proposal.probs.append(probs)


def verify(proposals: Sequence[Proposal], logits: Tensor) -> list[list[int]]:
    """For each, the accepted tokens and then one of the target's own. It has a row more than it has tokens."""
    rows: dict[Proposal, range] = {}
    start = 0
    for proposal in proposals:
        rows[proposal] = range(start, start + len(proposal.tokens) + 1)
        start = rows[proposal].stop
    sampled = [each for each in proposals if each.tokens and not each.sampling.is_greedy]
    plain = [each for each in proposals if not each.tokens or each.sampling.is_greedy]
    verified: dict[Proposal, list[int]] = {}
    for group, rule in (plain, _keep_if_equal), (sampled, _keep_by_chance):
        if group:
            own = select_rows(logits, [row for each in group for row in rows[each]])
            verified.update(zip(group, rule(group, own), strict=True))
    return [verified[each] for each in proposals]


def _keep_if_equal(proposals: list[Proposal], logits: Tensor) -> list[list[int]]:
    owners = _row_owners(proposals)
    choices = iter(choose(logits, [each.sampling for each in owners], [each.generator for each in owners]))
    verified = []
    for proposal in proposals:
        own = [next(choices) for _ in range(len(proposal.tokens) + 1)]
        kept = 0
        while kept < len(proposal.tokens) and proposal.tokens[kept] == own[kept]:
            kept += 1
        verified.append(own[: kept + 1])
    return verified


def _keep_by_chance(proposals: list[Proposal], logits: Tensor) -> list[list[int]]:
    """Turns draws from the draft's q into draws from the target's p. A token stays with chance min(1, p/q)."""
    p = probabilities(logits, [each.sampling for each in _row_owners(proposals)])
    nothing = torch.zeros_like(p[0])  # the draft's distribution after its last token
    q = torch.stack([row for each in proposals for row in (*each.probs, nothing)])
    tokens = indices([token for each in proposals for token in (*each.tokens, 0)], p)[:, None]
    chances = torch.cat([p.gather(1, tokens), q.gather(1, tokens)], dim=1).tolist()

    accepted, last_rows, start = [], [], 0
    for proposal in proposals:
        kept = 0
        for target_chance, draft_chance in chances[start : start + len(proposal.tokens)]:
            if float(torch.rand((), generator=proposal.generator)) * draft_chance >= target_chance:
                break
            kept += 1
        accepted.append(proposal.tokens[:kept])
        last_rows.append(start + kept)
        start += len(proposal.tokens) + 1
    weights = residual(select_rows(p, last_rows), select_rows(q, last_rows))
    following = draw(weights, [each.generator for each in proposals]).tolist()
    return [[*kept, token] for kept, token in zip(accepted, following, strict=True)]


def residual(p: Tensor, q: Tensor) -> Tensor:
    """What replaces a rejected token. It is p itself where the two differ by rounding alone."""
    excess = (p - q).clamp_(min=0)
    return torch.where(excess.sum(1, keepdim=True) > 0, excess, p)


def _row_owners(proposals: list[Proposal]) -> list[Proposal]:
    return [each for each in proposals for _ in range(len(each.tokens) + 1)]
