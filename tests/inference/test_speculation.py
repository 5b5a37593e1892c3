import copy
import itertools
import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from lmexp import InferenceEngine, load_draft
from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference import admission, speculation
from lmexp.inference.requests import Request, acceptance_rate
from lmexp.inference.sampling import Sampling
from lmexp.models.formats.folder import save_model
from tests.samples import small_model, stories

GREEDY = Sampling(temperature=0)


def perturbed(model, noise):
    """A draft that agrees with `model` often, but not always."""
    draft = copy.deepcopy(model)
    with torch.no_grad():
        for param in draft.parameters():
            param.add_(noise * torch.randn_like(param))
    return draft


def uncached_greedy(model, tokenizer, request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_new_tokens:
        with torch.no_grad():
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1, : len(tokenizer)].argmax()))
        if tokens[-1] in tokenizer.stop_ids:
            break
    return tokens[len(request.prompt) :]


def requests_of(lengths, new_tokens=30, sampling=GREEDY):
    pick = random.Random(0)
    return [Request(pick.choices(range(1, 320), k=n), new_tokens, sampling, seed=n) for n in lengths]


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("llama", {"windows": [5, None]}), ("xonelm", {}), ("xonelm", {"use_window": False})],
)
def test_greedy_speculation_gives_the_targets_tokens(name, options, tokenizer):
    target = small_model(name, 320, **options)
    draft = perturbed(target, 0.02)
    requests = requests_of([1, 6, 7, 8, 9, 17])  # around XoneLM's chunks of 8, of which 30 tokens cross more
    expected = [uncached_greedy(target, tokenizer, request) for request in requests]
    for length in (1, 3, 11):
        generations = InferenceEngine(target, tokenizer, draft=draft, draft_length=length).complete(requests)
        assert [each.token_ids for each in generations] == expected
        assert 0.3 < acceptance_rate(generations) < 0.95


@pytest.mark.parametrize("names", [("llama", "xonelm"), ("xonelm", "llama"), ("xonelm", "xonelm")])
def test_a_useless_draft_of_another_shape_changes_nothing(names, tokenizer):
    target = small_model(names[0], 320)
    draft = small_model(names[1], 320, **({"chunk_size": 3} if names[1] == "xonelm" else {}))
    requests = requests_of([2, 8], new_tokens=20)
    generations = InferenceEngine(target, tokenizer, draft=draft, draft_length=5).complete(requests)
    assert generations == InferenceEngine(target, tokenizer).complete(requests)
    assert sum(each.rejected for each in generations) > 20


@pytest.mark.parametrize("name", ["llama", "xonelm"])
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1.0, 0.9, 20)])
def test_a_model_accepts_all_of_its_own_proposals_in_fewer_passes(name, sampling, tokenizer, monkeypatch):
    """A draft's cache that went wrong would cost speed only, which no comparison of outputs shows."""
    monkeypatch.setattr(admission, "PREFILL_TOKENS", 5)
    monkeypatch.setattr(tokenizer, "stop_ids", frozenset())
    target, passes = small_model(name, 320), []
    engine = InferenceEngine(target, tokenizer, draft=copy.deepcopy(target), draft_length=3)
    read = engine.target.read
    monkeypatch.setattr(engine.target, "read", lambda *given: passes.append(1) or read(*given))
    [generation] = engine.complete(requests_of([13], 41, sampling))
    assert generation.rejected == 0 and len(generation.token_ids) == 41
    assert len(passes) == 3 + 40 - generation.accepted <= 3 + 11


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_the_draft_rolls_back_to_what_a_fresh_pass_would_propose(name, tokenizer):
    target = small_model(name, 320, **({"chunk_size": 64} if name == "xonelm" else {}))
    draft, [request] = perturbed(target, 0.03), requests_of([4], 50)
    [generation] = InferenceEngine(target, tokenizer, draft=draft, draft_length=3).complete([request])
    tokens = generation.token_ids
    with torch.no_grad():
        choices = draft(torch.tensor([[*request.prompt, *tokens]])).logits[0, 3:].argmax(1).tolist()
    place, accepted, rejected = 1, 0, 0
    while place < len(tokens):
        proposed = range(place, min(place + 3, 49, len(tokens)))
        run = len(list(itertools.takewhile(lambda at: choices[at] == tokens[at], proposed)))
        accepted, rejected, place = accepted + run, rejected + (run < len(proposed)), place + run + 1
    assert (generation.accepted, generation.rejected) == (accepted, rejected) and min(accepted, rejected) > 3


