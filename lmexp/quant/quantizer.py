"""Quantizing a model, block by block. Each block is calibrated on the output of the quantized ones before it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.models.base import LanguageModel
from lmexp.models.formats.rounding import cast_keeping_update
from lmexp.models.grids import Grid, Int4Grid, QuantizedWeight
from lmexp.models.quantized import INPUT_LEVELS, QuantizedLinear, build_layer, install_layer
from lmexp.quant.calibration import BlockInputs, InputStatistics, observe, watching
from lmexp.quant.distill import distill
from lmexp.quant.gptq import gptq
from lmexp.quant.journal import Journal
from lmexp.quant.scaling import awq_scales, smoothing_scales
from lmexp.quant.scheme import FLOAT_TYPES, NEED_DATA, Plan, Scheme
from lmexp.tracking import console

# SmoothQuant's α. One fixed scale for all tokens needs more of the outliers moved than one for each does.
SMOOTHING = {"int8_static": 0.8, "int8_dynamic": 0.6}
NEED_FOLDS = ("int4_awq", *SMOOTHING)
WITH_GPTQ = ("int4_gptq", "int4_distill")


def check_request(model: LanguageModel, scheme: Scheme, tokens: int) -> None:
    """Refuse what cannot be done with that many calibration tokens, before any work."""
    if scheme.type in FLOAT_TYPES:
        return
    plan = scheme.plan(model)
    grids = plan.grids
    if not grids:
        reasons = "; ".join(dict.fromkeys(plan.left_float.values()))
        raise UserError(
            f"No layer of this model can be quantized ({reasons}). Use a wider model, or skip less."
        )
    if scheme.type in NEED_DATA and not tokens:
        raise UserError(f"{scheme.type} needs calibration data. Give some, or use int4_rtn or int8_dynamic.")
    for name, param in model.named_parameters():
        if not param.isfinite().all():
            raise UserError(f"{name} holds values that are not finite. Use an earlier model.")
    if tokens and scheme.type in NEED_FOLDS:
        model.architecture.folds(model.blocks[0])


class Quantizer:
    """Making one checks the request; `run` does the work. `held_out` batches serve `layer_errors` alone."""

    def __init__(
        self, model: LanguageModel, scheme: Scheme, batches: Sequence[Batch], held_out: Sequence[Batch] = ()
    ) -> None:
        self.source, self.scheme, self.held_out = model, scheme, held_out
        self.batches = () if scheme.type == "fp8" else batches
        self.plan: Plan = scheme.plan(model)
        self.layer_errors: dict[str, float] = {}  # |quantized output − float output| / |float output|
        self._folds = bool(self.batches) and scheme.type in NEED_FOLDS
        self._folds |= scheme.type == "int4_distill" and _has_folds(model)
        self._tokens = sum(len(batch.tokens) for batch in self.batches)
        check_request(model, scheme, self._tokens)

    @torch.no_grad()
    def run(self, journal: Journal | None = None) -> LanguageModel:
        """What the `journal` has is not done again."""
        journal = journal or Journal()
        if self.scheme.type in FLOAT_TYPES:
            return self._cast()
        self._warn_of_little_data()
        # The blocks' weights are shared with the source until each block's turn comes.
        shared = {id(param): param for param in self.source.blocks.parameters()}
        model = copy.deepcopy(self.source, shared).eval()
        is_solved = journal.has(f"block-{len(model.blocks) - 1}")
        inputs = BlockInputs(model, () if is_solved else self.batches)
        held_out = BlockInputs(model, () if is_solved else self.held_out)
        for index in console.track(range(len(model.blocks)), "Quantizing block", len(model.blocks)):
            block = model.blocks[index] = copy.deepcopy(model.blocks[index])
            layers: dict[str, Any] = {
                name: layer
                for name, layer in block.named_modules(prefix=f"blocks.{index}")
                if name in self.plan.grids
            }
            if journal.has(f"block-{index}"):
                quantized = self._restore(block, layers, journal.read(f"block-{index}", model.device))
            else:
                statistics = self._observe(layers, partial(inputs.run, index, block))
                if self._folds:
                    self._fold_scales(block, layers, statistics)
                quantized = self._solve(layers, statistics)
                self._measure(layers, quantized, partial(held_out.run, index, block))
                if journal.folder:
                    journal.write(f"block-{index}", self._record(block, layers, quantized))
            for name, layer in quantized.items():
                install_layer(model, name, layer)
            inputs.advance(index, block)
            held_out.advance(index, block)
        self._quantize_embeddings(model)
        if self.scheme.type == "int4_distill":
            with evaluating(self.source):
                distill(self.source, model, self.batches, journal)
        return model.requires_grad_(False)

    def _record(
        self, block: nn.Module, layers: dict[str, Any], quantized: dict[str, QuantizedLinear]
    ) -> dict[str, Tensor]:
        """A solved block: its float parameters with the folds in them, and its weights on their grids."""
        replaced = {id(layer.weight) for layer in layers.values()}
        tensors: dict[str, Tensor] = {
            name: param for name, param in block.named_parameters() if id(param) not in replaced
        }
        for name, layer in quantized.items():
            parts = {key: value for key, value in vars(layer.unpack()).items() if isinstance(value, Tensor)}
            if name in self.layer_errors:
                parts["error"] = torch.tensor(self.layer_errors[name])
            tensors |= {f"{name}:{key}": value for key, value in parts.items()}
        return tensors

    def _restore(
        self, block: nn.Module, layers: dict[str, Any], tensors: dict[str, Tensor]
    ) -> dict[str, QuantizedLinear]:
        block.load_state_dict(tensors, strict=False)
        quantized = {}
        for name, layer in layers.items():
            values, scales = tensors[f"{name}:values"], tensors[f"{name}:scales"]
            weight = QuantizedWeight(self.plan.grids[name], values, scales, tensors.get(f"{name}:zeros"))
            quantized[name] = build_layer(weight, layer.bias, self.scheme.dtype)
            if f"{name}:error" in tensors:
                self.layer_errors[name] = tensors[f"{name}:error"].item()
        return quantized

    def _cast(self) -> LanguageModel:
        model = copy.deepcopy(self.source)
        cast_keeping_update(model, FLOAT_TYPES[self.scheme.type])
        for name, param in model.named_parameters():
            if not param.isfinite().all():
                raise UserError(
                    f"{name} holds values that {self.scheme.type} cannot. Use quant=bf16, or an earlier model."
                )
        return model

    def _warn_of_little_data(self) -> None:
        widest = max(self.source.get_parameter(f"{name}.weight").shape[1] for name in self.plan.grids)
        if 0 < self._tokens < widest:
            console.warn(
                f"{self._tokens:,} calibration tokens are too few for layers with {widest:,} inputs. "
                f"{self.scheme.type} goes on, but more data would give a closer model."
            )

    def _observe(self, layers: dict[str, Any], run: Any) -> list[InputStatistics]:
        with_hessian = self.scheme.type in (*WITH_GPTQ, "int4_awq")
        return observe(layers, run, with_hessian) if self.batches and layers else []

    def _fold_scales(
        self, block: nn.Module, layers: dict[str, Any], statistics: list[InputStatistics]
    ) -> None:
        for fold in self.source.architecture.folds(block):
            for inputs in (each for each in statistics if layers[each.layers[0]] in fold.readers):
                weight, grid = _stacked(layers, inputs.layers), self.plan.grids[inputs.layers[0]]
                if isinstance(grid, Int4Grid):
                    scales = awq_scales(weight, inputs, fold, grid)
                else:
                    scales = smoothing_scales(weight, inputs, fold, SMOOTHING[self.scheme.type])
                fold.apply(scales)
                inputs.divide(scales)

    def _solve(self, layers: dict[str, Any], statistics: list[InputStatistics]) -> dict[str, QuantizedLinear]:
        """Layers that share their input are solved as one matrix."""
        quantized = {}
        groups: list[tuple[list[str], InputStatistics | None]] = [(each.layers, each) for each in statistics]
        for names, inputs in groups or [([name], None) for name in layers]:
            weight = self._round(_stacked(layers, names), self.plan.grids[names[0]], inputs)
            rounding, start = self._rounding(inputs), 0
            for name in names:
                end = start + layers[name].out_features
                own = weight.map(itemgetter(slice(start, end)))
                quantized[name] = build_layer(own, layers[name].bias, self.scheme.dtype, **rounding)
                start = end
        return quantized

    def _round(self, weight: Tensor, grid: Grid, inputs: InputStatistics | None) -> QuantizedWeight:
        if inputs is None or not isinstance(grid, Int4Grid):
            return grid.nearest(weight)
        if self.scheme.type in WITH_GPTQ:
            return gptq(weight, inputs.hessian(), grid)
        return grid.nearest(weight, importance=inputs.square)

    def _rounding(self, inputs: InputStatistics | None) -> dict[str, Any]:
        """How a block's layer rounds its inputs."""
        if self.scheme.type == "int8_static" and inputs:
            return {"input_scale": inputs.peak.max().clamp(min=1e-30) / INPUT_LEVELS}
        return {"dynamic": True} if self.scheme.type == "int8_dynamic" else {}

    def _measure(self, layers: dict[str, Any], quantized: dict[str, QuantizedLinear], run: Any) -> None:
        sums: dict[str, Tensor] = {}

        def see(name: str, x: Tensor, y: Tensor) -> None:
            squares = torch.stack([(quantized[name](x) - y).float().square().sum(), y.float().square().sum()])
            sums[name] = sums.get(name, 0) + squares

        with watching(layers, see):
            run()
        for name, (error, total) in sums.items():
            self.layer_errors[name] = (error / total.clamp(min=1e-30)).sqrt().item()

    def _quantize_embeddings(self, model: LanguageModel) -> None:
        """Weights only. A table that is also the head is solved for the head's inputs."""
        head = "embedding" if model.head.weight is model.embedding.weight else "head"
        for name in (each for each in ("embedding", "head") if each in self.plan.grids):
            grid, weight, inputs = self.plan.grids[name], model.get_parameter(f"{name}.weight").float(), None
            if name == head and self.batches and isinstance(grid, Int4Grid):
                inputs = InputStatistics(weight.shape[1], weight.device, self.scheme.type in WITH_GPTQ)
                for batch in console.track(self.batches, "Calibrating the head", len(self.batches)):
                    inputs.add(model.hidden_states(batch.to(model.device)))
            bias = model.head.bias if name == head else None
            layer = build_layer(self._round(weight, grid, inputs), bias, self.scheme.dtype)
            install_layer(model, name, layer)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, for a model that is the caller's."""
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)


def _has_folds(model: LanguageModel) -> bool:
    try:
        return bool(model.architecture.folds(model.blocks[0]))
    except UserError:
        return False


def _stacked(layers: dict[str, Any], names: list[str]) -> Tensor:
    return torch.cat([layers[name].weight for name in names]).float()
