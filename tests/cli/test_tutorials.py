"""The two tutorials, as they stand on their pages, at a small size."""

import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from lmexp.tracking import runs
from tests.pages import commands_of, write_files_of
from tests.samples import ROOT, SCALED, SMALL, write_jsonl, write_stories, zipf_texts
from tests.servers import ask_the_next_server

IDEA, PRODUCT = ROOT / "docs/tutorial-idea.md", ROOT / "docs/tutorial-product.md"
OPEN_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEAMS = ("Amber", "Birch", "Cedar", "Dune")


def test_the_diagnostics_show_that_the_idea_bounds_the_attention_logits(script, text_args):
    write_files_of(IDEA)
    look, _ = commands_of(IDEA)
    outcome = script(*look, *text_args, "max_steps=30", "lr=0.1", folder=False)
    assert outcome.code == 0, outcome.err
    largest = {}
    for file in Path("outputs/look").glob("*/metrics.jsonl"):
        last = json.loads(file.read_text().splitlines()[-1])
        is_normed = runs.read_config(file.parent)["model"]["attention"] is not None
        largest[is_normed] = max(block["max_attention_logit"] for block in last["layers"])
    size = runs.read_config(file.parent)["size"]
    bound = (size["dim"] / size["num_heads"]) ** 0.5  # of q·k / sqrt(d), where both have the length sqrt(d)
    assert largest[True] <= 1.001 * bound < largest[False]
    assert 'id="layers"' in Path("outputs/look/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_ideas_ladder_stops_continues_predicts_and_checks_its_prediction(script, monkeypatch):
    monkeypatch.setattr("lmexp.cli.workers.FEWEST_STEPS", 10**6)  # so that all jobs run in this process
    # Runs of a few dozen steps follow a law to about 10%, which is where a real ladder is refused.
    monkeypatch.setattr("lmexp.comparison.scaling.estimate.WORST_ERROR", 0.3)
    write_stories(Path("stories.txt"), zipf_texts(300))
    write_files_of(IDEA)
    _, (_, *words, _) = commands_of(IDEA)
    words += [
        *SCALED,
        "data.path=stories.txt",
        "size.tokens_per_parameter=2",
        "search.max_seeds=2",
        "search.tune=[lr,warmup_ratio]",
    ]
    stopped = script("train", *words, "search.max_runs=3", folder="ladder")
    assert stopped.code == 0 and "It will take about" in stopped.out and "would repeat" in stopped.err
    assert "search.max_runs=null" in stopped.out and not Path("ladder/scaling.json").exists()

    ended = script("train", *words, folder="ladder")
    assert ended.code == 0 and "after 3 run(s)" in ended.out, ended.err
    assert "Continuing from step" in ended.out
    saved = json.loads(Path("ladder/scaling.json").read_text())
    assert (
        set(saved["laws"]) == {"model.attention=null", "model.attention=my_attention.Normed"}
        and len(saved["multipliers"]) == 3
    )
    assert 'id="best_lr"' in Path("ladder/report.html").read_text(encoding="utf-8")
    assert not list(Path("ladder").glob("*/checkpoints/step-*"))

    first = saved["predictions"][0]
    command = shlex.split(first["command"])
    assert script("train", *(word for word in command if "=" in word), folder=False).code == 0
    actual = runs.read_result(Path(command[-1].partition("=")[2]))["val_loss"]
    again = script("train", *words, folder="ladder")
    assert "starts a round" not in again.out and f"It reached {actual:.3f}, so the prediction" in again.out
    checked = json.loads(Path("ladder/scaling.json").read_text())["predictions"][0]
    assert checked["interval"] == first["interval"]
    assert checked["held"] == (first["interval"][0] <= actual <= first["interval"][1])

    refitted = script("evaluate", "task=scaling", "task.runs=ladder").result
    assert refitted["laws"] == saved["laws"] and [each["actual"] for each in refitted["predictions"]] == [
        actual
    ]


def test_a_model_learns_the_teams_and_is_scored_rewarded_quantized_and_called(script, monkeypatch):
    def run(words, *more, folder=False):
        outcome = script(*(word.replace(OPEN_MODEL, "base") for word in words), *more, folder=folder)
        assert outcome.code == 0, outcome.err
        return outcome

    def result_of(name):
        return runs.read_result(Path("outputs", name))

    write_files_of(PRODUCT)
    make_data, tune, score, reward, score_gain, quantize, score_int4, call, serve = commands_of(PRODUCT)
    subprocess.run([sys.executable, *make_data[1:]], check=True)
    # The stand-in can chat and tell the topics apart, as the open model can, but it names the wrong teams.
    tickets = list(csv.DictReader(Path("train.csv").read_text().splitlines()))
    wrong = [each | {"answer": TEAMS[TEAMS.index(each["answer"]) - 1]} for each in tickets]
    write_jsonl(Path("chats.jsonl"), wrong)
    shape = *SMALL, "model=llama", "size.dim=64", "tokenizer.vocab_size=512", "seq_len=128"
    data = "task=sft", "data=chat", "data.path=chats.jsonl", "data.system=Route the ticket."
    run(["train", *shape, *data, "max_steps=200", "lr=3e-3"], folder="base")
    # Only an open model knows the test's other words, so the stand-in is asked about those of training.
    Path("test.csv").write_text(Path("train.csv").read_text())

    assert "⟦" in run(tune, "lr=3e-3", "epochs=20").out
    assert "Confusion" in run(score).out and result_of("wrong")["exact_match"] > 0.5
    run(reward, "max_steps=2")
    run(score_gain)
    assert result_of("gain")["baseline_model"] == "outputs/tuned"
    run(quantize)
    run(score_int4)
    assert result_of("kept")["scored"] == 100
    assert run(score_int4, "task.schema=null", folder=None).result["exact_match"] > 0.5
    run(call)
    assert json.loads(result_of("answer")["generations"][0]["text"]) in TEAMS

    replies = ask_the_next_server(monkeypatch, tickets[0]["question"])
    run(serve, "task.port=0")
    assert len(replies) == 2 and set(replies) <= set(TEAMS)
