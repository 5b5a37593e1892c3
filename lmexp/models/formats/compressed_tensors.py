"""Reads and writes quantized layers in the compressed-tensors format, which transformers and vLLM load."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp.checks import UserError
from lmexp.kernels.packed import pack_nibbles, unpack_nibbles
from lmexp.models.base import LanguageModel
from lmexp.models.formats.weights import distinct_weights
from lmexp.models.grids import GROUP_SIZES, Fp8Grid, Grid, Int4Grid, Int8Grid, QuantizedWeight, scale_unit
from lmexp.models.quantized import (
    COMPUTE_DTYPES,
    Int8Linear,
    QuantizedLinear,
    build_layer,
    install_layer,
    quantized_layers,
)

# compressed-tensors has no 8-bit scales for int4. It refuses a name that it does not know.
DOUBLE_QUANT_FORMAT = "lmexp-double-quantized"
FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", DOUBLE_QUANT_FORMAT)


def describe(model: LanguageModel) -> dict[str, Any]:
    """What config.json says of a quantized model."""
    layers = quantized_layers(model)
    targets: dict[str, list[str]] = {}
    for name, layer in layers.items():
        targets.setdefault(json.dumps(_scheme(layer)), []).append(model.architecture.stored_name(name))
        if name == "embedding":  # vLLM finds a Llama's by its class alone
            targets[json.dumps(_scheme(layer))].append("Embedding")
    groups = [{"targets": names, **json.loads(scheme)} for scheme, names in targets.items()]
    formats = {group["format"] for group in groups}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [
            model.architecture.stored_name(name)
            for name, each in model.named_modules()
            if isinstance(each, nn.Linear)
        ],
    }
    dtype = next(iter(layers.values())).compute_dtype
    compute = next(name for name, each in COMPUTE_DTYPES.items() if each == dtype)
    return {"quantization_config": config, "lmexp_compute_dtype": compute}


def stored_weights(model: LanguageModel) -> dict[str, Tensor]:
    """All of a quantized model's tensors as its file has them, under the model's own names."""
    layers = quantized_layers(model)
    held = {id(buffer) for layer in layers.values() for buffer in layer.buffers()}
    weights = {name: narrowed(each) for name, each in distinct_weights(model).items() if id(each) not in held}
    for name, layer in layers.items():
        weights |= {f"{name}.{key}": tensor for key, tensor in _encode(layer).items()}
    return weights


def narrowed(tensor: Tensor) -> Tensor:
    """In 16 bits if that loses nothing, as with a matrix that came from a 16-bit checkpoint."""
    if tensor.dtype != torch.float32 or tensor.ndim < 2:
        return tensor
    for dtype in torch.bfloat16, torch.float16:
        if torch.equal(tensor.to(dtype).float(), tensor):
            return tensor.to(dtype)
    return tensor


def check_config(config: dict[str, Any]) -> None:
    """Refuse, by name, what lmexp's layers cannot compute."""
    stored = config["quantization_config"]
    method = stored.get("quant_method") if isinstance(stored, dict) else None
    _require("quant_method", method, "compressed-tensors")
    _require("quantization_status", stored.get("quantization_status"), "compressed")
    for key in "kv_cache_scheme", "sparsity_config", "transform_config":
        _require(key, stored.get(key) or None, None)
    _require("lmexp_compute_dtype", config.get("lmexp_compute_dtype", "auto"), *COMPUTE_DTYPES)
    try:
        for group in stored["config_groups"].values():
            _read_scheme(group, stored.get("format"))
            _matches(group["targets"], "", nn.Identity())
    except (KeyError, AttributeError, TypeError, re.error) as error:
        raise UserError(f"quantization_config is incomplete or damaged ({error}). Restore it.") from None


def restore_layers(
    model: LanguageModel, config: dict[str, Any], weights: dict[str, Tensor], source: Path
) -> None:
    """Swap the file's quantized layers into an empty model, and their tensors in `weights` for its own."""
    stored = config["quantization_config"]
    compute_dtype = COMPUTE_DTYPES[config.get("lmexp_compute_dtype", "auto")]
    for name, module in list(model.named_modules()):
        prefix = model.architecture.stored_name(name)
        if f"{prefix}.weight_scale" not in weights or not isinstance(module, nn.Linear | nn.Embedding):
            continue
        groups = [
            each for each in stored["config_groups"].values() if _matches(each["targets"], prefix, module)
        ]
        if not groups:
            raise UserError(f"{source}: {prefix} is quantized, but no group in config.json targets it.")
        grid, inputs = _read_scheme(groups[0], stored.get("format"))
        try:
            weight = _decode(grid, weights, prefix, *module.weight.shape)
            options: dict[str, Any] = {"dynamic": True} if inputs == "dynamic" else {}
            if inputs == "static":
                options["input_scale"] = _take(weights, f"{prefix}.input_scale", (1,))
        except UserError as error:
            raise UserError(
                f"{source} {error}. Its weights and config.json must describe one model."
            ) from None
        layer = build_layer(weight, getattr(module, "bias", None), compute_dtype, **options)
        install_layer(model, name, layer)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            weights |= dict(module.named_buffers(name))
    model.requires_grad_(False)


