"""The contract that every model keeps."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmexp.checks import UserError, listed
from lmexp.data.batch import Batch
from lmexp.kernels.matmul import Linear
from lmexp.kernels.softmax import cross_entropy_
from lmexp.models.architecture import Architecture
from lmexp.models.cache_pool import Cache, CachePool
from lmexp.models.loss import (
    Criterion,
    CriterionLoss,
    FrozenHeadLogProbs,
    Head,
    HeadLoss,
    LinearHead,
    LossWeights,
    ModuleHead,
    Teacher,
    logit_slices,
)

RECOMPUTED_SLICES = 4  # autograd holds this many tensors of a logit slice's size at once
MODEL_TYPES: dict[str, type["LanguageModel"]] = {}  # every subclass, by its model_type in config.json
Readout = Callable[["LanguageModel", Tensor, Batch], Any]  # called as readout(model, hidden states, batch)


class Output(NamedTuple):
    logits: Tensor | None  # (batch, length, vocabulary); only without labels
    loss: Tensor | None  # mean cross-entropy of the supervised tokens
    z_loss: Tensor | None  # their mean logsumexp(logits)²


class AdapterBase(NamedTuple):
    """The model that an adapter belongs to."""

    name: str  # a Hub id, or an absolute path
    is_on_hub: bool
    fingerprint: str


class LanguageModel(nn.Module):
    """A subclass builds `embedding`, `blocks` and `head`, and implements `hidden_states`.

    Its constructor takes `vocab_size` and other JSON values. They are recorded in `config`, so that a saved
    model can be built again.
    """

    model_type: ClassVar[str]  # how a saved model finds its class; by default the class's name
    architecture: ClassVar[Architecture] = Architecture()
    config: dict[str, Any]
    embedding: nn.Embedding
    blocks: nn.ModuleList
    head: nn.Linear
    max_positions: int | None = None  # the context length, if there is a limit
    calls_blocks_once = True  # FSDP can shard block by block only if every batch calls each once
    reads_shared_starts = False  # whether it computes the tokens of `Batch.shared` once
    can_extend_context = True  # whether `max_positions` may be raised after loading
    # These two are claims about a class's own code, so a subclass has to make them again.
    is_thread_safe = False  # whether a forward pass keeps no state, and draws random numbers only for dropout
    compiles_well = False  # whether `compile=auto` may compile its blocks
    # A null for one of these keys is not passed on, since a subclass may lack it or have a default of its own.
    optional_keys: tuple[str, ...] = ()
    embedding_scale = 1.0  # what the model multiplies its embeddings by
    adapter_base: AdapterBase | None = None  # set while the model has an adapter
    context_settings: dict[str, Any] | None = (
        None  # those changed since loading, which an adapter has to record
    )
    source_dtype = torch.float32  # the dtype of the file that it was loaded from
    _logit_softcap: float | None = None  # private, since a subclass may have a cap of its own under that name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("torch."):
            return  # FSDP wraps a model in a subclass, which is still that model
        cls.is_thread_safe = vars(cls).get("is_thread_safe", False)
        cls.compiles_well = vars(cls).get("compiles_well", False)
        if "architecture" not in vars(cls):
            cls.architecture = cls.architecture.for_subclass()
        # A subclass needs a model_type of its own, and may not take over a standard one such as "llama".
        owner = MODEL_TYPES.get(vars(cls).get("model_type", ""))
        if "model_type" not in vars(cls) or (owner and owner.architecture.is_standard):
            cls.model_type = cls.__name__
        MODEL_TYPES.update(dict.fromkeys(cls.architecture.model_types(cls.model_type), cls))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        vars(model)["config"] = _named_arguments(cls, args, kwargs)  # nn.Module.__init__ has not run yet
        return model

    def hidden_states(self, batch: Batch, cache: Sequence[Any] | None = None) -> Tensor:
        """The head's input, (tokens, dim). With `cache`, each document continues the sequence in its own cache."""
        raise NotImplementedError

    def head_logits(self, hidden: Tensor) -> Tensor:
        """(rows, vocabulary), from rows of the hidden states."""
        return soft_capped(self.head(hidden), self._logit_softcap)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """Those that `head_logits` may use. If a subclass overrides it, that could be any."""
        if type(self).head_logits is LanguageModel.head_logits:
            return self.head.parameters()
        return self.parameters()

    def new_cache(self, capacity: int | None = None) -> Cache:
        """An empty cache for one sequence of up to `capacity` tokens."""
        raise UserError(f"{type(self).__name__} has no new_cache(), which generation needs.")

    def new_pool(self, memory_bytes: int) -> CachePool:
        """For the caches of many sequences. A token is taken to need a key and a value as wide as the model."""
        token_bytes = 2 * len(self.blocks) * self.embedding.embedding_dim * torch.float32.itemsize
        return CachePool(self.new_cache, memory_bytes // max(token_bytes, 1))

    def set_context(
        self, max_positions: int | None, rope_scaling: dict[str, Any] | None = None, windows: Any = None
    ) -> None:
        """Changes how far a loaded model sees, and its `config` with it. None leaves a setting as it is."""
        for key, value in {"rope_scaling": rope_scaling, "windows": windows}.items():
            if value is not None:
                raise UserError(f"A {self.model_type} model does not take model.{key}. Drop it.")
        if max_positions is None:
            return
        if self.max_positions is None:
            raise UserError(
                f"A {self.model_type} model has no limit to its context. Drop model.max_positions."
            )
        if max_positions > self.max_positions and not self.can_extend_context:
            raise UserError(
                f"The context of this {self.model_type} model ends at {self.max_positions}. Drop model.max_positions."
            )
        self.max_positions = self.config["max_positions"] = max_positions

    def verify_after_load(self) -> None:
        """Called once the weights are loaded, so that a model can check what it is able to do with them."""
        self.examine()

    def examine(self) -> None:
        """The old name of `verify_after_load`, kept for existing plugins. A subclass may override either."""

    def recompute_blocks(self) -> None:
        """Switch on activation checkpointing, in a model whose blocks are not lmexp's."""
        raise UserError(
            f"{type(self).__name__} has its own blocks. Set hardware.activation_checkpointing=false."
        )

    def revocable_tokens(self, length: int) -> int | None:
        """How many tokens can be added to a cache of this `length` and cropped again. None means no limit."""
        return None

    def describe_use(self, lengths: Sequence[int]) -> dict[str, float]:
        """Statistics to log for documents of these lengths, as fractions of their tokens."""
        return {}

    def forward(
        self,
        tokens: Tensor | Batch,
        labels: Tensor | None = None,
        eod_token_id: int | None = None,
        *,
        readout: Readout | None = None,
    ) -> Any:
        """An `Output` for (batch, length) ids; labels are aligned with them, and -100 is unsupervised.

        `readout(model, hidden, batch)` replaces the head. It runs inside this call because that is where
        FSDP has gathered the head's weight.
        """
        batch = tokens if isinstance(tokens, Batch) else Batch.from_rows(tokens, labels, eod_token_id)
        hidden = self.hidden_states(batch)
        if readout:
            return readout(self, hidden, batch)
        if batch.targets is None:
            logits = self.head_logits(hidden)
            if not isinstance(tokens, Batch):
                logits = logits.unflatten(0, tokens.shape)
            return Output(logits, None, None)
        count = max(len(batch.targets), 1)
        if torch.is_grad_enabled() and (hidden.requires_grad or _trained_in_head(self)):
            cross_entropy, z = self.summed_loss(hidden, batch)
        else:
            losses, logsumexp = self.token_losses(hidden, batch)
            cross_entropy, z = losses.sum(), logsumexp.square().sum()
        return Output(None, cross_entropy / count, z / count)

    def summed_loss(self, hidden: Tensor, batch: Batch, z_weight: float = 0.0) -> tuple[Tensor, Tensor]:
        """Σ (cross-entropy + z_weight·z) and Σ z over the supervised positions, for training."""
        total, _, z = head_loss(self, hidden, batch, LossWeights(z=z_weight))
        return total, z

    @torch.no_grad()
    def token_losses(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """(targets,) cross-entropy and logsumexp at each supervised position, through any kind of head."""
        assert batch.targets is not None
        hidden = supervised_rows(hidden, batch)
        losses, logsumexp = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
        for rows in logit_slices(hidden, self.vocab_size):
            losses[rows], logsumexp[rows] = cross_entropy_(
                self.head_logits(hidden[rows]).float(), batch.targets[rows]
            )
        return losses, logsumexp

    @property
    def vocab_size(self) -> int:
        return self.embedding.num_embeddings

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers())).device

    def num_parameters(self) -> int:
        """Includes the weights that quantized layers keep in packed buffers."""
        packed = sum(getattr(module, "num_packed_weights", 0) for module in self.modules())
        return packed + sum(param.numel() for param in self.parameters())


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits.float() / cap) if cap else logits


