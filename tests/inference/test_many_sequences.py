"""Many sequences at once: the pool of their caches, and what they share."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from lmexp import InferenceEngine, Llama
from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.inference import admission
from lmexp.inference.requests import Request, samples_of
from lmexp.inference.sampling import Sampling
from lmexp.kernels.paged_attention import CPU_PAGED_ATTENTION
from tests.samples import small_model

MODELS = [
    {"name": "llama", "windows": [5, None]},
    {"name": "nanochat"},
    {"name": "xonelm"},
]


def random_requests(pick, count, vocabulary):
    """Many start alike, and some are the same."""
    stems = [[pick.randrange(1, vocabulary) for _ in range(70)] for _ in range(3)]
    requests = []
    while len(requests) < count:
        prompt = pick.choice(stems)[: pick.choice([1, 15, 16, 17, 40, 48, 70])]
        prompt += [pick.randrange(1, vocabulary) for _ in range(pick.choice([0, 0, 3]))]
        sampling = Sampling(pick.choice([0, 1.0]), pick.choice([0.9, 1]), pick.choice([0, 7, 50]))
        requests += samples_of(
            Request(prompt, pick.randint(1, 20), sampling, len(requests)), pick.choice([1, 1, 4])
        )
    return requests[:count]


def tokens_read(engine):
    """A list that gets the tokens of each of the target's passes."""
    passes, read = [], engine.target.read
    engine.target.read = lambda tokens, *rest: passes.append(sum(map(len, tokens))) or read(tokens, *rest)
    return passes


@pytest.mark.parametrize("options", MODELS, ids=str)
def test_a_seeded_answer_is_the_same_alone_and_among_63_others(options, tokenizer):
    engine = InferenceEngine(small_model(vocab_size=len(tokenizer), **options), tokenizer)
    requests = random_requests(random.Random(0), 64, len(tokenizer))
    together = engine.complete(requests)
    assert together == [engine.complete([request])[0] for request in requests]
    with CPU_PAGED_ATTENTION.avoided():
        assert engine.complete(requests) == together
    assert engine.target.pool.used_tokens == 0


@pytest.mark.parametrize("seed", range(4))
def test_no_block_leaks_or_is_wrongly_shared_when_requests_wait_and_are_cancelled(
    seed, tokenizer, monkeypatch
):
    monkeypatch.setattr(admission, "PREFILL_TOKENS", 24)
    pick, model = random.Random(seed), small_model("llama", len(tokenizer), max_positions=128)
    draft = small_model("llama", len(tokenizer), max_positions=128) if seed % 2 else None
    engine = InferenceEngine(model, tokenizer, draft=draft)
    requests = random_requests(pick, 40, len(tokenizer))
    expected = {id(request): engine.complete([request])[0] for request in requests}
    pool, batch = engine.target.pool, engine.new_batch(prefixes=True)
    pool.max_tokens, queue, seen = 200, batch.queue, Counter()

    while requests or len(batch):
        for _ in range(min(pick.randint(0, 3), len(requests))):
            batch.add(requests.pop(0))
        if len(batch) and pick.random() < 0.1:
            batch.remove(pick.choice(queue.waiting + queue.running))
            seen["cancelled"] += 1
        for sequence, _ in batch.step():
            if sequence.generation.finish_reason:
                assert sequence.generation == expected[id(sequence.request)]

        held = [(each.tokens, each.cache) for each in queue.running] + list(queue.prefixes.kept)
        owners = np.concatenate([np.zeros(0, int), *(cache.blocks for _, cache in held)])
        assert np.bincount(owners, minlength=len(pool.references)).tolist() == pool.references.tolist()
        contents = {}
        for tokens, cache in held:
            for place, block in enumerate(cache.blocks):
                if pool.references[block] > 1:  # then it is full, and follows the same tokens in each owner
                    start = list(tokens[: 16 * (place + 1)])
                    assert cache.length >= 16 * (place + 1) and contents.setdefault(block, start) == start
        assert pool.used_tokens <= pool.max_tokens
        seen.update(
            shared=len(contents), waited=any(not pool.has_room(each.capacity) for each in queue.waiting)
        )

    batch.clear()
    assert pool.used_tokens == 0 and (not draft or engine.draft.pool.used_tokens == 0)
    assert min(seen[name] for name in ("cancelled", "shared", "waited")) > 0


