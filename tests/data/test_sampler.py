import numpy as np
import pytest

from lmexp.data.batch import Batch
from lmexp.data.sampler import Sampler, evaluation_spans
from lmexp.data.store.corpus import Split


def numbered(seed):
    """Documents of unequal length, in which each token is its own place in the store."""
    random = np.random.default_rng(seed)
    offsets = np.concatenate([[0], random.integers(1, 70, size=random.integers(5, 40)).cumsum()])
    tokens = np.arange(offsets[-1])
    return Split(tokens, tokens, offsets, random.choice(3, len(offsets) - 1, p=[0.8, 0.1, 0.1])), random


@pytest.mark.parametrize("kind", ["text", "chat"])
@pytest.mark.parametrize("seed", range(10))
def test_every_token_is_a_target_once_per_epoch(seed, kind):
    split, random = numbered(seed)
    batch_size, seq_len = int(random.integers(1, 6)), int(random.integers(4, 40))
    sampler, orders = Sampler(split, kind, batch_size, seq_len, seed), []
    steps = sampler.steps_per_epoch
    for epoch in range(2):
        batches = [Batch.from_spans(split, sampler.spans(epoch * steps + n + 1)) for n in range(steps)]
        orders.append([target for batch in batches for target in batch.targets.tolist()])
        assert sorted(orders[-1]) == sorted(set(split.tokens) - set(split.offsets))
        assert all((batch.targets == batch.tokens + 1).all() for batch in batches)
        if kind == "text":
            assert all(len(batch.tokens) == batch_size * seq_len for batch in batches[:-1])
            assert max(length for batch in batches for length in batch.lengths) <= seq_len
        else:
            assert all(len(batch.lengths) == batch_size for batch in batches[:-1])
    assert orders[0] != orders[1]

    seen = np.cumsum([sampler.spans(step).num_tokens for step in range(1, 3 * steps + 1)])
    for tokens in random.integers(1, seen[-1], size=10):
        assert sampler.steps_for(int(tokens)) == seen.searchsorted(tokens) + 1


def test_a_steps_batch_depends_on_data_seed_and_step_alone():
    split, _ = numbered(1)
    walked = Sampler(split, "text", 2, 16, seed=3)
    expected = [list(walked.spans(step)) for step in range(1, 120)]
    for step in (119, 1, 57):
        assert list(Sampler(split, "text", 2, 16, seed=3).spans(step)) == expected[step - 1]
    assert list(Sampler(split, "text", 2, 16, seed=4).spans(1)) != expected[0]


def test_lengths_are_not_grouped_across_steps():
    offsets = np.concatenate([[0], np.arange(2, 802).cumsum()])  # stored from short to long
    tokens = np.zeros(offsets[-1], dtype=int)
    sampler = Sampler(Split(tokens, tokens, offsets, np.zeros(800)), "chat", 8, 1024, seed=0)
    lengths = np.array([sampler.spans(step).lengths for step in range(1, 101)])
    assert lengths.std(1).mean() > 0.8 * lengths.std()
    assert abs(np.corrcoef(lengths.mean(1)[1:], lengths.mean(1)[:-1])[0, 1]) < 0.3


@pytest.mark.parametrize("seed", range(10))
def test_dealing_and_packing_keep_whole_spans(seed):
    split, random = numbered(seed)
    spans, limit = evaluation_spans(split, 32), int(random.integers(10, 100))
    shards = spans.shard(int(random.integers(1, 5)))
    parts = [part for shard in shards for part in shard.pack(limit)]
    assert sorted(span for part in parts for span in part) == sorted(spans)
    assert all(part.num_tokens <= limit or len(part) == 1 for part in parts)
    assert np.ptp([shard.num_tokens for shard in shards]) <= 32


@pytest.mark.parametrize("seed", range(5))
def test_a_validation_sample_has_every_domain(seed):
    split, _ = numbered(seed)
    everything, sample = evaluation_spans(split, 16), evaluation_spans(split, 16, max_tokens=64)
    assert everything.num_tokens == len(split.tokens) - len(split)
    assert set(sample.domains) == set(everything.domains) and sample.num_tokens <= 64


@pytest.mark.parametrize("seed", range(10))
def test_a_pair_stays_together_in_every_step_process_and_micro_batch(seed):
    random = np.random.default_rng(seed)
    offsets = np.concatenate([[0], random.integers(2, 30, size=2 * 17).cumsum()])
    tokens = np.arange(offsets[-1])
    split = Split(tokens, tokens, offsets, random.integers(2, size=17).repeat(2), documents_per_example=2)
    pairs = set(map(tuple, offsets[:-1].reshape(-1, 2).tolist()))

    def pairs_of(spans):
        parts = [part for shard in spans.shard(3) for part in shard.pack(40)]
        return [tuple(pair) for part in parts for pair in part.starts.reshape(-1, 2).tolist()]

    sampler = Sampler(split, "chat", 4, 32, seed)
    steps = [pairs_of(sampler.spans(step + 1)) for step in range(sampler.steps_per_epoch)]
    assert [len(step) for step in steps] == [4, 4, 4, 4, 1]
    assert {pair for step in steps for pair in step} == pairs
    assert set() < set(pairs_of(evaluation_spans(split, 32, max_tokens=150))) < pairs
