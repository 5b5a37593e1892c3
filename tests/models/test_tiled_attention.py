"""Attention that skips what is masked, against the whole square under a dense mask in fp64."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lmexp.data.batch import Batch
from lmexp.kernels.attention import plain_attention
from lmexp.kernels.tiled_attention import TILED_ATTENTION, Pattern, edges_of, tiled_attention, unbiased
from lmexp.models import attention as model_attention
from lmexp.runtime.threads import thread_count
from tests.samples import small_model


def dense(query, key, value, queries, keys, bias, hub_size, hub_bias, scale):
    outputs, (heads, reach) = [], bias.shape
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        mask = bias[:, distance.clamp(0, reach - 1)].masked_fill(
            (distance < 0) | (distance >= reach), -math.inf
        )
        mask[..., :hub_size] = hub_bias
        weights = (torch.einsum("qhd,khd->hqk", q, k) * scale + mask).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs)


@pytest.mark.parametrize("seed", range(40))
def test_output_and_gradients_are_those_of_the_dense_mask(seed):
    draw = random.Random(seed)
    kv_heads, sharing = draw.choice([1, 2, 3]), draw.choice([1, 2, 3, 8, 100 if seed == 0 else 1])
    head_dim, hub_size = draw.choice([4, 16, 32, 40, 64, 80]), draw.choice([0, 0, 5, 48, 100])
    queries = [draw.choice([1, 2, 47, 96, 97, 210]) for _ in range(draw.randint(1, 3))]
    keys = [hub_size + draw.choice([0, 0, 1, 130]) + count for count in queries]
    bias = torch.randn(kv_heads * sharing, draw.choice([1, 7, 48, 100, 1000]))
    dtype, tolerance = draw.choice([(torch.float32, 1e-5), (torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
    query = (3 * torch.randn(sum(queries), kv_heads * sharing, head_dim)).to(dtype).requires_grad_()
    key, value = (torch.randn(sum(keys), kv_heads, head_dim).to(dtype).requires_grad_() for _ in range(2))
    if draw.random() < 0.3:
        value = key
    inputs, scale = (query, key, value), head_dim**-0.5

    pattern = Pattern.of(bias, kv_heads, hub_size, hub_bias=-2.0)
    probe = torch.randn_like(query)
    with thread_count(draw.choice([1, 2, 3])):
        found = tiled_attention(*inputs, edges_of(queries, keys), pattern, scale)
        found_grads = torch.autograd.grad(found, inputs, probe)
    expected = dense(*(x.double() for x in inputs), queries, keys, bias.double(), hub_size, -2.0, scale)
    expected_grads = torch.autograd.grad(expected, inputs, probe.double())
    assert found.dtype == dtype
    for ours, theirs in zip((found, *found_grads), (expected, *expected_grads), strict=True):
        assert (ours.double() - theirs.double()).abs().max() <= tolerance * max(theirs.abs().max(), 3)


def attend(query, key, value, reach):
    edges = edges_of([len(query)], [len(key)])
    return tiled_attention(query, key, value, edges, unbiased(query.shape[1], key.shape[1], reach), 1.0)


def test_keys_far_outside_a_window_are_never_read():
    """A kernel that multiplied them by a weight of 0 would spread their NaN."""
    query, key, value = (torch.randn(2000, 2, 16, requires_grad=True) for _ in range(3))
    with torch.no_grad():
        key[1000], value[1000] = math.nan, math.nan
    output = attend(query, key, value, reach=32)
    output.sum().backward()
    assert output[1000:1032].isnan().all()
    for result in output, query.grad, key.grad, value.grad:
        assert result[:800].isfinite().all() and result[1200:].isfinite().all()


def test_huge_scores_do_not_overflow():
    query, key, value = 1e3 * torch.randn(70, 1, 16), torch.randn(70, 1, 16), torch.randn(70, 1, 16)
    expected = plain_attention(query[:, 0], key[:, 0], value[:, 0], causal=True, scale=1.0)
    torch.testing.assert_close(attend(query, key, value, 128)[:, 0], expected, atol=1e-3, rtol=0)


def test_two_threads_at_once_get_the_same_bits_as_one():
    inputs = [torch.randn(300, 1, 32, requires_grad=True) for _ in range(3)]

    def gradients(_):
        with thread_count(2):
            return torch.stack(torch.autograd.grad(attend(*inputs, reach=512).square().sum(), inputs))

    with thread_count(2), ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(each, gradients(0)) for each in pool.map(gradients, range(8)))


def test_shapes_that_do_not_fit_are_refused_before_any_memory_is_read():
    with pytest.raises(ValueError, match="shapes"):
        attend(torch.zeros(5, 2, 16), torch.zeros(5, 2, 16), torch.zeros(5, 2, 32), reach=8)
    with pytest.raises(ValueError, match="shapes"):
        attend(torch.zeros(5, 2, 16), torch.zeros(5, 2, 32), torch.zeros(5, 2, 32), reach=8)


def test_without_the_kernel_a_windows_work_still_grows_linearly(monkeypatch):
    monkeypatch.setattr(model_attention, "QUERY_BLOCK", 16)
    model = small_model("llama", windows=[10], max_positions=512)
    batches = [Batch.from_documents([torch.randint(64, (length,)).tolist()]) for length in (128, 256, 384)]
    expected, flops = [model.hidden_states(batch) for batch in batches], []
    monkeypatch.setattr(TILED_ATTENTION, "is_avoided", True)
    for batch, tiled in zip(batches, expected, strict=True):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            torch.testing.assert_close(model.hidden_states(batch), tiled, atol=1e-4, rtol=1e-4)
        flops.append(counter.get_total_flops())
    assert flops[2] - flops[1] == flops[1] - flops[0]
