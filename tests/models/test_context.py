"""`model.rope_scaling`, `model.max_positions` and `model.windows` on a model that is trained already."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from lmexp import Pretrained, UserError, load_model, load_tokenizer, save_model
from tests.checkpoints import SIZES, checkpoint
from tests.samples import small_model

CPU = torch.device("cpu")
YARN = {"rope_type": "yarn", "factor": 4.0}


def save_theirs(family, tokenizer):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES))
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.2 * torch.randn_like(param))
    model.save_pretrained("theirs")
    tokenizer.save(Path("theirs"))


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize(
    "settings",
    [{"rope_scaling": YARN}, {"rope_scaling": {"rope_type": "yarn"}, "max_positions": 512}],
    ids=str,
)
def test_a_scaled_model_is_that_of_transformers_and_is_saved_so(family, settings, tokenizer):
    save_theirs(family, tokenizer)
    config, x = transformers.AutoConfig.from_pretrained("theirs"), torch.randint(320, (1, 200))
    config.rope_parameters |= YARN | {"original_max_position_embeddings": 128}
    config.max_position_embeddings = 512
    expected = transformers.AutoModelForCausalLM.from_pretrained("theirs", config=config)(x).logits
    assert not torch.allclose(load_model("theirs")(x).logits, expected, atol=1e-2)

    model = Pretrained("theirs", **settings).load(CPU)
    save_model(model, tokenizer, "ours")
    assert model.max_positions == load_model("ours").max_positions == 512
    for each in model, load_model("ours"), transformers.AutoModelForCausalLM.from_pretrained("ours"):
        torch.testing.assert_close(each(x).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_factor_counts_from_the_context_before_any_scaling(tokenizer):
    checkpoint(tokenizer, "qwen3")  # 32 positions, which YaRN has made 128
    model = Pretrained("theirs", rope_scaling={"rope_type": "yarn", "factor": 8}).load(CPU)
    assert (
        model.max_positions == 256 and model.config["rope_scaling"]["original_max_position_embeddings"] == 32
    )
    assert Pretrained("theirs", rope_scaling={"rope_type": "default"}).load(CPU).max_positions == 32


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_training_keeps_the_new_context(adapter, script, text_args, trained):
    job = [word for word in text_args if not word.startswith("seq_len")]
    job += ["model=pretrained", f"model.path={trained('llama')}", f"adapter={adapter}", "max_steps=2"]
    context = ["model.rope_scaling={rope_type: yarn, factor: 2}", "model.windows=[4,null]"]
    run = script("train", *job, *context)
    assert run.code == 0 and "sequences of 128" in run.out and "extends" not in run.out + run.err
    model = load_model(run.folder)
    assert (model.max_positions, model.windows) == (128, [4, None])
    evaluated = script("evaluate", f"model.path={run.folder}")
    assert evaluated.result["loss"] == pytest.approx(run.result["best_val_loss"], abs=1e-5)

    before = script("evaluate", f"model.path={trained('llama')}", "seq_len=128", *context)
    assert before.result["loss"] == pytest.approx(run.metrics[0]["val_loss"], abs=1e-5)
    if adapter == "lora":
        save_model(model, load_tokenizer(run.folder), "merged")
        assert json.loads(Path("merged/config.json").read_text())["sliding_window"] == 4


def test_a_model_that_cannot_take_a_setting_says_so(tokenizer):
    save_model(small_model("xonelm", 320), tokenizer, "xonelm")
    save_theirs("olmo2", tokenizer)
    for path, key, value in [
        ("xonelm", "rope_scaling", YARN),
        ("xonelm", "max_positions", 99),
        ("theirs", "windows", [4]),
        ("theirs", "rope_scaling", {"rope_type": "yarn"}),
    ]:
        with pytest.raises(UserError, match=f"model.{key}"):
            Pretrained(path, **{key: value}).load(CPU)
