"""LoRA against PEFT, and adapters as files."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM

from lmexp import AdamW, UserError, load_model, load_tokenizer, quantize_model, save_model
from lmexp.data.batch import Batch
from lmexp.models.adapters.layers import train_rows
from lmexp.models.adapters.lora import Lora
from lmexp.models.adapters.merge import merge
from lmexp.models.formats.folder import describe_base, load_for_training
from lmexp.models.quantized import quantized_layers
from tests.checkpoints import NOWHERE, checkpoint, edit
from tests.samples import small_model

TOKENS = torch.randint(320, (3, 20), generator=torch.Generator().manual_seed(0))


def shake(model):
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.add_(0.05 * torch.randn_like(param))
    return model.eval()


def peft_adapter(tokenizer, variant="llama", **options):
    checkpoint(tokenizer, variant)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 4, "target_modules": "all-linear"} | options)
    theirs = shake(peft.get_peft_model(AutoModelForCausalLM.from_pretrained("theirs"), config))
    theirs.save_pretrained("adapter")
    return theirs


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {"use_rslora": True, "trainable_token_indices": {"embed_tokens": [5, 2], "lm_head": [7]}}),
        (
            "qwen2",
            {"target_modules": ["q_proj", "up_proj"], "trainable_token_indices": TOKENS[0, :2].tolist()},
        ),
        ("qwen3", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}}),
    ],
)
def test_pefts_adapter_loads_here_trains_alike_and_goes_back(variant, options, tokenizer):
    theirs = peft_adapter(tokenizer, variant, **options)
    torch.testing.assert_close(
        load_model("adapter")(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4, rtol=1e-4
    )
    assert len(load_tokenizer("adapter")) == len(tokenizer)

    ours = load_for_training(Path("adapter"))
    curves = []
    for model in ours, theirs:
        optimizer = AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-2)
        curves.append([])
        for _ in range(6):
            loss = model(TOKENS, labels=TOKENS).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    assert curves[0] == pytest.approx(curves[1], abs=1e-3) and curves[0][-1] < curves[0][0] - 0.1

    save_model(ours, tokenizer, "ours")
    back = peft.AutoPeftModelForCausalLM.from_pretrained("ours")
    torch.testing.assert_close(back(TOKENS).logits, ours(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"bias": "all"}, "bias=all"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(options, message, tokenizer):
    peft_adapter(tokenizer, **options)
    with pytest.raises(UserError, match=message):
        load_model("adapter")


def test_a_base_is_found_when_both_move_and_noticed_when_it_is_gone_or_changed(tokenizer):
    Path("a").mkdir()
    save_model(small_model("llama", 320), tokenizer, "a/base")
    model = shake(Lora().attach(load_model("a/base"), describe_base("a/base", Path("a/base")), seed=0))
    save_model(model, tokenizer, "a/adapter")
    shutil.move("a", "b")
    torch.testing.assert_close(
        load_model("b/adapter")(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0
    )

    shutil.move("b/base", "elsewhere")
    with pytest.raises(UserError, match=r"no longer in .*base_model_name_or_path"):
        load_model("b/adapter")
    edit("b/adapter/adapter_config.json", base_model_name_or_path="elsewhere")
    load_model("b/adapter")
    save_model(small_model("llama", 320), tokenizer, "elsewhere")
    with pytest.raises(UserError, match="has changed"):
        load_model("b/adapter")


@pytest.mark.parametrize("name", ["llama", "xonelm"])
@pytest.mark.parametrize("kind", [None, "int4_rtn", "int8_dynamic", "fp8"])
def test_an_adapter_has_the_gradients_of_its_merged_model(name, kind):
    """By the chain rule, from the merged weight's gradient. Inputs that int8 rounds make it approximate."""
    model = small_model(name, 320, dim=64)
    model = quantize_model(model, kind, embeddings=True, compute_dtype="fp32") if kind else model
    shake(Lora(rank=4).attach(model, NOWHERE, seed=0))
    train_rows(model, {"embedding": ([3, 320], 0.1 * torch.randn(2, 64))})
    tokens = torch.cat([TOKENS, torch.tensor([[3, 320, 1]] * 3)], dim=1)
    plain = merge(copy.deepcopy(model))
    losses = [each(tokens, labels=tokens).loss for each in (model, plain)]
    sum(losses).backward()

    tolerance = 0.25 if kind == "int8_dynamic" else 1e-3
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=tolerance / 10)
    expected = {"embedding.rows": plain.embedding.weight.grad[[3, 320]]}
    for key, param in model.named_parameters():
        if key.endswith("lora_B"):
            layer = model.get_submodule(key.removesuffix(".lora_B"))
            grad = plain.get_parameter(key.replace("lora_B", "weight")).grad * layer.scale
            expected |= {key: grad @ layer.lora_A.T, key.replace("lora_B", "lora_A"): param.T @ grad}
    found = {key: param.grad for key, param in model.named_parameters() if param.grad is not None}
    assert found.keys() == expected.keys() and bool(quantized_layers(model)) == bool(kind)
    for key, grad in found.items():
        assert (grad - expected[key]).norm() <= tolerance * expected[key].norm(), key


