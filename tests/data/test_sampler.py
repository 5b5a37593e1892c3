import numpy as np
import pytest

from lmexp.data.batch import Batch
from lmexp.data.sampler import Sampler, deal, evaluation_pieces, pack
from lmexp.data.store import Split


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
        batches = [Batch.from_pieces(split, sampler.pieces(epoch * steps + n + 1)) for n in range(steps)]
        orders.append([target for batch in batches for target in batch.targets.tolist()])
        assert sorted(orders[-1]) == sorted(set(split.tokens) - set(split.offsets))
        assert all((batch.targets == batch.tokens + 1).all() for batch in batches)
        if kind == "text":
            assert all(len(batch.tokens) == batch_size * seq_len for batch in batches[:-1])
            assert max(length for batch in batches for length in batch.lengths) <= seq_len
        else:
            assert all(len(batch.lengths) == batch_size for batch in batches[:-1])
    assert orders[0] != orders[1]

    seen = np.cumsum([sampler.pieces(step)[:, 1].sum() for step in range(1, 3 * steps + 1)])
    for tokens in random.integers(1, seen[-1], size=10):
        assert sampler.steps_for(int(tokens)) == seen.searchsorted(tokens) + 1


def test_a_steps_batch_depends_on_data_seed_and_step_alone():
    split, _ = numbered(1)
    walked = Sampler(split, "text", 2, 16, seed=3)
    expected = [walked.pieces(step) for step in range(1, 120)]
    for step in (119, 1, 57):
        assert np.array_equal(Sampler(split, "text", 2, 16, seed=3).pieces(step), expected[step - 1])
    assert not np.array_equal(Sampler(split, "text", 2, 16, seed=4).pieces(1), expected[0])


def test_lengths_are_not_grouped_across_steps():
    offsets = np.concatenate([[0], np.arange(2, 802).cumsum()])  # stored from short to long
    tokens = np.zeros(offsets[-1], dtype=int)
    sampler = Sampler(Split(tokens, tokens, offsets, np.zeros(800)), "chat", 8, 1024, seed=0)
    lengths = np.array([sampler.pieces(step)[:, 1] for step in range(1, 101)])
    assert lengths.std(1).mean() > 0.8 * lengths.std()
    assert abs(np.corrcoef(lengths.mean(1)[1:], lengths.mean(1)[:-1])[0, 1]) < 0.3


@pytest.mark.parametrize("seed", range(10))
def test_dealing_and_packing_keep_whole_pieces(seed):
    split, random = numbered(seed)
    pieces, limit = evaluation_pieces(split, 32), int(random.integers(10, 100))
    hands = deal(pieces, int(random.integers(1, 5)))
    parts = [part for hand in hands for part in pack(hand, limit)]
    assert sorted(np.concatenate(parts).tolist()) == sorted(pieces.tolist())
    assert all(part[:, 1].sum() <= limit or len(part) == 1 for part in parts)
    assert np.ptp([hand[:, 1].sum() for hand in hands]) <= 32


@pytest.mark.parametrize("seed", range(5))
def test_a_validation_sample_has_every_domain(seed):
    split, _ = numbered(seed)
    everything, sample = evaluation_pieces(split, 16), evaluation_pieces(split, 16, max_tokens=64)
    assert everything[:, 1].sum() == len(split.tokens) - len(split)
    assert set(sample[:, 2]) == set(everything[:, 2]) and sample[:, 1].sum() <= 64