def record_argument(model: LanguageModel, name: str, given: Any, value: Any) -> None:
    """Keeps what an argument came to in `config`. A subclass may lack the argument, or mean another by it."""
    if name in model.config and model.config[name] is given:
        model.config[name] = value


def _named_arguments(model_class: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A constructor call's arguments by name, including defaults. *args get their names from the base class."""
    constructors = (vars(each)["__init__"] for each in model_class.__mro__ if "__init__" in vars(each))
    signature = inspect.signature(next(constructors))
    bound = signature.bind_partial(None, *args, **kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named |= value
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            base_names = list(inspect.signature(next(constructors)).parameters)[1:]
            named |= dict(zip(base_names, value, strict=False))
        else:
            named[name] = value
    return named


def _head_of(model: LanguageModel) -> Head:
    is_plain = type(model).head_logits is LanguageModel.head_logits and type(model.head) in (
        Linear,
        nn.Linear,
    )
    if is_plain and model.head.bias is None:
        return LinearHead(model.head.weight, model._logit_softcap)
    return ModuleHead(model.head_logits, _trained_in_head(model), model.vocab_size)


def _trained_in_head(model: LanguageModel) -> list[nn.Parameter]:
    return [param for param in model.head_parameters() if param.requires_grad]


def head_loss(
    model: LanguageModel, hidden: Tensor, batch: Batch, weights: LossWeights, teacher: Teacher | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted loss, the cross-entropy and z, each summed over the supervised positions."""
    head = _head_of(model)
    return HeadLoss.apply(supervised_rows(hidden, batch), head, batch.targets, weights, teacher, *head.params)


def criterion_sums(
    model: LanguageModel, hidden: Tensor, batch: Batch, criterion: Criterion
) -> tuple[Tensor, ...]:
    """Over the supervised positions. The first is the loss."""
    head = _head_of(model)
    return CriterionLoss.apply(supervised_rows(hidden, batch), head, criterion, *head.params)


def target_log_probs(model: LanguageModel, hidden: Tensor, batch: Batch) -> Tensor:
    """Each target's log-probability, for losses such as DPO's. A trained head's logits are recomputed in backward."""
    assert batch.targets is not None
    if not torch.is_grad_enabled():
        return -model.token_losses(hidden, batch)[0]

    def log_probs(rows: Tensor, targets: Tensor) -> Tensor:
        return -F.cross_entropy(model.head_logits(rows).float(), targets, reduction="none")

    hidden = supervised_rows(hidden, batch)
    if not _trained_in_head(model):
        return FrozenHeadLogProbs.apply(hidden, _head_of(model), batch.targets)
    slices = list(logit_slices(hidden, RECOMPUTED_SLICES * model.vocab_size)) or [slice(0)]
    return torch.cat(
        [checkpoint(log_probs, hidden[rows], batch.targets[rows], use_reentrant=False) for rows in slices]
    )


def layers_named(model: LanguageModel, names: list[str], patterns: Sequence[str] | str, key: str) -> set[str]:
    """The `names` that match a pattern. It must match whole parts of a name, as lmexp or the file spells it."""
    matches: set[str] = set()
    for pattern in listed(patterns):
        found = {
            name
            for name in names
            for spelling in (name, model.architecture.stored_name(name))
            if fnmatchcase(f".{spelling}.", f"*.{pattern}.*")
        }
        if not found:
            example = names[len(names) // 2]
            raise UserError(f"{key}: no layer matches {pattern!r}. Their names look like {example}.")
        matches |= found
    return matches


def supervised_rows(hidden: Tensor, batch: Batch) -> Tensor:
    assert batch.supervised is not None
    return hidden if len(batch.supervised) == len(hidden) else hidden.index_select(0, batch.supervised)