def test_the_backward_pass_keeps_no_float_copy_of_a_quantized_weight():
    model = Lora(rank=4).attach(
        quantize_model(small_model("llama", dim=128, num_kv_heads=4), "int4_rtn"), NOWHERE, 0
    )
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: sizes.append(each.numel()) or each, lambda each: each
    ):
        model.hidden_states(Batch.from_documents([list(range(8))]))
    assert sizes and max(sizes) < 128 * 128


def test_a_model_from_16_bits_is_saved_in_16_bits_unless_that_would_lose_something(tokenizer):
    save_model(small_model("llama", 320).bfloat16(), tokenizer, "source")
    model = load_model("source")
    save_model(model, tokenizer, "same")
    assert Path("same/model.safetensors").read_bytes() == Path("source/model.safetensors").read_bytes()
    save_model(shake(model), tokenizer, "changed")
    assert json.loads(Path("changed/config.json").read_text())["dtype"] == "float32"
    assert torch.equal(load_file("changed/model.safetensors")["model.norm.weight"], model.norm.weight)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"model": "base", "fine_tune_type": "dora", "lora_parameters": {"rank": 8}},
            r"mlx-lm's.*mlx_lm\.fuse",
        ),
        ({"model": "base", "lora_layers": 16}, "mlx-lm's"),
        ({"config": {"architecture": "lora"}, "model_name": "base"}, "not in PEFT's format"),
    ],
)
def test_another_tools_adapter_is_refused_as_such(config, message):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    for load in load_model, load_tokenizer:
        with pytest.raises(UserError, match=message):
            load("adapter")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_below_the_spacing_of_16_bits_survives_merging_into_them(dtype, tokenizer):
    save_model(small_model("llama", 320, dim=128).to(dtype), tokenizer, "base")
    theirs = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    config = peft.LoraConfig(r=4, lora_alpha=0.2 * torch.finfo(dtype).eps, target_modules="all-linear")
    config.init_lora_weights = False
    theirs = peft.get_peft_model(theirs, config)
    theirs.save_pretrained("adapter")
    theirs.merge_and_unload().save_pretrained("merged")
    tokenizer.save(Path("merged"))

    def change(model):
        return parameters_to_vector(model.parameters()).float() - parameters_to_vector(
            load_model("base").parameters()
        )

    exact, kind = change(load_model("merged")), "bf16" if dtype == torch.bfloat16 else "fp16"

    def share_kept(model):
        return (change(model) @ exact / (exact @ exact)).item()

    assert share_kept(load_model("merged").to(dtype)) < 0.3
    assert share_kept(load_model("adapter", dtype=dtype)) == pytest.approx(1, abs=0.1)
    for path in "adapter", "merged":
        assert share_kept(quantize_model(load_model(path), kind)) == pytest.approx(1, abs=0.1)


def test_weights_that_never_were_16_bits_are_rounded_to_the_nearest():
    model = small_model("llama", 320)
    found = parameters_to_vector(quantize_model(model, "bf16").parameters())
    assert torch.equal(found, parameters_to_vector(model.parameters()).bfloat16())
