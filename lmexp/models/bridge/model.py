"""A causal model of transformers behind lmexp's contract. transformers runs the blocks; the embedding, the head
and the loss are lmexp's, so they can be sliced, grown, adapted and quantized like any other model's.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.kernels.attention import avoid_cudnn_attention
from lmexp.kernels.matmul import Linear
from lmexp.models.adapters.layers import LoraLinear, linear_layers
from lmexp.models.auxiliary import add_loss
from lmexp.models.base import LanguageModel, soft_capped
from lmexp.models.bridge.architecture import TransformersArchitecture
from lmexp.models.bridge.balance import balance_losses, balance_weight
from lmexp.models.bridge.cache import TransformersCache, extend_all
from lmexp.models.bridge.config import build_config, layer_windows, short_context, with_vocab_size
from lmexp.models.bridge.context import rotary_name, set_rotary_context
from lmexp.models.bridge.joint_cache import JointCache
from lmexp.models.bridge.stand_ins import GivenEmbeddings, WatchedLinear, standing_in
from lmexp.tracking import console

LOGIT_SCALES = ("logit_scale", "lm_head_multiplier", "output_multiplier")
SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
TOLERANCE = 1e-3  # of the largest value, in fp32
PROBE_LENGTHS = (7, 5)
PACK_TOKENS = {"cpu": 512, "gpu": 2048}  # transformers masks a pack densely, which costs its length squared


class TransformersModel(LanguageModel):
    """`stored` is config.json. `whole` is transformers' model, of which `body` is all but the head."""

    architecture = TransformersArchitecture()
    can_extend_context = calls_blocks_once = False
    whole: Any
    body: Any

    def __init__(self, stored: dict[str, Any], vocab_size: int, max_positions: int | None) -> None:
        super().__init__()
        config = build_config(with_vocab_size(stored, vocab_size))
        self._take(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))

    @classmethod
    def around(cls, whole: Any, arguments: dict[str, Any]) -> Self:
        """Wraps a model that transformers has loaded. It is refused unless lmexp reproduces its logits."""
        model = cls.__new__(cls, **arguments)
        nn.Module.__init__(model)
        tokens = _probe(arguments["vocab_size"]).tokens
        with torch.no_grad():
            expected = whole.eval()(tokens[None], use_cache=False).logits[0]

        def gives_the_same_logits() -> bool:
            model._take(whole)
            return _agree(model.head_logits(model._read(tokens)[0]), expected)

        if not _passes(gives_the_same_logits):
            raise UserError(
                f"{whole.config.model_type} is not supported: it does not give its logits through an embedding, "
                "a stack of blocks and a linear head."
            )
        model.verify_after_load()
        return model

    def _take(self, whole: Any) -> None:
        avoid_cudnn_attention()
        text = whole.config.get_text_config()
        embedding = whole.get_input_embeddings()
        head = whole.get_output_embeddings()
        body = whole.model if whole.base_model is whole else whole.base_model  # Llama 4 names no base model
        lists = [each for each in whole.get_decoder().modules() if isinstance(each, nn.ModuleList)]
        blocks = max(lists, key=lambda each: sum(param.numel() for param in each.parameters()))
        names = {module: name for name, module in whole.named_modules()}
        parts = {"embedding": embedding, "blocks": blocks, "head": head, "body": body}
        architecture = TransformersArchitecture({key: names[part] for key, part in parts.items()})
        # `whole` is no submodule: it has no other weights.
        vars(self).update(model_type=whole.config.model_type, whole=whole, architecture=architecture)

        self.max_positions = self.config["max_positions"]
        self.short_context = short_context(text)
        self.windows = layer_windows(text)
        self.embedding_scale = float(getattr(embedding, "embed_scale", 1))
        self.logit_scale = _first_setting(text, LOGIT_SCALES) or 1
        self.logit_scale /= getattr(text, "logits_scaling", None) or 1
        self.soft_cap = _first_setting(text, SOFT_CAPS)
        self.can_pack = self.can_cache = False  # until `verify_after_load` has found that they are exact
        self.balance_weight = 0.0

        # In this order, so that a weight's first name is lmexp's.
        self.embedding = nn.Embedding.from_pretrained(embedding.weight.data)
        self.embedding.weight = embedding.weight
        self.blocks = blocks
        self.head = _own_linear(head)
        self.body = body
        for name, layer in list(blocks.named_modules()):
            if type(layer) in (nn.Linear, Conv1D):
                blocks.set_submodule(name, _own_linear(layer))
        self.transposed_weights = {
            f"{name}.weight"
            for name, layer in self.named_modules()
            if getattr(layer, "is_stored_transposed", False)
        }
        self.eval()

    def __setattr__(self, name: str, value: Any) -> None:
        """transformers' model follows when the embedding or the head is replaced."""
        super().__setattr__(name, value)
        if name in ("embedding", "head"):
            self.whole.set_submodule(self.architecture.stored_name(name), value)

    def verify_after_load(self) -> None:
        self.can_pack = _passes(self._packs_exactly)
        self.can_cache = True  # so that the check runs with transformers' cache
        self.can_cache = _passes(self._caches_exactly)
        if weight := balance_weight(self.whole):
            self.balance_weight = weight if _passes(self._has_routers) else 0.0

    examine = verify_after_load

    def can_read(self, token: int) -> bool:
        return _passes(lambda: len(self._read(torch.tensor([token], device=self.device))[0]) == 1)

    @torch.no_grad()
    def watch_linear_layers(self) -> dict[str, WatchedLinear]:
        """How the blocks use each of their linear layers, on a prompt and on the token after it."""
        watched = {name: WatchedLinear(layer) for name, layer in linear_layers(self).items()}
        cache = TransformersCache(self.can_cache)
        tokens = _probe(self.vocab_size).tokens[:3].to(self.device)
        with standing_in(self, watched):
            for part in tokens.split([2, 1]):
                cache.extend(part, self._continue)
        return watched

    def _packs_exactly(self) -> bool:
        """Whether a packed document is what it is alone. A gradient shows a leak, however small that is."""
        batch = _probe(self.vocab_size)
        start = batch.lengths[0]
        with torch.enable_grad():
            embedded = self.embedding(batch.tokens).detach().requires_grad_()
            packed = self._run(batch.tokens, embedded, batch.positions())[0][start:]
            [influence] = torch.autograd.grad(packed.sin().sum(), embedded)
        alone = self._read(batch.tokens[start:])[0]
        return not influence[:start].any() and _agree(packed, alone, self._tolerance())

    def _caches_exactly(self) -> bool:
        tokens = _probe(self.vocab_size).tokens[:5]
        cache = TransformersCache(is_usable=True)
        steps = [cache.extend(part, self._continue) for part in tokens.split([2, 1, 2])]
        return _agree(torch.cat(steps), self._read(tokens)[0], self._tolerance())

    @cached_property
    def can_join_caches(self) -> bool:
        return self.can_cache and _passes(self._joins_exactly)

    def _joins_exactly(self) -> bool:
        """Two sequences of different lengths go on together, and then one of them alone."""
        long, short = _probe(self.vocab_size).tokens.to(self.device).split(PROBE_LENGTHS)
        caches = [TransformersCache(is_usable=True), TransformersCache(is_usable=True)]
        steps = [[long[:5], short[:2]], [long[5:6], short[2:3]], [long[6:], short[3:4]]]
        *_, together = [extend_all(caches, each, self._continue, self._continue_together) for each in steps]
        found = torch.cat([together, caches[1].extend(short[4:], self._continue)])
        expected = torch.cat([self._read(long)[0][-1:], self._read(short)[0][-2:]])
        return _agree(found, expected, self._tolerance())

    def _has_routers(self) -> bool:
        """Granite 4's config has a weight for the balance even where the model has no experts."""
        tokens = _probe(self.vocab_size).tokens
        router_logits = self._read(tokens, output_router_logits=True)[1].router_logits
        return len(balance_losses(self.whole, router_logits, [len(tokens)])) == len(tokens)

    def hidden_states(self, batch: Batch, cache: Sequence[TransformersCache] | None = None) -> Tensor:
        if cache is not None:
            documents = batch.tokens.split(batch.lengths)
            if len(cache) > 1 and self.can_join_caches:
                return extend_all(cache, documents, self._continue, self._continue_together)
            pairs = zip(cache, documents, strict=True)
            return torch.cat([each.extend(tokens, self._continue) for each, tokens in pairs])
        # For all documents at once, which is how NEFTune sees them.
        embedded = self.embedding(batch.tokens)
        sizes = _pack_sizes(batch.lengths, self._longest_pack())
        packs = zip(
            batch.tokens.split(sizes), embedded.split(sizes), batch.positions().split(sizes), strict=True
        )
        if not (self.training and self.balance_weight):
            return torch.cat([self._run(*pack)[0] for pack in packs])
        hidden, outputs = zip(*(self._run(*pack, output_router_logits=True) for pack in packs), strict=True)
        by_layer = zip(*(output.router_logits for output in outputs), strict=True)
        router_logits = [torch.cat(of_packs) for of_packs in by_layer]
        add_loss("balance", balance_losses(self.whole, router_logits, batch.lengths), self.balance_weight)
        return torch.cat(hidden)

    def _longest_pack(self) -> int:
        if not self.can_pack:
            return 0
        limits = [
            PACK_TOKENS["cpu" if self.device.type == "cpu" else "gpu"],
            self.short_context,  # a long document would change the frequencies of the others in its pack
            # Llama 4 counts its chunks from the start of the pack, and not of each document.
            getattr(self.whole.config.get_text_config(), "attention_chunk_size", None),
        ]
        return min(limit for limit in limits if limit)

    def head_logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return soft_capped(logits, self.soft_cap)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        return self.head.parameters()

    def new_cache(self, capacity: int | None = None) -> TransformersCache:
        if not self.can_cache and not vars(self).get("_has_warned"):
            console.warn(
                f"The cache of {self.model_type} failed its check, so each token reads its whole sequence."
            )
            self._has_warned = True
        return TransformersCache(self.can_cache, self.short_context)

    def set_context(
        self, max_positions: int | None, rope_scaling: dict[str, Any] | None = None, windows: Any = None
    ) -> None:
        super().set_context(None, windows=windows)
        if name := rotary_name(self):
            set_rotary_context(self, name, max_positions, rope_scaling)
        else:
            super().set_context(max_positions, rope_scaling)

    def recompute_blocks(self) -> None:
        for block in self.blocks:
            block.forward = partial(_recomputed, block.forward)

    def train(self, mode: bool = True) -> Self:
        """The dropout of transformers' config stays off. An adapter's follows `mode`."""
        for module in self.modules():
            module.training = mode and (module is self or isinstance(module, LoraLinear))
        return self

    def _read(self, tokens: Tensor, start: int = 0, **options: Any) -> tuple[Tensor, Any]:
        positions = torch.arange(start, start + len(tokens), device=tokens.device)
        return self._run(tokens, self.embedding(tokens), positions, **options)

    def _continue(self, tokens: Tensor, start: int, state: Any) -> tuple[Tensor, Any]:
        hidden, output = self._read(tokens, start, use_cache=self.can_cache, cache=state)
        return hidden, output.get("cache")

    def _continue_together(self, tokens: Tensor, joint: JointCache) -> Tensor:
        positions, mask = joint.advance(tokens.shape[1], tokens.device)
        options = {"use_cache": True, "cache": joint.state, "attention_mask": mask}
        return self._run(tokens, self.embedding(tokens), positions, **options)[0]

    def _run(
        self, tokens: Tensor, embedded: Tensor, positions: Tensor, use_cache: bool = False, **options: Any
    ) -> tuple[Tensor, Any]:
        """`tokens` is one row or several. transformers takes a position of 0 for the start of a packed document."""
        x = embedded if self.embedding_scale == 1 else embedded * self.embedding_scale
        stand_ins = {self.architecture.stored_name("embedding"): GivenEmbeddings(self.embedding, x)}
        with standing_in(self.whole, stand_ins):
            output = self.body(
                input_ids=torch.atleast_2d(tokens),
                position_ids=torch.atleast_2d(positions),
                use_cache=use_cache,
                **options,
            )
        # Mamba keeps its hidden states in fp32, whatever the dtype of its head.
        return output.last_hidden_state.reshape(*tokens.shape, -1).to(x.dtype), output

    def _tolerance(self) -> float:
        """Quantized layers round their inputs, and half precision rounds everything."""
        is_exact = all(param.requires_grad and param.dtype == torch.float32 for param in self.parameters())
        return TOLERANCE if is_exact else 100 * TOLERANCE

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Rotary frequencies stay in fp32 when the model is cast."""
        kept = {name: buffer for name, buffer in self.named_buffers() if "inv_freq" in name}
        super()._apply(fn, recurse)
        for name, buffer in kept.items():
            owner, _, own_name = name.rpartition(".")
            setattr(self.get_submodule(owner), own_name, buffer.to(self.device))
        return self


def _first_setting(config: Any, keys: Sequence[str]) -> float | None:
    return next((getattr(config, key) for key in keys if getattr(config, key, None)), None)


def _own_linear(layer: Any) -> Linear:
    """With the same weights. GPT-2's Conv1D is a linear layer whose weight is transposed."""
    is_transposed = isinstance(layer, Conv1D)
    own = Linear.from_weights(layer.weight.data.T if is_transposed else layer.weight, layer.bias)
    vars(own)["is_stored_transposed"] = is_transposed
    return own


def _recomputed(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **options)
    return checkpoint(partial(forward, **options), *args, use_reentrant=False)


def _pack_sizes(lengths: Sequence[int], longest: int) -> list[int]:
    sizes: list[int] = []
    for length in lengths:
        if sizes and sizes[-1] + length <= longest:
            sizes[-1] += length
        else:
            sizes.append(length)
    return sizes


@torch.no_grad()
def _passes(check: Callable[[], bool]) -> bool:
    """A model that takes other arguments, or has other parts, fails the check too."""
    try:
        return check()
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return False


def _probe(vocab_size: int) -> Batch:
    tokens = torch.randint(vocab_size, (sum(PROBE_LENGTHS),), generator=torch.Generator().manual_seed(0))
    return Batch(tokens, PROBE_LENGTHS)


def _agree(found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())
