"""A Llama-family model as a GGUF file for llama.cpp, with the very weights that lmexp has."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmexp.checks import UserError, require_extra
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.base import LanguageModel
from lmexp.models.formats.compressed_tensors import narrowed
from lmexp.models.grids import Fp8Grid, Grid, Int4Grid, QuantizedWeight
from lmexp.models.layers import SwiGLU
from lmexp.models.llama.transformers_format import NATIVE_FAMILIES, stored_name
from lmexp.models.quantized import quantized_layers
from lmexp.models.rotary import rotary_frequencies
from lmexp.quant.gguf.tokenizer import add_tokenizer, check_tokenizer

BLOCK = 32  # weights that share a scale in Q4_0, Q4_1 and Q8_0
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def check_gguf(model: LanguageModel, tokenizer: Tokenizer, grids: dict[str, Grid]) -> None:
    """Refuse a float model that GGUF could not hold once it is on `grids`."""
    require_extra("gguf", "export=gguf", "gguf")
    if obstacle := _obstacle(model, grids):
        raise UserError(f"export=gguf cannot hold {obstacle}. Drop it, and run the model with task=serve.")
    check_tokenizer(tokenizer)


def write_gguf(
    model: LanguageModel, tokenizer: Tokenizer, file: Path, dtype: torch.dtype | None = None
) -> None:
    """`dtype` is that of the float matrices. Without one, each takes the narrowest that loses nothing."""
    import gguf

    config, layers = model.config, quantized_layers(model)
    family = _family(model)
    architecture = "llama" if family == "mistral" else family
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_layers"])
    stage = file.with_name(f".{file.name}.partial")
    writer = gguf.GGUFWriter(stage, architecture)

    def add(name: str, tensor: Tensor, kind: str) -> None:
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # There, rotary positions pair adjacent rows of a head; in lmexp, rows half a head apart.
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        own_name = names.get_name(stored_name(name), try_suffixes=(".weight", ".bias"))
        assert own_name is not None
        data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
        writer.add_tensor(own_name, data, raw_dtype=gguf.GGMLQuantizationType[kind])

    for name, layer in layers.items():
        add(f"{name}.weight", _blocks(layer.unpack()), _type_of(layer.grid))
    for name, param in model.named_parameters():
        tensor = param.to(dtype) if dtype and param.ndim > 1 else narrowed(param.float())
        add(name, tensor, FLOAT_TYPES[tensor.dtype])
    kinds = [_type_of(layer.grid) for layer in layers.values()]
    if dtype:
        kinds.append(FLOAT_TYPES[dtype])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{max(kinds, key=kinds.count)}" if kinds else "GUESSED"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, config)
    _add_rotary(writer, model)
    add_tokenizer(writer, tokenizer, model.vocab_size)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        stage.replace(file)
    finally:
        stage.unlink(missing_ok=True)


def _family(model: LanguageModel) -> str:
    """What the model is saved as. A Llama with qk_norm, for example, is a qwen3."""
    return model.architecture.write_config(model.model_type, model.config)["model_type"]


def _obstacle(model: LanguageModel, grids: dict[str, Grid]) -> str | None:
    if not model.architecture.is_standard:
        return f"a {type(model).__name__}: llama.cpp has no such architecture"
    family = _family(model)
    if family not in NATIVE_FAMILIES or any(type(block.mlp) is not SwiGLU for block in model.blocks):
        return f"this {type(model).__name__}: llama.cpp has no such architecture with its parts"
    for name, grid in grids.items():
        if isinstance(grid, Fp8Grid):
            return "fp8 weights, only int4 and int8"
        if (width := model.get_parameter(f"{name}.weight").shape[1]) % BLOCK:
            return f"{name}, whose width of {width} is no multiple of {BLOCK}"
    config, scaling = model.config, model.config["rope_scaling"] or {}
    if any(window and window < config["max_positions"] for window in config["windows"] or ()):
        return "this family's sliding window"
    if family in ("qwen2", "qwen3") and (config["attention_bias"] or scaling.get("rope_type") == "llama3"):
        return f"a {family} with attention_bias or llama3 rope_scaling"
    changed = [key for key, usual in YARN_DEFAULTS.items() if scaling.get(key, usual) not in (usual, None)]
    return f"rope_scaling with its own {changed[0]}" if changed else None


def _type_of(grid: Grid) -> str:
    if isinstance(grid, Int4Grid):
        return "Q4_0" if grid.symmetric else "Q4_1"
    return "Q8_0"


def _blocks(weight: QuantizedWeight) -> Tensor:
    """(rows, bytes). A block is its fp16 scale, in Q4_1 its fp16 minimum, then its integers."""
    values = weight.values.unflatten(1, (-1, BLOCK))
    fields = [weight.scales] if weight.zeros is None else [weight.scales, -weight.scales * (weight.zeros + 8)]
    heads = torch.stack(fields, dim=2).half().repeat_interleave(values.shape[1] // fields[0].shape[1], dim=1)
    if isinstance(weight.grid, Int4Grid):
        low, high = (values + 8).view(torch.uint8).chunk(2, dim=2)
        values = low | high << 4
    return torch.cat([heads.contiguous().view(torch.uint8), values.view(torch.uint8)], dim=2).flatten(1)


def _add_sizes(writer: Any, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_positions"])
    writer.add_embedding_length(config["dim"])
    writer.add_block_count(config["num_layers"])
    writer.add_feed_forward_length(config["mlp_dim"])
    writer.add_head_count(config["num_heads"])
    writer.add_head_count_kv(config["num_kv_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["norm_eps"])


def _add_rotary(writer: Any, model: LanguageModel) -> None:
    from gguf import RopeScalingType

    head_dim, theta, scaling = (model.config[key] for key in ("head_dim", "rope_theta", "rope_scaling"))
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(theta)
    if not scaling:
        return
    if scaling["rope_type"] == "llama3":  # stored as what each frequency is divided by
        plain, scaled = (rotary_frequencies(head_dim, theta, each)[0] for each in (None, scaling))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
        return
    writer.add_rope_scaling_type(RopeScalingType(scaling["rope_type"]))
    writer.add_rope_scaling_factor(scaling.get("factor", 1.0))
    if scaling["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])
        # llama.cpp applies YaRN's usual amplitude, times this. `mscale` and `attention_factor` ask for another.
        usual = 1 + 0.1 * math.log(max(scaling.get("factor", 1.0), 1))
        amplitude = rotary_frequencies(head_dim, theta, scaling)[1]
        if not math.isclose(amplitude, usual):
            writer.add_rope_scaling_attn_factors(amplitude / usual)
