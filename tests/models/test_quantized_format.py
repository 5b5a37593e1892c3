import json

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from lmexp import estimate_model_size, load_model, quantize_model
from lmexp.checks import UserError
from lmexp.models.formats.folder import save_model
from lmexp.models.quantized import quantized_layers
from lmexp.quant.scheme import TYPES
from tests.samples import small_model

OPTIONS = [
    *((name, {}) for name in TYPES),
    ("int4_gptq", {"symmetric": False, "embeddings": True}),
    ("int4_awq", {"double_quant": True, "embeddings": "int8", "compute_dtype": "fp32"}),
    ("int4_rtn", {"double_quant": True, "symmetric": False, "skip": "blocks.1"}),
    ("int8_static", {"embeddings": True}),
    ("fp8", {"embeddings": True}),
]
IDS = torch.randint(323, (6, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def saved(tokenizer, tmp_path):
    def save(source, quant_type, **options):
        model = quantize_model(source, quant_type, calibration_data=IDS, **options)
        save_model(model, tokenizer, tmp_path / "model")
        return model, tmp_path / "model"

    return save


def llama(**options):
    return small_model("llama", 323, **{"dim": 64, "mlp_dim": 96, "num_kv_heads": 4} | options)


@pytest.mark.parametrize(("quant_type", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize("architecture", ["tied", "untied", "xonelm"])
def test_the_reloaded_model_gives_the_logits_of_the_one_in_memory(architecture, quant_type, options, saved):
    if architecture == "xonelm":
        source = small_model("xonelm", 323, dim=64)
    else:
        source = llama(tie_embeddings=architecture == "tied", attention_bias=True)
    model, folder = saved(source, quant_type, **options)
    loaded = load_model(folder)
    for ids in IDS[:2], IDS[:1, :3]:  # many tokens, and few
        assert torch.equal(loaded(ids).logits, model(ids).logits)
    if options.get("embeddings"):
        assert (loaded.embedding.table is loaded.head) == (architecture != "untied")


@pytest.mark.parametrize(
    ("quant_type", "options", "architecture"),
    [
        *((name, {}, {}) for name in TYPES),
        ("int4_gptq", {"symmetric": False, "skip": "down_proj"}, {"family": "qwen2"}),
        ("int4_awq", {"embeddings": "int8"}, {"family": "qwen3", "tie_embeddings": False}),
    ],
    ids=str,
)
def test_transformers_computes_the_same(quant_type, options, architecture, saved):
    source = llama(**architecture)
    model, folder = saved(source, quant_type, **options)
    # An input on the edge between two integers may fall either way, and changes the rest of its document.
    # So the documents are short there, and most tokens must agree, not all.
    ids = IDS.view(-1, 8) if "int8" in quant_type else IDS
    with torch.no_grad():
        ours, theirs = model(ids).logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits
        assert (ours - theirs).norm(dim=2).median() < 1e-3 * (ours - source(ids).logits).norm(dim=2).median()


def test_transformers_refuses_8_bit_scales_and_does_not_misread_them(saved):
    _, folder = saved(llama(), "int4_rtn", double_quant=True)
    with pytest.raises(ValueError, match="format"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize(("quant_type", "key"), [("int4_rtn", "int4_gb"), ("int8_dynamic", "int8_gb")])
def test_the_estimated_size_is_the_files(quant_type, key, embeddings, saved):
    source = llama().bfloat16().float()
    _, folder = saved(source, quant_type, embeddings=embeddings)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    sizes = estimate_model_size(source, embeddings)
    assert sizes[key] * 1e9 == pytest.approx(sum(each.nbytes for each in stored.values()), rel=0.01)
    assert sizes["fp32_gb"] == 2 * sizes["fp16_gb"] == 4 * sizes["params"] / 1e9
    assert embeddings or stored["model.embed_tokens.weight"].dtype == torch.bfloat16  # it loses nothing


def test_double_quant_halves_the_scales(saved):
    _, folder = saved(llama(), "int4_rtn", double_quant=True)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    assert stored["model.layers.0.mlp.up_proj.weight_scale"].element_size() == 1


def rewrite(folder, change):
    config = json.loads((folder / "config.json").read_text())
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(config["quantization_config"], weights)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def test_another_tools_finer_scales_are_kept(saved):
    def refine(config, weights):
        config["config_groups"]["group_0"]["targets"] = ["Linear"]
        weights |= {name: each.float() * 1.001 for name, each in weights.items() if name.endswith("_scale")}

    _, folder = saved(llama(), "int4_rtn", group_size=32)
    rewrite(folder, refine)
    model, ids = load_model(folder), IDS[:1, :4]
    assert not any(layer.has_kernel for layer in quantized_layers(model).values())
    torch.testing.assert_close(model(ids).logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda config, _: config.update(quant_method="gptq"), "quant_method=gptq"),
        (lambda config, _: config.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (lambda config, _: config.pop("config_groups"), "incomplete"),
        (lambda config, _: config["config_groups"]["group_0"]["weights"].update(num_bits=3), "int3"),
        (
            lambda config, _: config["config_groups"]["group_0"]["weights"].update(actorder="group"),
            "actorder",
        ),
        (lambda config, _: config["config_groups"]["group_0"].update(targets=[]), "no group"),
        (lambda _, weights: weights.pop(f"{UP}.weight_packed"), f"lacks {UP}.weight_packed"),
        (lambda _, weights: weights.pop(f"{UP}.weight_scale"), f"lacks {UP}.weight"),
        (lambda _, weights: weights.update({f"{UP}.weight_scale": torch.ones(3)}), f"has {UP}.weight_scale"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(change, words, saved):
    _, folder = saved(llama(), "int4_rtn")
    rewrite(folder, change)
    with pytest.raises(UserError, match=words):
        load_model(folder)
