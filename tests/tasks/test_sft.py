import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.samples import SMALL, conversations, write_jsonl


def test_offline_sweep_and_neftune_in_training_only(script):
    sweep = script(
        "train",
        "-m",
        *SMALL,
        "task=sft",
        "neftune_alpha=0,5",
        "max_steps=2",
        "data.max_documents=200",
        "seq_len=256",
    )
    assert sweep.code == 0 and "from random weights" in sweep.out
    plain, noisy = (
        [json.loads(line) for line in file.read_text().splitlines()]
        for file in sorted(sweep.folder.glob("*/metrics.jsonl"))
    )
    assert plain[0] == noisy[0] and plain[1]["train_loss"] != noisy[1]["train_loss"]


@pytest.mark.parametrize("model", ["xonelm", "llama"])
def test_a_model_pretrained_here_learns_to_answer_and_stop(model, script, trained, chat_file):
    Path("my_scorers.py").write_text(
        "def at(prediction, reference, prompt):\n    return prediction[:2] == reference[:2]\n"
    )
    job = [
        "task=sft",
        "model=pretrained",
        f"model.path={trained(model)}",
        "data=chat",
        f"data.path={chat_file}",
    ]
    options = [
        "data.val_fraction=0.1",
        "lr=1e-2",
        "epochs=8",
        "neftune_alpha=1",
        "score_samples=12",
        "scorers=[my_scorers.at]",
    ]
    tuned = script("train", *job, *options, "hardware=cpu", folder="tuned")
    result, first = tuned.result, tuned.metrics[0]["domain_loss"]
    assert result["step"] == 8 * 14 and "random weights" not in tuned.out
    assert all(result["domain_loss"][domain] < first[domain] / 3 for domain in ("what", "where"))
    assert result["stop_rate"] == result["at"] == 1 and result["rouge_l"] > 0.3
    previews = json.loads(Path("tuned/previews.json").read_text())
    assert {row["label"] for row in previews} == {"what", "where"}
    assert all(json.dumps(row["prompt"]) in Path(chat_file).read_text() for row in previews)

    scored = script("evaluate", "task=score", "model.path=tuned")
    assert all(
        scored.result[key] == result[key] for key in ("exact_match", "rouge_l", "mean_length", "repetition")
    )
    predictions = [
        json.loads(line) for line in (scored.folder / "predictions.jsonl").read_text().splitlines()
    ]
    assert len(predictions) == 12 and {row["reference"] for row in predictions} <= {
        row["answer"] for row in conversations(120)
    }
    assert script("evaluate", "model.path=tuned").result["loss"] == result["best_val_loss"]
    assert script("evaluate", "model.path=tuned", f"data.path={chat_file}").result["tokens"] > 120 * 4

    question = "Where is cat 3?"
    chat = [
        "task=generate",
        "model.path=tuned",
        "task.chat=true",
        "task.temperature=0",
        f'task.prompts=["{question}"]',
    ]
    [ours] = script("evaluate", *chat).result["generations"]
    assert ours["finish_reason"] == "stop"
    if model == "llama":
        tokenizer = AutoTokenizer.from_pretrained("tuned/best")
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        theirs = AutoModelForCausalLM.from_pretrained("tuned/best").generate(**prompt, max_new_tokens=30)
        assert theirs[0, prompt["input_ids"].shape[1] :].tolist() == ours["token_ids"]
        assert tokenizer.decode(ours["token_ids"][-1]) == "<|endofturn|>"


def test_prepare_reports_and_its_store_trains_the_same(script, chat_args):
    odd = [
        {"question": "long " * 99, "answer": "a"},
        {"question": "q", "answer": "long " * 99},
        {"question": "q", "answer": ""},
    ]
    write_jsonl(Path("train.jsonl"), conversations(20) + odd)
    write_jsonl(Path("val.jsonl"), conversations(4, seed=1))
    data = ["data.path=train.jsonl", "data.val_path=val.jsonl"]
    prepared = script("train", *chat_args, *data, "task=prepare")
    result = prepared.result
    assert (result["documents"], result["dropped"], result["truncated"]) == (21, 2, 1)
    assert 0 < result["supervised_tokens"] < result["tokens"]
    assert (
        "line 21" in prepared.out and "line 23" in prepared.out and prepared.out.count("<|endofturn|>⟧") >= 2
    )

    from_files = script("train", *chat_args, *data, "max_steps=3")
    from_store = script(
        "train", *SMALL, "task=sft", "data=tokens", f"data.path={result['store']}", "max_steps=3"
    )
    assert from_store.result["domain_loss"] == from_files.result["domain_loss"]


def test_no_supervised_token_at_all_is_an_error(script, chat_args):
    assert script("train", *chat_args, "seq_len=4").refused("no supervised token", "seq_len=4")
