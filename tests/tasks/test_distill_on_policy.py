"""`task=distill task.on_policy=true`, against TRL's generalized knowledge distillation."""

from pathlib import Path

import pytest
import torch
import transformers

from lmexp import save_model
from lmexp.training.objectives.on_policy import OwnAnswers
from lmexp.training.rollouts import answers_in
from tests.plugins import stop_at_step
from tests.policies import SGD, weights
from tests.samples import SMALL, small_model, write_jsonl


@pytest.fixture
def job(tokenizer):
    chatty = tokenizer.for_chat()
    save_model(small_model("llama", len(chatty)), chatty, "student")
    save_model(small_model("llama", len(chatty), dim=48), chatty, "teacher")
    write_jsonl(Path("prompts.jsonl"), [{"prompt": f"Say {n}" + "!" * (n % 5)} for n in range(80)])
    return [
        *SMALL, "task=distill", "task.on_policy=true", "task.target=teacher", "model=pretrained", "model.path=student",
        "data=chat", "data.path=prompts.jsonl", "task.max_new_tokens=6", "optimizer=adamw", "weight_decay=0",
        "schedule=constant", "lr=1e-2", "max_steps=4", "eval_interval=100",
    ]  # fmt: skip


@pytest.fixture
def batches(monkeypatch):
    made, batch = [], OwnAnswers.batch
    monkeypatch.setattr(OwnAnswers, "batch", lambda *args: made.append(batch(*args)) or made[-1])
    return made


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_the_loss_and_the_gradient_are_trls(job, script, batches):
    from trl.experimental.gkd import GKDTrainer

    run = script("train", *job, *SGD, "lr=0.5", "max_steps=1", "hardware.micro_batch_tokens=40")
    student, teacher, trained = map(
        transformers.AutoModelForCausalLM.from_pretrained, ("student", "teacher", run.folder / "final")
    )
    loss = 0
    for prompt, answer in answers_in(batches[0]):
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        logits = student(ids).logits[:, :-1], teacher(ids).logits[:, :-1]
        loss += GKDTrainer.generalized_jsd_loss(
            *logits, labels[:, 1:], beta=1, num_items_in_batch=batches[0].num_targets
        )
    loss.backward()
    assert run.result["train_loss"] == pytest.approx(loss.item(), rel=1e-5) and loss > 0.1
    for before, after in zip(student.parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close((before - after) / 0.5, before.grad, atol=1e-5, rtol=1e-4)


def test_the_student_comes_closer_and_resumes_exactly(job, script):
    straight = script("train", *job, "max_steps=30")
    assert straight.result["best_val_kl"] < 0.7 * straight.metrics[0]["val_kl"]
    with stop_at_step(7):
        assert script("train", *job, "max_steps=30", folder="r").code == 143
    assert weights(script("train", "resume=r", folder="r")) == weights(straight)


def test_on_text_the_student_continues_the_first_half_of_each_stretch(
    job, script, batches, text_file, tokenizer
):
    run = script(
        "train", *job, "data=text", f"data.path={text_file}", "task.max_new_tokens=100", "max_steps=1"
    )
    exchanges = answers_in(batches[0])
    assert run.code == 0 and sum(len(prompt) for prompt, _ in exchanges) == pytest.approx(
        4 * 64 / 2, abs=len(exchanges)
    )
    assert max(len(prompt) + len(answer) for prompt, answer in exchanges) == 64
    assert all(
        tokenizer.decode(prompt).strip("\ufffd") in text_file.read_text(encoding="utf-8")
        for prompt, _ in exchanges
    )


def test_its_kl_is_not_ranked_against_that_on_given_answers(job, script, chat_file):
    both = script("train", "-m", *job, f"data.path={chat_file}", "max_steps=1", "task.on_policy=true,false")
    assert "mean different things by best_val_kl" in both.err and "there is no winner" in both.out
    assert script("train", *job, "task.label_weight=0.5").refused("task.label_weight")
