"""`adapter=lora`, from the command line."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from lmexp import InferenceEngine, load_model, load_tokenizer, quantize_model, save_model
from lmexp.runtime import hardware
from tests.plugins import stop_at_step
from tests.samples import small_model

QUICK = ["calibration.samples=2", "calibration.seq_len=32", "eval_max_tokens=128"]


def lora(chat_args, base, *more):
    return [*chat_args, "adapter=lora", "model=pretrained", f"model.path={base}", *more]


def ends_by_itself(path):
    model, tokenizer = load_model(path), load_tokenizer(path)
    answer = InferenceEngine(model, tokenizer).chat(
        [{"role": "user", "content": "Where is fox 7?"}], max_new_tokens=60, temperature=0
    )
    return 0 < len(tokenizer.encode(answer)) < 20


def test_a_base_without_a_template_learns_to_end_its_answers_also_merged_and_quantized(
    script, chat_args, text_args
):
    base = script("train", *text_args, "model=llama", "size.dim=64", "max_steps=40", "lr=1e-2").folder
    run = script(
        "train", *lora(chat_args, base, "max_steps=60", "eval_interval=60", "lr=1e-2", "previews=null")
    )
    best = run.folder / "best"
    assert run.result["trained_parameters"] < run.result["parameters"] / 2 and "after " in run.out
    assert {file.name for file in best.glob("*.safetensors")} == {"adapter_model.safetensors"}
    assert ends_by_itself(run.folder)

    tokens = torch.arange(len(load_tokenizer(best)))[None, -30:]
    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(best)
    torch.testing.assert_close(in_peft(tokens).logits, load_model(best)(tokens).logits, atol=1e-4, rtol=1e-4)
    assert script("evaluate", f"model.path={run.folder}").result["loss"] == pytest.approx(
        run.result["val_loss"]
    )
    for kind in "bf16", "int4_rtn":
        shipped = script("quantize", f"model.path={run.folder}", f"quant={kind}", *QUICK)
        assert shipped.result["kl"] < 0.2 and ends_by_itself(shipped.folder)


@pytest.mark.parametrize(("name", "kind"), [("xonelm", None), ("llama", "int4_rtn")])
def test_an_adapter_resumes_exactly_and_trains_further(name, kind, script, chat_args, tokenizer):
    model = small_model(name, 320, dim=64)
    save_model(quantize_model(model, kind, embeddings=True) if kind else model, tokenizer, "base")
    job = lora(chat_args, "base", "max_steps=6", "eval_interval=6", "adapter.dropout=0.1", "lr=0.01")
    straight = script("train", *job)
    with stop_at_step(3):
        assert script("train", *job, folder="r").code == 143
    assert b"norm" not in Path("r/checkpoints/step-3/.metadata").read_bytes()
    script("train", "resume=r", folder="r")
    weights = [(run / "final/adapter_model.safetensors").read_bytes() for run in (straight.folder, Path("r"))]
    assert weights[0] == weights[1] and straight.result["val_loss"] < straight.metrics[0]["val_loss"]

    more = script("train", *lora(chat_args, "r/final", "max_steps=1", "adapter.rank=2"))
    assert (
        more.metrics[0]["val_loss"] == pytest.approx(straight.result["val_loss"]) and "own rank" in more.err
    )
    config = json.loads((more.folder / "final/adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (16, str(Path("base").resolve()))
    whole = script("train", *chat_args, "model=pretrained", "model.path=r/final", "max_steps=1")
    if kind:
        assert whole.refused("quantized", "adapter=lora")
        again = script("quantize", "model.path=r", f"quant={kind}", *QUICK)
        assert again.code == 0 and "rounds a small update away" in again.err
        assert (
            script(
                "evaluate", "task=generate", "model.path=r", "task.prompts=[a]", "task.max_new_tokens=3"
            ).code
            == 0
        )
    else:
        assert whole.metrics[0]["val_loss"] == pytest.approx(straight.result["val_loss"], rel=1e-4)


def test_wrong_settings_are_named(script, chat_args, trained):
    assert script("train", *chat_args, "adapter=lora").refused("model=pretrained")
    assert script("train", *lora(chat_args, trained("llama"), "adapter.targets=[query]")).refused(
        "adapter.targets"
    )
    assert script("train", *lora(chat_args, trained("llama"), "adapter.rank=0")).refused("adapter.rank")


def test_a_fine_tune_that_cannot_fit_says_what_to_change(script, chat_args, trained, monkeypatch):
    job = [*chat_args, "model=pretrained", f"model.path={trained('llama')}", "max_steps=1"]
    monkeypatch.setattr(hardware, "machine_memory_bytes", lambda: 10**5)
    assert script("train", *job).refused("Training needs about", "adapter=lora")
    monkeypatch.setattr(hardware, "machine_memory_bytes", lambda: 601 * 10**6)
    tight = script("train", *job)
    assert tight.code == 0 and "activation_checkpointing=true" in tight.err


def test_training_from_bf16_saves_bf16_and_keeps_small_updates_on_average(script, text_args, tokenizer):
    save_model(small_model("llama", 320).bfloat16(), tokenizer, "base")
    job = [*text_args, "model=pretrained", "model.path=base", "max_steps=2", "optimizer=adamw", "lr=2e-5"]
    folders = (
        Path("base"),
        *(script("train", *job, *more).folder / "final" for more in ([], ["save_dtype=fp32"])),
    )
    before, rounded, exact = (
        torch.cat([each.flatten() for each in load_file(folder / "model.safetensors").values()])
        for folder in folders
    )
    assert (rounded.dtype, exact.dtype) == (torch.bfloat16, torch.float32)
    update, kept = exact - before, rounded.float() - before
    assert kept @ update / (update @ update) == pytest.approx(1, abs=0.2)
    assert (exact.bfloat16().float() - before) @ update / (
        update @ update
    ) < 0.3  # what the nearest value keeps


def test_the_memory_estimate_follows_the_conversations_and_not_their_limit(script, chat_args, trained):
    job = lora(chat_args, trained("llama"), "max_steps=1")
    short, long = (
        re.search("memory +about.*", script("train", *job, f"seq_len={n}").out)[0] for n in (256, 2048)
    )
    assert short == long
