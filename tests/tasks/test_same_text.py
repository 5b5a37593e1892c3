"""Runs with different tokenizers are trained and judged on the same bytes."""

import json
from pathlib import Path

import pytest

import lmexp
from lmexp.data import TextData
from lmexp.data.sampler import training_sampler
from tests.samples import stories, write_stories

VOCABULARIES = "tokenizer.vocab_size=270,400"


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("lmexp.comparison.report._image", lambda figure: "")
    monkeypatch.setattr("lmexp.comparison.report.write_paper", lambda *_: None)


@pytest.fixture
def words(quick):
    return [word for word in quick if not word.startswith(("max_steps", "tokenizer."))]


def bits_per_byte(run, *more):
    return lmexp.evaluate("hardware=cpu", "eval_max_tokens=null", *more, model={"path": str(run)})[
        "bits_per_byte"
    ]


def test_a_sample_that_each_tokenizer_cuts_elsewhere_is_measured_again(words, script):
    sampled = [*words, "max_steps=6", "eval_max_tokens=150", "data.val_fraction=0.3"]
    sweep = script("train", "-m", *sampled, VOCABULARIES)
    assert "measured again on one text" in sweep.err and "different amounts of text" in sweep.err
    compared = script("evaluate", "task=compare", f"task.runs={sweep.folder}").result
    for group in compared["groups"]:
        [run] = group["runs"]
        own = json.loads(Path(run, "result.json").read_text())["best_val_bits_per_byte"]
        assert (
            group["mean"] == pytest.approx(bits_per_byte(run), abs=1e-5) and abs(group["mean"] - own) > 1e-3
        )
    with pytest.raises(lmexp.UserError, match="different samples"):
        lmexp.load_model(sweep.folder)

    contest = script(
        "train", "-m", *sampled, VOCABULARIES, "search=contest", "search.tune=[]", "search.max_seeds=3"
    )
    first = json.loads((contest.folder / "verdict.json").read_text())["entrants"][0]
    whole = [bits_per_byte(contest.folder / name) for name in first["runs"]]
    assert first["mean"] == pytest.approx(sum(whole) / 3, abs=1e-5)


def test_without_their_data_such_runs_get_no_winner(words, script, text_file):
    Path("own.txt").write_text(text_file.read_text())
    sweep = script(
        "train", "-m", *words, "data.path=own.txt", "max_steps=2", "eval_max_tokens=60", VOCABULARIES
    )
    Path("own.txt").unlink()
    compared = script("evaluate", "task=compare", f"task.runs={sweep.folder}")
    assert compared.result["winner"] is None and "different samples" in compared.err


def test_a_large_validation_split_is_thinned_alike_for_each_tokenizer(words, script, monkeypatch):
    read, evaluate_loss = [], lmexp.tasks.same_text.evaluate_loss

    def recording(model, validation):
        tokens = validation.corpus.val.tokens[validation.spans.positions() + 1]
        read.append(validation.tokenizer.decode(tokens.tolist()))
        return evaluate_loss(model, validation)

    monkeypatch.setattr("lmexp.tasks.same_text.MOST_BYTES", 2000)
    monkeypatch.setattr("lmexp.tasks.same_text.evaluate_loss", recording)
    script("train", "-m", *words, "max_steps=1", "eval_max_tokens=150", "data.val_fraction=0.4", VOCABULARIES)
    assert len(read) == 2 and read[0] == read[1] and 500 < len(read[0]) < 3000


def test_max_bytes_gives_the_same_text(words, script, text_file):
    source, seen = TextData(str(text_file)), []
    for size in 270, 400:
        tokenizer = source.tokenizer(size)
        sampler = training_sampler(source.prepare(tokenizer, 16), "text", 2, 16, seed=3)
        steps = sampler.steps_for_bytes(5000, tokenizer.token_bytes)
        targets = [sampler.batch(step + 1).targets.tolist() for step in range(steps)]
        texts = [
            tokenizer.decode([token for each in part for token in each]) for part in (targets[:-1], targets)
        ]
        assert len(texts[0].encode()) < 5000 <= len(texts[1].encode())
        seen.append(texts[1].encode()[:5000])
    assert seen[0] == seen[1]
    sweep = script("train", "-m", *words, "max_bytes=6000", VOCABULARIES)
    results = [json.loads(file.read_text()) for file in sweep.folder.glob("*/result.json")]
    assert "max_bytes= gives" not in sweep.err and "different numbers" not in sweep.err
    assert results[0]["step"] != results[1]["step"] and all(
        5980 < each["text_bytes"] < 7200 for each in results
    )


def test_compare_ranks_by_the_whole_of_one_file(script, trained, quick):
    write_stories(Path("held_out.txt"), stories(15, seed=9))
    other = script(
        "train", *quick, "tokenizer.vocab_size=280", "data.max_documents=40", "eval_max_tokens=50"
    ).folder
    runs = [other, trained("llama")]
    compared = script(
        "evaluate", "task=compare", f"task.runs=[{other},{runs[1]}]", "data.path=held_out.txt"
    ).result
    expected = [bits_per_byte(run, "data.path=held_out.txt") for run in reversed(runs)]
    assert [group["mean"] for group in compared["groups"]] == pytest.approx(expected, abs=1e-5)
    assert (compared["metric"], compared["winner"]) == ("bits_per_byte", str(runs[1]))
    assert script("evaluate", "task=compare", f"task.runs={other}", "data.path=gone.txt").refused("gone.txt")