@torch.no_grad()
def test_a_cache_that_is_cropped_into_a_shared_block_leaves_its_fork_alone():
    model, ids = small_model("llama", max_positions=64), torch.randint(64, (41,)).tolist()
    cache = model.new_cache(50)
    model.hidden_states(Batch.from_documents([ids[:40]]), [cache])
    forked = cache.fork(40, 41)
    cache.crop(5)
    found = model.hidden_states(Batch.from_documents([[1] * 30, ids[40:]]), [cache, forked])
    whole = model.hidden_states(Batch.from_documents([ids[:5] + [1] * 30, ids]))
    torch.testing.assert_close(found, torch.cat([whole[5:35], whole[-1:]]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_the_samples_of_a_prompt_read_it_once(name, tokenizer):
    engine = InferenceEngine(small_model(name, len(tokenizer)), tokenizer)
    passes, prompts = tokens_read(engine), ["The cat went to the river.", "Story 4"]
    texts = engine.generate(prompts, 2, 5.0, n=8, seed=3)
    assert passes == [sum(len(engine.encode(each)) for each in prompts), 16]
    assert [len(each) for each in texts] == [8, 8] and len(set(texts[0])) > 4
    assert engine.generate(prompts[1], 2, 5.0, n=8, seed=3) == texts[1]
    assert engine.generate(prompts, 2, 5.0, seed=3) == [each[0] for each in texts]
    for wrong in {"n": 0}, {"n": 2, "stream": True}:
        with pytest.raises(UserError, match=r"\bn\b"):
            engine.generate("The", **wrong)


def test_prompts_with_one_long_start_read_it_once(tokenizer):
    engine = InferenceEngine(small_model("llama", len(tokenizer), max_positions=128), tokenizer)
    passes = tokens_read(engine)
    engine.complete([Request([*range(1, 101), last, 7], 1, Sampling()) for last in range(20)])
    assert sum(passes) == 100 + 20 * 2


def test_a_stream_that_is_dropped_gives_its_memory_back(tokenizer):
    engine = InferenceEngine(small_model("llama", len(tokenizer)), tokenizer)
    stream = engine.generate("The", 30, 1.0, stream=True, seed=1)
    assert next(stream) and engine.target.pool.used_tokens
    del stream
    assert engine.target.pool.used_tokens == 0


def test_a_subclass_of_llama_keeps_its_own_cache(tokenizer):
    class History(list):
        length = property(len)

    class Rereading(Llama):
        def new_cache(self, capacity=None):
            return History()

        def hidden_states(self, batch, cache=None):
            rows = []
            for history, new in zip(cache, batch.tokens.split(batch.lengths), strict=True):
                history += new.tolist()
                rows.append(super().hidden_states(Batch.from_documents([history]))[-len(new) :])
            return torch.cat(rows)

    llama = small_model("llama", len(tokenizer))
    own = Rereading(**llama.config)
    own.load_state_dict(llama.state_dict())
    found, expected = (
        InferenceEngine(each, tokenizer).generate(["The", "A"], 6, n=2, seed=0) for each in (own, llama)
    )
    assert found == expected


def test_a_short_request_does_not_wait_behind_many_long_prompts(tokenizer):
    engine = InferenceEngine(small_model("llama", len(tokenizer)), tokenizer)
    passes, batch = tokens_read(engine), engine.new_batch()
    for first in range(64):
        batch.add(Request([first] + [7] * 400, 1, Sampling(), top_log_probs=1, scores_prompt=True))
    short = batch.add(Request([5, 6], 2, Sampling(logit_bias=((tokenizer.end_id, -100),))))
    for _ in range(2):
        list(batch.step())
    assert short.generation.finish_reason == "length" and max(passes) <= admission.ROUND_TOKENS + 2