def chi_square_p(name, sampling, tokenizer, samples):
    """Whole sequences of four tokens, against their chances under the target's uncached forward pass."""
    torch.manual_seed(1)
    target, prompt = small_model(name, 320, num_layers=1), [5, 9, 200, 31, 7, 66]
    target.head.weight.data[list(tokenizer.stop_ids)] = 0  # so that no sequence ends early
    chances = {(): 1.0}
    for _ in range(4):
        with torch.no_grad():
            logits = target(torch.tensor([[*prompt, *start] for start in chances])).logits[:, -1]
        top, ids = (logits / sampling.temperature).topk(sampling.top_k)
        chances = {
            (*start, token): chance * share
            for (start, chance), row, shares in zip(chances.items(), ids, top.softmax(1), strict=True)
            for token, share in zip(row.tolist(), shares.tolist(), strict=True)
        }
    assert not tokenizer.stop_ids & set(itertools.chain(*chances))
    engine = InferenceEngine(target, tokenizer, draft=perturbed(target, 0.03), draft_length=2)
    generations = engine.complete([Request(prompt, 4, sampling, seed) for seed in range(samples)])
    counts = Counter(tuple(each.token_ids) for each in generations)
    assert set(counts) <= set(chances) and 0.3 < acceptance_rate(generations) < 0.9
    common = [sequence for sequence, chance in chances.items() if chance * samples >= 5]
    observed, expected = [counts[each] for each in common], [chances[each] * samples for each in common]
    return chisquare([*observed, samples - sum(observed)], [*expected, samples - sum(expected)]).pvalue


@pytest.mark.parametrize("name", ["llama", pytest.param("xonelm", marks=pytest.mark.slow)])
def test_sampled_speculation_draws_from_the_targets_distribution(name, tokenizer):
    assert chi_square_p(name, Sampling(0.6, 1.0, 3), tokenizer, 1200) > 0.01


def test_a_wrong_acceptance_rule_fails_that_test(tokenizer, monkeypatch):
    monkeypatch.setattr(speculation, "residual", lambda p, q: p)
    assert chi_square_p("llama", Sampling(0.6, 1.0, 3), tokenizer, 1200) < 1e-4


def test_a_token_is_kept_as_often_as_the_distributions_overlap():
    p, q = torch.tensor([0.5, 0.3, 0.2, 0.0]), torch.tensor([0.1, 0.5, 0.0, 0.4])
    generator = torch.Generator().manual_seed(0)
    proposals = [speculation.Proposal(Sampling(1, 1, 0), generator) for _ in range(4000)]
    speculation.extend(proposals, q.log().expand(4000, -1))
    proposed = [each.tokens[0] for each in proposals]
    kept = [tokens[0] for tokens in speculation.verify(proposals, p.log().expand(8000, -1))]
    assert 3 not in kept and chisquare([kept.count(i) for i in range(3)], [2000, 1200, 800]).pvalue > 0.01
    assert sum(a == b for a, b in zip(proposed, kept, strict=True)) / 4000 == pytest.approx(0.4, abs=0.025)


def test_a_sampled_prompt_in_a_batch_gives_what_it_gives_alone(tokenizer):
    target = small_model("llama", 320)
    engine = InferenceEngine(target, tokenizer, draft=perturbed(target, 0.03))
    requests = requests_of([1, 4, 9, 12], 15, Sampling(0.8, 0.9, 30))
    assert engine.complete(requests) == [engine.complete([request])[0] for request in requests]


