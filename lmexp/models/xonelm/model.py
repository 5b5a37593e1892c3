"""XoneLM: this project's own model, built from the published description. See docs/models.md."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lmexp.checks import Count, Positive, Rate, UserError
from lmexp.data.batch import Batch
from lmexp.kernels.matmul import Linear
from lmexp.models.auxiliary import collecting
from lmexp.models.base import LanguageModel, record_argument
from lmexp.models.cache_pool import CachePool
from lmexp.models.layers import Block, check_sizes, initialize
from lmexp.models.parts import Part, as_setting, build_mlp, norm_factory, per_layer, reset_user_parts
from lmexp.models.xonelm.architecture import XoneLMArchitecture
from lmexp.models.xonelm.attention import ChunkAttention, LatentAttention, Window
from lmexp.models.xonelm.cache import LatentCache, append, joined_past, start_chunks
from lmexp.models.xonelm.memory import GATE_BIAS, Memory
from lmexp.runtime.hardware import upload

CHEBYSHEV_DEGREE = 180
NORM_EPS = 1e-6


class XoneLM(LanguageModel):
    """The `use_…` switches are for ablations. Without the window, attention spans the document undecayed."""

    model_type = "xonelm"
    architecture = XoneLMArchitecture()
    calls_blocks_once = False
    is_thread_safe = compiles_well = True
    code_keys = ("mlp", "norm")
    optional_keys = ("mlp", "norm", "logit_softcap")
    parameter_role = "embedding"  # of the hub

    def __init__(
        self,
        vocab_size: Count = 32000,
        dim: Count = 512,
        num_layers: Count = 12,
        num_heads: Count = 8,
        kv_latent_dim: Count = 64,
        hub_size: Count = 512,
        num_specialized_hubs: Count = 12,
        num_terminals: Count = 32,
        slots_per_terminal: Count = 16,
        chunk_size: Count = 1024,
        dropout: Rate = 0.0,
        use_window: bool = True,
        use_hub: bool = True,
        use_memory: bool = True,
        use_positions: bool = True,
        *,
        mlp: Part | list[Part] | None = None,
        norm: Part | None = None,
        logit_softcap: Positive | None = None,
    ) -> None:
        super().__init__()
        check_sizes(
            dim,
            num_heads,
            vocab_size=vocab_size,
            num_layers=num_layers,
            kv_latent_dim=kv_latent_dim,
            num_specialized_hubs=num_specialized_hubs,
            num_terminals=num_terminals,
            slots_per_terminal=slots_per_terminal,
            hub_size=hub_size,
            chunk_size=chunk_size,
        )
        if chunk_size < 2 or hub_size < 2:
            raise UserError("model.chunk_size and model.hub_size must be at least 2.")
        self.chunk_size, self.kv_latent_dim = chunk_size, kv_latent_dim
        self.window = Window(num_heads, hub_size if use_hub else 0, chunk_size if use_window else None)
        self._logit_softcap = logit_softcap
        record_argument(self, "mlp", mlp, as_setting(mlp))
        record_argument(self, "norm", norm, as_setting(norm))
        make_norm = norm_factory(norm, NORM_EPS)
        self.windows = [self.window.reach] * num_layers
        self.embedding = nn.Embedding(vocab_size, dim)
        self.positions = Linear(CHEBYSHEV_DEGREE + 1, dim) if use_positions else None
        self.blocks = nn.ModuleList()
        for mlp_part in per_layer(mlp, num_layers):
            attention = LatentAttention(dim, num_heads, kv_latent_dim)
            self.blocks.append(Block(attention, build_mlp(mlp_part, dim, 3 * dim), dim, make_norm, dropout))
        self.norm = make_norm(dim)
        self.head = Linear(dim, vocab_size)
        self.head.weight = self.embedding.weight
        # The first half of the hub's rows is static. The memory is added to the second half, and acts only there.
        self.hub = nn.Parameter(_orthonormal_rows(hub_size, dim)) if use_hub else None
        self.memory: Memory | None = None
        if use_hub and use_memory:
            self.memory = Memory(dim, num_terminals, slots_per_terminal, num_specialized_hubs)
        # It has the model's width, and follows its device and dtype. A user's norm may have no weight that does.
        self.cache_like: Tensor = nn.Buffer(torch.zeros(dim), persistent=False)
        initialize(self, num_layers)
        reset_user_parts(self)
        if self.positions:
            nn.init.zeros_(self.positions.weight)
            self.positions.parameter_role = "embedding"
        if self.memory:
            nn.init.constant_(self.memory.gate.bias, GATE_BIAS)

    def hidden_states(self, batch: Batch, cache: Sequence[LatentCache] | None = None) -> Tensor:
        x = self.embedding(batch.tokens)
        if self.positions:
            places = batch.positions([each.length for each in cache or ()]) % self.chunk_size
            basis = _chebyshev_basis(self.chunk_size, x.device).to(x.dtype)
            if len(x) < len(basis):  # project the tokens' rows or the whole table, whichever is smaller
                x = x + self.positions(basis[places])
            else:
                x = x + self.positions(basis).index_select(0, places)
        if cache is not None:
            return self._continue(x.split(batch.lengths), cache)
        hidden = self._all_chunks(x, batch.lengths)
        if self.memory and torch.is_grad_enabled():
            # Give an unused memory zero gradients rather than None, so that weight decay always applies to it.
            hidden = hidden + 0 * sum(param.flatten()[0] for param in self.memory.parameters())
        return hidden

    def new_cache(self, capacity: int | None = None) -> LatentCache:
        if capacity is None and not self.window.reach:
            raise ValueError("Without its window, XoneLM's cache needs a capacity.")
        capacity = None if self.window.reach else capacity
        return LatentCache(len(self.blocks), capacity, self.kv_latent_dim, self.chunk_size, self.cache_like)

    def new_pool(self, memory_bytes: int) -> CachePool:
        """A round copies the latents twice more, to attend over all sequences at once."""
        width = 3 * len(self.blocks) * self.kv_latent_dim + len(self.cache_like)
        longest = 2 * self.chunk_size if self.window.reach else None
        return CachePool(self.new_cache, memory_bytes // (width * self.cache_like.element_size()), longest)

    def revocable_tokens(self, length: int) -> int:
        """Only up to the end of the chunk. One more token would update the memory, which cannot be undone."""
        return self.chunk_size - length % self.chunk_size

    def describe_use(self, lengths: Sequence[int]) -> dict[str, float]:
        return {
            "past_first_chunk": sum(max(length - self.chunk_size, 0) for length in lengths) / sum(lengths)
        }

    def _all_chunks(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Chunk k of all documents through all layers, then chunk k + 1.

        Longest documents go first, so those that have another chunk are always the leading ones.
        """
        size = self.chunk_size
        order, rounds = _chunk_order(lengths, size)
        order = upload(order, x.device)
        static, memory = self._static_hub_latents(x), None
        past = [x.new_empty(len(lengths), 0, self.kv_latent_dim)] * len(self.blocks)
        outputs = []
        for index, chunk in enumerate(x.index_select(0, order).split([sum(sizes) for sizes in rounds])):
            attention = ChunkAttention(rounds[index], self.window, [past[0].shape[1]] * len(rounds[index]))
            hidden, latents = self._layers(chunk, attention, self._hub_latents(static, memory), past)
            outputs.append(hidden)
            if index + 1 < len(rounds):
                continuing = len(rounds[index + 1])  # documents that have another chunk
                fresh = [each[: continuing * size].view(continuing, size, -1) for each in latents]
                if not self.window.reach:  # without a window, all earlier chunks stay visible
                    pairs = zip(past, fresh, strict=True)
                    fresh = [torch.cat([old[:continuing], new], 1) for old, new in pairs]
                past = fresh
                hidden = hidden[: continuing * size].view(continuing, size, -1)
                memory = self._remember(hidden, None if memory is None else memory[:continuing])
        return torch.cat(outputs).index_select(0, order.argsort())

    def _continue(self, documents: Sequence[Tensor], caches: Sequence[LatentCache]) -> Tensor:
        """Continues each document's cache. In each round, all advance together, at most to the end of their chunk."""
        unread = dict(zip(caches, documents, strict=True))
        outputs: dict[LatentCache, list[Tensor]] = {cache: [] for cache in caches}
        while unread:
            active = list(unread)
            self._open_chunks(active, documents[0])
            parts = {cache: x[: cache.room] for cache, x in unread.items()}
            counts = [len(x) for x in parts.values()]
            hubs = torch.cat([cast(Tensor, cache.hubs) for cache in active], dim=1)
            past, past_sizes = joined_past(active, self.window.reach)
            attention = ChunkAttention(counts, self.window, past_sizes)
            hidden, latents = self._layers(torch.cat(list(parts.values())), attention, hubs, past)
            append(active, counts, hidden, torch.stack(latents, dim=1))
            for cache, own in zip(active, hidden.split(counts), strict=True):
                outputs[cache].append(own)
            unread = {
                cache: x[len(parts[cache]) :] for cache, x in unread.items() if len(x) > len(parts[cache])
            }
        return torch.cat([part for own in outputs.values() for part in own])

    def _open_chunks(self, caches: list[LatentCache], like: Tensor) -> None:
        """Full chunks are written to the memory and replaced, and every cache gets the hub for its memory."""
        new = [cache for cache in caches if cache.hubs is None]
        first = [cache for cache in caches if not cache.room and cache.memory is None]
        later = [cache for cache in caches if not cache.room and cache.memory is not None]
        if not (new or first or later):
            return
        static = self._static_hub_latents(like)
        hubs = torch.stack(static)
        for cache in new:
            cache.hubs = hubs
        for full in filter(None, (first, later)):
            before = torch.cat([cast(Tensor, cache.memory) for cache in full]) if full is later else None
            memory = self._remember(torch.stack([cache.hidden for cache in full]), before)
            start_chunks(full)
            if memory is not None:
                hubs = torch.stack(self._hub_latents(static, memory))
                for cache, own, own_hubs in zip(full, memory.split(1), hubs.split(1, dim=1), strict=True):
                    cache.memory, cache.hubs = own, own_hubs

    def _layers(
        self, x: Tensor, attention: ChunkAttention, hubs: list[Tensor] | Tensor, pasts: list[Tensor] | Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden states, and each layer's latents."""
        latents = []
        for block, hub, past in zip(self.blocks, hubs, pasts, strict=True):
            x, kept = block(x, None, partial(attention, hub, past))
            latents.append(kept)
        return self.norm(x), latents

    def _remember(self, hidden: Tensor, memory: Tensor | None) -> Tensor | None:
        if self.memory is None or self.hub is None:
            return None
        return self.memory(hidden, memory, self.hub[len(self.hub) // 2 :])

    def _project_hub(self, rows: Tensor) -> list[Tensor]:
        blocks = cast(list[Block], self.blocks)
        with collecting():  # the hub's rows are no tokens, so what a norm adds for them is dropped
            return [block.attention.latents(block.attention_norm(rows)) for block in blocks]

    def _static_hub_latents(self, like: Tensor) -> list[Tensor]:
        """Each layer's (1, hub, latent) for an empty memory, which all documents share."""
        return self._project_hub(like.new_empty(1, 0, like.shape[1]) if self.hub is None else self.hub[None])

    def _hub_latents(self, static: list[Tensor], memory: Tensor | None) -> list[Tensor]:
        if memory is None or self.hub is None:
            return static
        half = len(self.hub) // 2
        dynamic = self._project_hub(self.hub[half:] + memory / math.sqrt(memory.shape[-1]))
        return [
            torch.cat([shared[:, :half].expand(len(own), -1, -1), own], dim=1)
            for shared, own in zip(static, dynamic, strict=True)
        ]


def _chunk_order(lengths: Sequence[int], size: int) -> tuple[Tensor, list[list[int]]]:
    """The token order that puts each round of chunks together, and the lengths of each round's chunks."""
    sizes = np.array(lengths)
    rank = np.argsort(np.argsort(-sizes, kind="stable"))
    place = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    order = np.lexsort((rank.repeat(sizes), place // size))
    descending = sorted(lengths, reverse=True)
    rounds = [
        [min(n - start, size) for n in descending if n > start] for start in range(0, descending[0], size)
    ]
    return torch.from_numpy(order), rounds


@lru_cache
def _chebyshev_basis(chunk_size: int, device: torch.device) -> Tensor:
    """(chunk_size, degree + 1): T_0 … T_180 at each place of a chunk, spread over [−1, 1].

    The values are divided by their number, so that an Adam step moves a position's vector as far as it moves an
    embedding. With only its square root, positions soon outweigh the tokens, and the memory has little to recall.
    """
    values = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, chunk_size), CHEBYSHEV_DEGREE)
    with torch.inference_mode(False):  # training may use it after generation has cached it
        return torch.from_numpy(values / (CHEBYSHEV_DEGREE + 1)).float().contiguous().to(device)


def _orthonormal_rows(count: int, dim: int) -> Tensor:
    """Random rows from a QR decomposition. With more than `dim` rows, each block of `dim` is orthonormal."""
    blocks = [
        torch.linalg.qr(torch.randn(dim, min(dim, count - start)))[0].T for start in range(0, count, dim)
    ]
    return torch.cat(blocks).contiguous()
