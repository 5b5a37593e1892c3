"""docs/tutorial.md, as it stands on the page, with a small model in place of the one from the Hub."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pages import commands_of, write_files_of
from tests.samples import ROOT, SMALL, write_jsonl
from tests.servers import ask_the_next_server

PAGE = ROOT / "docs/tutorial.md"
OPEN_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEAMS = ("Amber", "Birch", "Cedar", "Dune")


@pytest.fixture
def commands():
    assert len(write_files_of(PAGE)) == 3
    return commands_of(PAGE)


def test_the_optimizer_is_tuned_and_gets_a_verdict(commands, script, text_args):
    smaller = *text_args, "size.num_layers=1", "max_steps=4", "search.max_seeds=3", "search.tune=[lr]"
    outcome = script(*commands[0], *smaller, folder=False)
    assert outcome.code == 0, outcome.err
    verdict = json.loads(Path("outputs/contest/verdict.json").read_text())
    assert verdict["finished"] and len(verdict["verdicts"]) == 3
    assert "optimizer=lion" in [entrant["name"] for entrant in verdict["entrants"]]
    assert all(entrant["settings_tried"] >= 3 for entrant in verdict["entrants"])
    assert Path("outputs/contest/paper/leads.svg").exists() and Path("outputs/contest/report.html").exists()


def test_a_model_learns_the_teams_and_is_measured_quantized_and_served(commands, script, monkeypatch):
    def run(words, *more, folder=False):
        outcome = script(*(word.replace(OPEN_MODEL, "base") for word in words), *more, folder=folder)
        assert outcome.code == 0, outcome.err
        return outcome

    _, make_data, tune, against_base, quantize, against_float, serve = commands
    subprocess.run([sys.executable, *make_data[1:]], check=True)
    shape = *SMALL, "model=llama", "size.dim=64", "tokenizer.vocab_size=512", "seq_len=128"
    # The stand-in can chat and tell the topics apart, as the open model can, but it names the wrong teams.
    tickets = list(map(json.loads, Path("tickets.jsonl").read_text().splitlines()))
    chats = [each | {"answer": TEAMS[TEAMS.index(each["answer"]) - 1]} for each in tickets]
    write_jsonl(Path("chats.jsonl"), chats)
    run(
        [
            "train",
            *shape,
            "task=sft",
            "data=chat",
            "data.path=chats.jsonl",
            "max_steps=200",
            "lr=3e-3",
            "data.system=Route the ticket.",
        ],
        folder="base",
    )

    run(tune, "lr=3e-3", "epochs=10")
    unseen = run(against_base, folder=None).result["benchmarks"]["routing"]
    assert unseen["questions"] == 100 and unseen["in_training"] == 0

    # Only an open model knows the test's other words, so the stand-in is asked about those of training.
    write_jsonl(Path("routing.jsonl"), [each | {"choices": TEAMS} for each in tickets[:40]])
    assert run(against_base, folder=None).result["benchmarks"]["routing"]["difference"]["interval"][0] > 0
    run(quantize)
    assert run(against_float, folder=None).result["mean_accuracy"] > 0.5

    replies = ask_the_next_server(monkeypatch, tickets[0]["question"])
    run(serve, "task.port=0")
    assert len(replies) == 2 and set(replies) <= set(TEAMS)