def test_nothing_follows_an_end_token_or_a_stop_string_inside_an_accepted_draft(tokenizer):
    target, [request] = small_model("llama", 320), requests_of([5])
    [whole] = InferenceEngine(target, tokenizer).complete([request])
    firsts = [at for at, token in enumerate(whole.token_ids) if whole.token_ids.index(token) == at][1:7]
    assert len(firsts) >= 4
    for place in firsts:
        ending = Tokenizer(tokenizer.backend, tokenizer.named_tokens, None, [whole.token_ids[place]])
        [cut] = InferenceEngine(target, ending, draft=target, draft_length=4).complete([request])
        assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[: place + 1], "stop")

    stop = next(piece for at in firsts[1:] if (piece := tokenizer.decode([whole.token_ids[at]])).isascii())
    stopping = [Request(request.prompt, 30, GREEDY, stop=[stop])]
    [cut] = InferenceEngine(target, tokenizer, draft=target, draft_length=9).complete(stopping)
    assert [cut] == InferenceEngine(target, tokenizer).complete(stopping) and cut.finish_reason == "stop"


def test_streamed_pieces_join_to_the_text(tokenizer):
    target = small_model("xonelm", 320)
    engine = InferenceEngine(target, tokenizer, draft=perturbed(target, 0.02))
    pieces = list(engine.generate("The café", 40, seed=3, stream=True))
    assert len(pieces) > 10 and "".join(pieces) == engine.generate("The café", 40, seed=3)


def test_either_context_may_end_first(tokenizer):
    target, [request] = small_model("llama", 320, max_positions=24), requests_of([5])
    plain = InferenceEngine(target, tokenizer).complete([request])
    assert plain[0].finish_reason == "context"
    for context, most in ((3, 0), (12, 6), (100, 18)):
        draft = copy.deepcopy(target)
        draft.max_positions = context
        [generation] = InferenceEngine(target, tokenizer, draft=draft, draft_length=5).complete([request])
        assert [generation] == plain and most / 2 <= generation.accepted <= most


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(5.0, 1.0, 0)])
def test_padded_vocabularies_are_accepted_and_their_spare_ids_never_appear(sampling, tokenizer):
    engine = InferenceEngine(small_model("llama", 640), tokenizer, draft=small_model("llama", 900))
    [generation] = engine.complete(requests_of([3], 40, sampling))
    assert max(generation.token_ids) < 320 and generation.rejected


def test_a_draft_may_lack_tokens_that_were_added_for_the_target(tokenizer, tmp_path):
    chat = tokenizer.for_chat()
    save_model(small_model("llama", 320), tokenizer, tmp_path / "draft")
    target, draft = small_model("llama", len(chat)), load_draft(tmp_path / "draft", chat)
    answer = InferenceEngine(target, chat, draft=draft).generate("Hi", 12, temperature=0, chat=True)
    assert answer == InferenceEngine(target, chat).generate("Hi", 12, temperature=0, chat=True)


@pytest.mark.parametrize(("texts", "size"), [(stories(120, seed=5), 320), (stories(120), 300)])
def test_a_draft_whose_tokenizer_gives_other_ids_is_refused(texts, size, tokenizer, tmp_path):
    """The smaller one is the start of the target's: no id differs, but it never saw the longer tokens."""
    save_model(small_model("llama", 320), Tokenizer.train(texts, size), tmp_path / "draft")
    with pytest.raises(UserError, match="gives other ids than the target's: .* task=distill"):
        load_draft(tmp_path / "draft", tokenizer)


def test_an_unusable_draft_is_refused_by_name(tokenizer):
    target = small_model("llama", 320)
    with pytest.raises(UserError, match="320 ids, but the draft only 300"):
        InferenceEngine(target, tokenizer, draft=small_model("llama", 300))
    with pytest.raises(UserError, match="draft_length"):
        InferenceEngine(target, tokenizer, draft=target, draft_length=0)
    with pytest.raises(UserError, match="The draft's logits are not finite"):
        InferenceEngine(target, tokenizer, draft=perturbed(target, torch.nan)).generate("The", 5, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_speculation_on_a_gpu(name, tokenizer):
    target = small_model(name, 320)
    engine = InferenceEngine(target, tokenizer, "cuda", draft=perturbed(target, 0.02))
    assert engine.complete(requests_of([3, 9])) == InferenceEngine(target, tokenizer).complete(
        requests_of([3, 9])
    )
    assert acceptance_rate(engine.complete(requests_of([3, 9], sampling=Sampling()))) > 0.3
