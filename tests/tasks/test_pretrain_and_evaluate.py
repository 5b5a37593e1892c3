import builtins
import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lmexp import InferenceEngine, load_model, load_tokenizer
from tests.samples import SMALL, stories, write_jsonl, write_stories


@pytest.mark.parametrize("model", ["xonelm", "llama"])
def test_pretraining_learns_and_reports(model, trained):
    result = json.loads((trained(model) / "result.json").read_text())
    first = json.loads((trained(model) / "metrics.jsonl").read_text().splitlines()[0])
    assert first["step"] == 0 and first["val_loss"] == pytest.approx(math.log(320), abs=0.1)
    assert result["status"] == "finished" and result["task"] == "pretrain" and result["best_val_loss"] < 2.5
    assert result["parameters"] == load_model(trained(model)).num_parameters()
    assert {
        "step",
        "train_loss",
        "val_bits_per_byte",
        "domain_loss",
        "tokens",
        "tokens_per_second",
        "peak_memory_bytes",
        "versions",
        "git_commit",
    } <= result.keys()


def test_bare_evaluate_reproduces_the_newest_training(script):
    assert script("evaluate", folder=False).refused("no training run")
    job = [*SMALL, "data.max_documents=40", "max_steps=4", "eval_max_tokens=500"]
    script("train", *job, folder=False)
    [run] = Path("outputs").iterdir()
    outcome = script("evaluate")
    assert run.name in outcome.out and outcome.result["tokens"] <= 500
    assert outcome.result["loss"] == json.loads((run / "result.json").read_text())["best_val_loss"]

    script("train", "-m", *job, "lr=1e-2,1e-5", folder=False)
    best = min(
        json.loads(file.read_text())["best_val_loss"]
        for file in Path("outputs").glob("*sweep*/*/result.json")
    )
    assert script("evaluate").result["loss"] == best


@pytest.mark.parametrize(
    "arguments", [["data.path=new.txt"], ["data.path=new.jsonl"], ["data=text", "data.path=new.txt"]]
)
def test_loss_of_a_named_file_covers_all_of_it(arguments, script, trained):
    texts, model, tokenizer = (
        stories(3, seed=5),
        load_model(trained("xonelm")),
        load_tokenizer(trained("xonelm")),
    )
    write_stories(Path("new.txt"), texts)
    write_jsonl(Path("new.jsonl"), [{"text": text} for text in texts])
    rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.end_id]]) for text in texts]
    nats = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    result = script("evaluate", f"model.path={trained('xonelm')}", "seq_len=512", *arguments).result
    assert result["loss"] * result["tokens"] == pytest.approx(nats, rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(
        nats / math.log(2) / len("".join(texts).encode()), rel=1e-5
    )


def test_a_runs_config_cannot_name_code_to_run(script, trained):
    shutil.copytree(trained("llama"), "theirs")
    config = yaml.safe_load(Path("theirs/config.yaml").read_text()) | {
        "data": {"_target_": "os.mkdir", "path": "made"}
    }
    Path("theirs/config.yaml").write_text(yaml.safe_dump(config))
    assert script("evaluate", "model.path=theirs").refused("os.mkdir") and not Path("made").exists()


@pytest.mark.parametrize("prompts", ['["Story 1.","The [b]fox"]', "prompts.txt", "prompts.csv"])
def test_generate(prompts, script, trained):
    Path("prompts.txt").write_bytes("Story 1.\r\n\r\nThe [b]fox\r\n".encode("utf-16"))
    Path("prompts.csv").write_text("id;Prompt\n1;Story 1.\n2;The [b]fox\n")
    run = trained("llama")
    outcome = script(
        "evaluate", "task=generate", f"model.path={run}", f"task.prompts={prompts}", "task.max_new_tokens=12"
    )
    expected = InferenceEngine(load_model(run), load_tokenizer(run)).generate(
        ["Story 1.", "The [b]fox"], 12, seed=0
    )
    generations = outcome.result["generations"]
    assert [row["text"] for row in generations] == expected and outcome.result["tokens_per_second"] > 0
    assert all(row["prompt"] + row["text"] in outcome.out and row["finish_reason"] for row in generations)


def test_generate_mistakes(script, trained):
    job = ["task=generate", f"model.path={trained('llama')}"]
    assert script("evaluate", *job, "task.prompts=Once").refused("no file Once", '["')
    assert script("evaluate", *job, f"task.prompts=[{'z' * 99}]").refused("100 tokens", "64")
    assert script("evaluate", *job, "task.chat=true").refused("no chat template")
    assert script("evaluate", *job, "task.temperature=-1").refused("temperature")


def test_interactive_session(script, trained, monkeypatch):
    typed = iter(["The cat", "z" * 99, "", "The dog"])

    def ask(prompt):
        for line in typed:
            return line
        raise EOFError

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(builtins, "input", ask)
    outcome = script("evaluate", "task=generate", f"model.path={trained('llama')}")
    assert [row["prompt"] for row in outcome.result["generations"]] == [
        "The cat",
        "The dog",
    ] and "Shorten" in outcome.err


def test_chat_commands(script, chat_args, monkeypatch):
    model = script("train", *chat_args, "max_steps=2").folder
    typed, prompts = iter(["/help", "Hi", "Again", "/RESET", "Hi", "/exit", "never read"]), []
    decode = InferenceEngine.decode

    def spy(engine, requests):
        prompts.extend(list(request.prompt) for request in requests)
        return decode(engine, requests)

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(builtins, "input", lambda _: next(typed))
    monkeypatch.setattr(InferenceEngine, "decode", spy)
    outcome = script(
        "evaluate", "task=generate", f"model.path={model}", "task.chat=true", "task.max_new_tokens=4"
    )
    assert [row["prompt"] for row in outcome.result["generations"]] == ["Hi", "Again", "Hi"]
    first, second, after_reset = prompts[-3:]
    assert second[: len(first)] == first == after_reset and len(second) > len(first)
    assert "/reset" in outcome.out and next(typed) == "never read"


@pytest.mark.slow
def test_instruct_model_answers_and_stops(script):
    question = 'task.prompts=["What is the capital of France?"]'
    model = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"
    [answer] = script(
        "evaluate", "task=generate", model, question, "task.chat=true", "task.temperature=0"
    ).result["generations"]
    assert "Paris" in answer["text"] and answer["finish_reason"] == "stop"


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_init_weights(script, trained, text_args):
    run = trained("xonelm")
    torch.save(
        {f"module._orig_mod.{name}": value for name, value in load_model(run).state_dict().items()}, "w.pt"
    )
    job = [*text_args, "max_steps=1", f"tokenizer.path={run}/best/tokenizer.json", "init_weights=w.pt"]
    assert (
        script("train", *job).metrics[0]["val_loss"]
        == json.loads((run / "result.json").read_text())["best_val_loss"]
    )
    assert script("train", *job, "size.dim=64").refused("w.pt", "shape")
    torch.save({"weight": Payload()}, "w.pt")
    assert script("train", *job).refused("not a plain state dict") and not Path("ran").exists()
