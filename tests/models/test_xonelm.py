import math

import pytest
import torch
import torch.nn.functional as F

from lmexp import LuminaV, XoneLM
from lmexp.data.batch import Batch
from lmexp.kernels.tiled_attention import TILED_ATTENTION, tiled_attention
from lmexp.models.xonelm import attention as xonelm_attention
from tests.samples import small_model

ABLATIONS = [{}, {"use_window": False}, {"use_hub": False}, {"use_memory": False}, {"use_positions": False}]


def by_the_definition(model, tokens):
    """One document, token by token, with explicit keys and values: docs/models.md as slow code."""
    config, d = model.config, model.config["dim"]
    size, heads, half = config["chunk_size"], config["num_heads"], config["hub_size"] // 2

    def ball(x):
        return 0.999 * x.norm(dim=-1, keepdim=True).tanh() * F.normalize(x, dim=-1)

    memory, inputs, finals = None, [[] for _ in model.blocks], []
    for i, token in enumerate(tokens):
        if i and i % size == 0:
            part, chunk = model.memory, torch.stack(finals[-size:])
            queries = torch.stack([terminal + slot for terminal in part.terminals for slot in part.slots])
            slots = part.norm((queries @ part.key(chunk).T / math.sqrt(d)).softmax(-1) @ part.value(chunk))
            u, v = ball(part.to_ball(slots))[:, None], ball(part.centroids)[None]
            ratio = (u - v).square().sum(-1) / ((1 - u.square().sum(-1)) * (1 - v.square().sum(-1)))
            routes = (-torch.acosh(1 + 2 * ratio)).softmax(-1)
            rows = enumerate(model.hub[half:])
            new = torch.stack(
                [(slots @ row + routes[:, j % routes.shape[1]].log()).softmax(0) @ slots for j, row in rows]
            )
            memory = (
                new
                if memory is None
                else memory + (new - memory) / part.gate(torch.cat([memory, new], 1)).cosh() ** 2
            )
        hub = (
            model.hub
            if memory is None
            else torch.cat([model.hub[:half], model.hub[half:] + memory / math.sqrt(d)])
        )
        angle = math.acos(2 * (i % size) / (size - 1) - 1)
        chebyshev = torch.tensor([math.cos(k * angle) for k in range(181)]) / 181
        x = model.embedding.weight[token] + model.positions.weight @ chebyshev
        for block, seen in zip(model.blocks, inputs, strict=True):
            seen.append(x)
            attention, window = block.attention, torch.stack(seen[-size:])
            latents = attention.latent_norm(
                attention.latent_down(block.attention_norm(torch.cat([hub, window])))
            )
            keys, values = attention.latent_up(latents).view(len(latents), 2, heads, -1).unbind(1)
            query = attention.q_proj(block.attention_norm(x)).view(heads, -1)
            mixed, distance = [], torch.arange(len(window) - 1, -1, -1)
            for h in range(heads):
                decay = (
                    -(1 + (distance / size ** (h / (heads - 1))) ** 2).log()
                    - 2 ** (-2 - 8 * (h + 1) / heads) * distance
                )
                bias = torch.cat([torch.full((len(hub),), -math.log(len(hub))), decay])
                mixed.append((keys[:, h] @ query[h] / math.sqrt(d / heads) + bias).softmax(0) @ values[:, h])
            x = x + attention.o_proj(torch.cat(mixed))
            x = x + block.mlp(block.mlp_norm(x))
        finals.append(model.norm(x))
    return torch.stack(finals)


@pytest.mark.parametrize(("is_tiled", "query_block"), [(True, 256), (False, 256), (False, 5)])
def test_matches_its_definition_with_gradients(is_tiled, query_block, monkeypatch):
    monkeypatch.setattr(TILED_ATTENTION, "is_avoided", not is_tiled)
    monkeypatch.setattr(xonelm_attention, "QUERY_BLOCK", query_block)
    model = small_model("xonelm", chunk_size=12)
    documents = [torch.randint(64, (length,)).tolist() for length in (5, 41, 12, 30, 1, 13)]
    expected = torch.cat([by_the_definition(model, document) for document in documents])
    actual = model.hidden_states(Batch.from_documents(documents))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    probe, params = torch.randn_like(actual), list(model.parameters())
    for ours, theirs in zip(
        *(torch.autograd.grad(x, params, probe) for x in (actual, expected)), strict=True
    ):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


