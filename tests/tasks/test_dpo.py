"""`task=dpo`, against TRL."""

import math
from pathlib import Path

import pytest
import torch

from lmexp import load_model, save_model
from lmexp.data import PreferenceData
from lmexp.data.batch import Batch
from lmexp.data.sampler import evaluation_spans
from tests.plugins import stop_at_step
from tests.policies import TEMPLATE
from tests.samples import SMALL, preferences, small_model, write_jsonl

# It writes nothing after the end of a turn, which TRL would score and lmexp does not.


@pytest.fixture
def job(tokenizer):
    chatty = tokenizer.with_template(TEMPLATE)
    save_model(small_model("llama", len(chatty)), chatty, "base")
    write_jsonl(Path("train.jsonl"), preferences(8))
    write_jsonl(Path("val.jsonl"), preferences(8, seed=1))
    data = ["data.path=train.jsonl", "data.val_path=val.jsonl", "batch_size=8"]
    steps = [
        "max_steps=6",
        "eval_interval=3",
        "log_interval=1",
        "lr=1e-3",
        "schedule=constant",
        "optimizer=adamw",
    ]
    return [*SMALL, "task=dpo", "model=pretrained", "model.path=base", *data, *steps]


def trl_losses():
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": row[key]}] for key in row} for row in preferences(8)]
    config = DPOConfig(
        "trl", per_device_train_batch_size=8, max_steps=6, learning_rate=1e-3, lr_scheduler_type="constant",
        adam_beta2=0.95, logging_steps=1, bf16=False, use_cpu=True, gradient_checkpointing=False, save_strategy="no",
        report_to="none", disable_tqdm=True,
    )  # fmt: skip
    trainer = DPOTrainer("base", args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    return [(row["loss"], row["rewards/margins"]) for row in trainer.state.log_history if "loss" in row]


def test_the_losses_are_trls_also_across_a_resume(job, script, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with stop_at_step(4):
        assert script("train", *job, "hardware.micro_batch_tokens=100", folder="r").code == 143
    Path("r/reference.json").unlink()  # so it is made again, and must not be the trained model's
    run = script("train", "resume=r", folder="r")
    start, *steps = run.metrics
    assert (start["val_loss"], start["val_accuracy"]) == (pytest.approx(math.log(2), abs=1e-5), 0.5)
    assert steps[0]["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
    for row, expected in zip(steps, trl_losses(), strict=True):
        assert (row["train_loss"], row["train_margin"]) == pytest.approx(expected, abs=1e-3)
    assert run.result["val_loss"] < 0.6 and run.result["val_accuracy"] > 0.7 and run.result["val_margin"] > 0

    chosen = script("evaluate", "model.path=r/final").result
    assert chosen["perplexity"] == pytest.approx(run.result["val_perplexity"], rel=1e-4)


def test_an_adapter_starts_at_ln_2_from_another_adapter_and_resumes_exactly(job, script):
    first = script("train", *job, "adapter=lora")
    job = [*job, "adapter=lora", f"model.path={first.folder}", "batch_size=2", "max_steps=3"]
    straight = script("train", *job)
    assert straight.metrics[1]["train_loss"] == pytest.approx(math.log(2), abs=1e-5)
    with stop_at_step(2):
        script("train", *job, folder="r")
    assert script("train", "resume=r", folder="r").result["val_loss"] == straight.result["val_loss"]
    assert script("train", "resume=r", "max_steps=5", folder="r").result["step"] == 5


def test_a_pairs_common_start_is_computed_once_and_changes_nothing(job, tokenizer):
    source = PreferenceData("train.jsonl")
    source.use_pairs()
    split = source.prepare(tokenizer.with_template(TEMPLATE), 64).train
    batch = Batch.from_spans(split, evaluation_spans(split, 64))
    model, rows = load_model("base"), []
    model.blocks[0].mlp.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    apart = model.hidden_states(Batch(batch.tokens, batch.lengths))
    torch.testing.assert_close(model.hidden_states(batch), apart, atol=1e-4, rtol=1e-4)
    assert rows[1] == rows[0] - sum(batch.shared) < 0.7 * rows[0]


def test_data_without_pairs_is_refused(job, script, chat_file):
    assert script("train", *job, "data=chat", f"data.path={chat_file}").refused("data=preferences")
    assert script("train", *job, f"data.path={chat_file}", "data.val_path=null").refused(
        "chosen and a rejected"
    )


def test_prepare_shows_both_answers_of_a_pair(job, script):
    outcome = script("train", *job, "task=prepare", "data=preferences", "task.examples=8")
    assert outcome.result["documents"] == 16 and "only the chosen" not in outcome.err
    assert all(f"⟦{row[side]}" in outcome.out for row in preferences(8) for side in ("chosen", "rejected"))
