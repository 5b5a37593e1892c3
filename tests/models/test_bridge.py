"""Architectures that lmexp has no code for, against transformers."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from lmexp import InferenceEngine, UserError, load_model, quantize_model, save_model
from lmexp.data.batch import Batch
from lmexp.models.bridge import lookup
from tests.models.test_folder import edit

SIZES = {
    "vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 128, "eos_token_id": 0, "bos_token_id": 0,
    "pad_token_id": None,
}  # fmt: skip
FAMILIES = {
    "gpt2": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "phi3": {},
    "olmo2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "phi": {},  # its head has a bias
}
TOKENS = torch.randint(1, 320, (3, 14), generator=torch.Generator().manual_seed(0))


def checkpoint(family, tokenizer):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.1 * torch.randn_like(param))
    model.save_pretrained("theirs")
    tokenizer.save(Path("theirs"))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradient_cache_and_files_are_those_of_transformers(family, tokenizer):
    theirs, ours = checkpoint(family, tokenizer), load_model("theirs")
    assert ours.can_cache and ours.can_pack == (family != "lfm2")
    expected = theirs(TOKENS, labels=TOKENS)
    expected.loss.backward()
    for packs in ours.can_pack, False:
        ours.can_pack = packs
        ours.zero_grad()
        loss = ours(TOKENS, labels=TOKENS).loss
        loss.backward()
        assert loss.item() == pytest.approx(expected.loss.item(), abs=1e-4)
        gradient = theirs.get_input_embeddings().weight.grad
        torch.testing.assert_close(ours.embedding.weight.grad, gradient, atol=1e-4, rtol=1e-3)

    cache, row = ours.new_cache(), TOKENS[0].tolist()
    with torch.no_grad():
        for start, stop in (0, 6), (6, 7), (7, 11), (9, 14):
            cache.crop(start)
            logits = ours.head_logits(ours.hidden_states(Batch.from_documents([row[start:stop]]), [cache]))
            torch.testing.assert_close(logits, expected.logits[0, start:stop], atol=1e-4, rtol=1e-3)

    save_model(ours, tokenizer, "ours")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("ours")(TOKENS).logits, expected.logits)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "lfm2", "qwen3_moe"])
def test_it_quantizes_and_loads_again(family, tokenizer):
    expected = checkpoint(family, tokenizer)(TOKENS, labels=TOKENS).loss.item()
    smaller = quantize_model(load_model("theirs"), "int4_gptq", calibration_data=TOKENS, compute_dtype="fp32")
    save_model(smaller, tokenizer, "int4")
    loaded = load_model("int4")
    torch.testing.assert_close(loaded(TOKENS).logits, smaller(TOKENS).logits)
    assert loaded(TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, rel=0.05)
    assert loaded.can_pack == (family != "lfm2")
    assert isinstance(InferenceEngine(loaded, tokenizer).generate("The", max_new_tokens=3), str)
    if family in ("gemma3_text", "lfm2"):
        found = AutoModelForCausalLM.from_pretrained("int4", dtype=torch.float32)(TOKENS).logits
        torch.testing.assert_close(found, loaded(TOKENS).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "more"), [("gpt2", ["adapter=lora"]), ("gemma3_text", ["adapter=lora"]), ("lfm2", [])]
)
def test_it_fine_tunes_with_new_tokens_and_the_result_loads_there(family, more, script, chat_args, tokenizer):
    checkpoint(family, tokenizer)
    job = [
        *chat_args,
        "model=pretrained",
        "model.path=theirs",
        "max_steps=4",
        "eval_interval=4",
        "lr=3e-3",
        *more,
    ]
    run = script("train", *job, "hardware.activation_checkpointing=true")
    assert run.result["val_loss"] < run.metrics[0]["val_loss"]
    assert script("evaluate", f"model.path={run.folder}").result["loss"] == pytest.approx(
        run.result["val_loss"]
    )
    theirs = (peft.AutoPeftModelForCausalLM if more else AutoModelForCausalLM).from_pretrained(
        run.folder / "best"
    )
    ours = load_model(run.folder)
    tokens = torch.arange(ours.vocab_size)[None, -20:]
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=1e-4, rtol=1e-3)


def test_remote_code_never_runs_and_what_is_no_causal_model_is_refused(tokenizer, monkeypatch):
    checkpoint("gpt2", tokenizer)
    Path("theirs/modeling.py").write_text("open('ran', 'w').close()")
    auto_map = {"AutoModelForCausalLM": "modeling.Model", "AutoConfig": "modeling.Config"}
    edit("theirs/config.json", auto_map=auto_map, attn_implementation="someone/kernel")
    assert load_model("theirs").model_type == "gpt2"
    for changes, message in [
        ({"model_type": "own"}, "never runs"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "'bert' is not supported"),
        ({"model_type": "gpt2", "architectures": None, "n_layer": 10**6}, "n_layer"),
        ({"n_layer": 3}, "lacks"),
    ]:
        edit("theirs/config.json", **changes)
        with pytest.raises(UserError, match=message):
            load_model("theirs")
    assert not Path("ran").exists()
    monkeypatch.setattr(lookup, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'pip install "lmexp\[transformers\]"'):
        load_model("theirs")


@pytest.mark.slow
def test_gpt2():
    name = "openai-community/gpt2"
    expected = AutoModelForCausalLM.from_pretrained(name)(TOKENS, labels=TOKENS).loss.item()
    assert load_model(name)(TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, abs=1e-4)