def _scheme(layer: QuantizedLinear) -> dict[str, Any]:
    grid = layer.grid
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    if isinstance(grid, Int4Grid):
        weights |= {
            "num_bits": 4,
            "symmetric": grid.symmetric,
            "strategy": "group",
            "group_size": grid.group_size,
        }
        return {"weights": weights, "format": DOUBLE_QUANT_FORMAT if grid.double_quant else "pack-quantized"}
    if not isinstance(layer, Int8Linear):
        return {"weights": weights | {"type": "float"}, "format": "float-quantized"}
    inputs = weights | {"strategy": "token" if layer.dynamic else "tensor", "dynamic": layer.dynamic}
    rounds_inputs = layer.dynamic or layer.input_scale is not None
    return {
        "weights": weights,
        "input_activations": inputs if rounds_inputs else None,
        "format": "int-quantized",
    }


def _read_scheme(group: dict[str, Any], default_format: str | None) -> tuple[Grid, str | None]:
    """The grid, and whether inputs are rounded with a "dynamic" or a "static" scale."""
    weights, inputs = group["weights"], group.get("input_activations")
    stored_as = group.get("format") or default_format
    _require("format", stored_as, *FORMATS)
    _require("output_activations", group.get("output_activations"), None)
    kind = f"{weights['type']}{weights['num_bits']} by {weights['strategy']}"
    _require("weights", kind, "int4 by group", "int8 by channel", "float8 by channel")
    if inputs:
        _require("input_activations", f"with {kind}", "with int8 by channel")
        rounding = f"{inputs['type']}{inputs['num_bits']} by {inputs['strategy']}"
        _require("input_activations", rounding, "int8 by token" if inputs["dynamic"] else "int8 by tensor")
        _require("input_activations.symmetric", inputs["symmetric"], True)
    if kind == "int4 by group":
        _require("group_size", weights["group_size"], *GROUP_SIZES)
        _require("actorder", weights.get("actorder"), None, "static", "weight")
        return Int4Grid(weights["group_size"], weights["symmetric"], stored_as == DOUBLE_QUANT_FORMAT), None
    _require("weights.symmetric", weights["symmetric"], True)
    _require("format", stored_as, *FORMATS[1:4])
    grid = Int8Grid() if weights["type"] == "int" else Fp8Grid()
    if not inputs:
        return grid, None
    return grid, "dynamic" if inputs["dynamic"] else "static"


def _require(key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        has = f" (lmexp has {', '.join(map(str, supported))})" if supported != (None,) else ""
        raise UserError(f"quantization_config with {key}={value} is not supported{has}. Use the float model.")


def _matches(targets: list[str], name: str, module: nn.Module) -> bool:
    return any(
        re.match(target[3:], name) if target.startswith("re:") else target in (name, type(module).__name__)
        for target in targets
    )


def _encode(layer: QuantizedLinear) -> dict[str, Tensor]:
    weight, grid = layer.unpack().map(Tensor.cpu), layer.grid
    tensors = {"weight_scale": narrowed(weight.scales)}
    if not isinstance(grid, Int4Grid):
        tensors["weight"] = weight.values.view(_byte_dtype(grid))
        if isinstance(layer, Int8Linear) and layer.input_scale is not None:
            tensors["input_scale"] = layer.input_scale
        return tensors
    tensors |= {"weight_packed": _to_words(weight.values), "weight_shape": torch.tensor(weight.values.shape)}
    if weight.zeros is not None:
        tensors["weight_zero_point"] = _to_words(weight.zeros.T).T
    if grid.double_quant:
        unit = scale_unit(weight.scales)
        tensors["weight_scale"] = (weight.scales / unit).to(torch.float8_e4m3fn)
        tensors["weight_scale_unit"] = torch.tensor([unit])
    return tensors


def _decode(grid: Grid, weights: dict[str, Tensor], prefix: str, rows: int, width: int) -> QuantizedWeight:
    def take(key: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return _take(weights, f"{prefix}.{key}", shape, dtype)

    if not isinstance(grid, Int4Grid):
        values = take("weight", (rows, width), _byte_dtype(grid))
        return QuantizedWeight(grid, values.view(torch.int8), take("weight_scale", (rows, 1)).float())
    groups = width // grid.group_size
    take("weight_shape", (2,))
    values = _from_words(take("weight_packed", (rows, width // 8), torch.int32))
    scales = take("weight_scale", (rows, groups)).float()
    if grid.double_quant:
        scales = scales * take("weight_scale_unit", (1,))
    if grid.symmetric:
        return QuantizedWeight(grid, values, scales)
    zeros = _from_words(take("weight_zero_point", (-(-rows // 8), groups), torch.int32).T).T[:rows]
    return QuantizedWeight(grid, values, scales, zeros)


def _take(
    weights: dict[str, Tensor], name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> Tensor:
    if name not in weights:
        raise UserError(f"lacks {name}")
    tensor = weights.pop(name)
    if tensor.shape != shape or tensor.dtype != (dtype or tensor.dtype):
        raise UserError(
            f"has {name} as {tensor.dtype} {tuple(tensor.shape)}, not {dtype or 'shaped'} {shape}"
        )
    return tensor


def _byte_dtype(grid: Grid) -> torch.dtype:
    return torch.float8_e4m3fn if isinstance(grid, Fp8Grid) else torch.int8


def _to_words(values: Tensor) -> Tensor:
    """Eight values of a row in each int32."""
    packed = pack_nibbles(F.pad(values, (0, -values.shape[1] % 8), value=-8))
    return packed.flatten().view(torch.int32).view(len(values), -1)


def _from_words(words: Tensor) -> Tensor:
    return unpack_nibbles(words.flatten().view(torch.uint8).view(len(words), -1))