def recall_accuracy(use_memory):
    """The first token, one of 16, must be repeated at position 48. Two layers of window reach back 14."""
    model = XoneLM(20, 64, 2, 4, 16, 16, 4, 4, 4, chunk_size=8, use_memory=use_memory)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def rows(count):
        x = torch.randint(16, 19, (count, 50))
        x[:, 0] = x[:, 49] = torch.randint(16, (count,))
        x[:, 48] = 19
        return x

    for _ in range(200):
        x = rows(32)
        model(x, labels=x.masked_fill(torch.arange(50) < 49, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    x = rows(256)
    return (model(x).logits[:, 48].argmax(-1) == x[:, 49]).float().mean()


@pytest.mark.slow
def test_recalls_with_its_memory():
    assert recall_accuracy(use_memory=True) > 0.95


@pytest.mark.slow
def test_cannot_recall_without_its_memory():
    assert recall_accuracy(use_memory=False) < 0.15


def test_base_size_trains_in_a_plain_loop():
    model = XoneLM(vocab_size=32000, dim=512, num_layers=12, num_heads=8, kv_latent_dim=64, hub_size=512,
                   num_specialized_hubs=12, num_terminals=32, slots_per_terminal=16, chunk_size=1024)  # fmt: skip
    assert 53e6 < model.num_parameters() < 55e6
    optimizer, x, losses = LuminaV(model.parameters()), torch.randint(32000, (1, 24)), []
    for _ in range(3):
        out = model(x, labels=x)
        (out.loss + 1e-4 * out.z_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(out.loss.item())
    assert losses[2] < losses[0] - 0.5


@pytest.mark.parametrize("hub_size", [8, 80])
def test_hub_starts_orthonormal_in_blocks(hub_size):
    for block in XoneLM(16, 32, 1, 4, hub_size=hub_size).hub.split(32):
        torch.testing.assert_close(block @ block.T, torch.eye(len(block)), atol=1e-5, rtol=0)


def test_idle_memory_gets_zero_gradients():
    model, x = small_model("xonelm"), torch.randint(64, (2, 8))
    model(x, labels=x).loss.backward()
    assert all(param.grad is not None and not param.grad.any() for param in model.memory.parameters())
    assert model.describe_use([8, 12]) == {"past_first_chunk": 4 / 20}


@pytest.mark.parametrize("options", ABLATIONS)
@torch.no_grad()
def test_cache_equals_the_full_pass_across_chunks(options):
    model, tokens = small_model("xonelm", **options), torch.randint(64, (45,))
    cache = model.new_cache(45)
    pieces = tokens.split([11, 1, 1, 1, 1, 1, 1, 18, 5, 1, 1, 3])
    cached = torch.cat([model.hidden_states(Batch.from_rows(piece[None]), [cache]) for piece in pieces])
    torch.testing.assert_close(
        cached, model.hidden_states(Batch.from_rows(tokens[None])), atol=1e-4, rtol=1e-4
    )


@torch.no_grad()
def test_cache_and_work_per_token_stop_growing(monkeypatch):
    model, keys = small_model("xonelm"), []
    monkeypatch.setattr(
        "lmexp.models.xonelm.attention.tiled_attention",
        lambda q, k, *rest: keys.append(len(k)) or tiled_attention(q, k, *rest),
    )
    cache, sizes = model.new_cache(), []
    for token in range(64):
        model.hidden_states(Batch.from_documents([[token]]), [cache])
        held = [cache.latents, cache.hidden, cache.hubs, *([] if cache.memory is None else [cache.memory])]
        sizes.append(sum(tensor.numel() for tensor in held))
    assert len(set(sizes[8:])) == 1
    assert max(keys) == 8 + 8 + 1  # the hub, the latents of one window, and its own


@torch.no_grad()
def test_crop_reaches_back_to_the_chunks_edge_only():
    model = small_model("xonelm")
    cache = model.new_cache()
    model.hidden_states(Batch.from_documents([range(20)]), [cache])
    cache.crop(16)
    again = model.hidden_states(Batch.from_documents([[7, 7]]), [cache])
    torch.testing.assert_close(
        again, model.hidden_states(Batch.from_documents([[*range(16), 7, 7]]))[16:], atol=1e-4, rtol=1e-4
    )
    with pytest.raises(ValueError, match="absorbed"):
        cache.crop(15)
