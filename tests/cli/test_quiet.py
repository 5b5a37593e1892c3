"""What a run, a sweep and a contest print, and what their report opens with."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

from lmexp.tracking.console import cell
from lmexp.training import display
from tests.outcomes import follow
from tests.reports import Report
from tests.samples import conversations, write_jsonl


def test_a_short_fine_tune_previews_once_and_a_long_one_as_it_goes(script, chat_args, trained, monkeypatch):
    words = [
        *chat_args,
        "model=pretrained",
        f"model.path={trained('llama')}",
        "max_steps=5",
        "log_interval=1",
    ]
    words += ["previews=[{prompt: Hello there, length: 2}]"]
    short = script("train", *words)
    assert short.out.count("Hello there") == 1 and short.out.count(" left\n") == 1
    monkeypatch.setattr(display, "PREVIEW_SECONDS", 0)
    assert script("train", *words).out.count("Hello there") == 6  # at steps 0 to 4, and in the summary


def test_a_sweeps_job_prints_one_line_and_what_changes_the_result_is_said_once(script, chat_args):
    rows = [*conversations(30), {"prompt": "No answer", "completion": "", "mood": "calm"}]
    write_jsonl(Path("c.jsonl"), rows)
    outcome = script("train", "-m", *chat_args, "data.path=c.jsonl", "max_steps=2", "+mine=1", "seed=0,1,2")
    lines = outcome.out.partition("Ranked by")[0].strip().splitlines()
    assert [line.split()[0] for line in lines] == ["Left", "Fine-tuning", *["best_val_loss"] * 3]
    assert outcome.err.count("does not read mine") == 1


def test_a_contests_report_counts_all_runs_and_says_how_to_settle_a_pair(script, quick):
    contest = "-m", "search=contest", "search.tune=[lr]", "search.max_seeds=3", "search.margin=0"
    outcome = script("train", *contest, *quick, "size.num_layers=1", "dropout=0,0.01", "model.mlp=relu2")
    runs = len(list(outcome.folder.glob("*/result.json")))
    assert len(outcome.out.splitlines()) < 3 * runs + 30
    report = Report(outcome.folder)
    assert (
        f"{runs} runs: {runs - 6} tuned the entrants, and 6 on fresh seeds judge them, by best_val_loss "
        "(lower is better). All intervals hold together with 95% confidence."
    ) in report.text
    assert "hold a new contest with seed=4 search.max_seeds=9" in report.text
    assert "Tuning, on one seed" in report.text and "Against each swept key" not in report.text
    assert "lr" in report.charts["keys"] and "dropout" not in report.charts["keys"]

    # A phone gets charts that it can show at their own size.
    pictures = [base64.b64decode(source.partition(",")[2]) for source in report.sources]
    widths = [ElementTree.fromstring(picture).get("width") for picture in pictures]
    assert widths == ["288pt", "792pt"] * len(report.charts)

    longer = follow(script, outcome, "settle what is undecided", "search.max_runs=1")
    assert longer.code == 0 and list(Path(f"{outcome.folder}-longer").glob("*seed=4*"))


def test_a_huge_number_gets_an_exponent():
    assert [cell(3.1745e22), cell(12345.6), cell(float("inf"))] == ["3.17e+22", "12,346", "inf"]


def test_a_size_that_the_model_ignores_is_named(script, text_args, trained):
    def ignored(*words):
        outcome = script("train", *text_args, "max_steps=1", *words)
        assert outcome.code == 0
        return set(re.findall(r"Warning: size\.(\w+) is not used", outcome.err))

    assert ignored("model=xonelm") == set()
    assert ignored("model=llama") == {"kv_latent_dim", "hub_size", "chunk_size"}
    assert {"dim", "num_layers"} < ignored("model=pretrained", f"model.path={trained('llama')}")
