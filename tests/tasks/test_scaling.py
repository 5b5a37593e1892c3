"""size=scaled, search=ladder and task=scaling, as a user runs them."""

from pathlib import Path

import pytest

from lmexp.tracking import runs
from lmexp.training.trainer import Trainer
from tests.made_up_laws import exact, size, truth
from tests.samples import SCALED

ASKED = "task.predict=[{parameters: 2e6, tokens: 1e7}, {parameters: 1e6, tokens: 2e7, name: '<b>idea'}]"


@pytest.fixture
def scaled(text_file):
    return [*SCALED, f"data.path={text_file}"]


def table(header="name,seed,parameters,tokens,loss", separator=",", title=""):
    points = {"plain": exact(), "<b>idea": exact(gain=1.5)}
    rows = [[name, point.run[1], *point[:3]] for name in points for point in points[name]]
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    Path("runs.csv").write_text(title + "\n".join(lines).replace(",", separator), encoding="utf-8")
    return "task=scaling", "task.runs=runs.csv"


@pytest.mark.parametrize("model", ["xonelm", "llama", "nanochat"])
def test_one_dial_sets_the_size_and_the_length(model, script, scaled):
    words = [*scaled, f"model={model}", "size=scaled", "size.tokens_per_parameter=0.1", "previews=[]"]
    results = [script("train", *words, f"size.depth={depth}").result for depth in (1, 3)]
    assert results[1]["parameters"] > 5 * results[0]["parameters"]
    for depth, result in zip((1, 3), results, strict=True):
        assert 0 <= result["tokens"] - round(0.1 * result["parameters"]) < 2 * depth * 32


def test_a_table_gives_laws_predictions_and_pictures(script):
    found = script("evaluate", *table(" Name,SEED,Parameters,Tokens,Loss", ";", "\ufeffMy runs\n\n"), ASKED)
    result = found.result
    assert result["laws"]["plain"] == pytest.approx(
        {"E": 1.5, "A": 60, "B": 110, "alpha": 0.3, "beta": 0.3, "holdout_error": 0}, rel=1e-2, abs=1e-4
    )
    expected = [
        ("<b>idea", truth(2e6, 1e7, 1.5)),
        ("plain", truth(2e6, 1e7)),
        ("<b>idea", truth(1e6, 2e7, 1.5)),
    ]
    assert [
        (each["name"], pytest.approx(each["loss"], rel=1e-3)) for each in result["predictions"]
    ] == expected
    assert [each["multiplier"] for each in result["multipliers"]] == pytest.approx([1.5] * 3, rel=1e-2)
    report = (found.folder / "report.html").read_text(encoding="utf-8")
    assert 'id="scaling"' in report and 'id="multipliers"' in report and "<b>idea" not in report
    assert {"scaling.pdf", "multipliers.svg", "laws.tex"} <= {
        file.name for file in found.folder.glob("paper/*")
    }


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("parameters,tokens\n1e6,1e7\n", ["runs.csv", "loss"]),
        ("parameters,tokens,loss\n1e6,1e7,4\n2e6,1e7,3\n4e6,2e7,2\n7e6,4e7,9\n", ["runs.csv", "is the sum"]),
        ("parameters;tokens;loss\n1e6;1e7;3,5\n", ["runs.csv", "line 2", "decimal point"]),
        ("parameters,tokens,loss\n411,1e7,3\n", ["line 2", "411e6"]),
        ("parameters,tokens,loss\n1e6,1e7,nan\n", ["line 2", "positive"]),
        (f"parameters,tokens,loss\n{size(1)},1e7,3\n{size(2)},1e7,2\n", ["2 size(s)"]),
    ],
)
def test_a_bad_table_is_refused(content, words, script):
    Path("runs.csv").write_text(content)
    assert script("evaluate", "task=scaling", "task.runs=runs.csv").refused(*words)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("search.depths=[1,2]", "3 depths"),
        ("search.predict=2", "above"),
        ("max_steps=10", "tokens_per_parameter"),
        ("size.depth=2", "search.depths"),
        ("seed=0,1", "seeds"),
    ],
)
def test_a_ladder_refuses_what_it_sets_itself(word, message, script, scaled):
    assert script("train", "-m", "search=ladder", *scaled, word).refused(message)


def test_a_shorter_run_branches_off_a_longer_one_and_equals_a_straight_one(script, scaled, monkeypatch):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: steps.append(given[1]) or step(*given))
    words = [*scaled, "size=scaled", "size.depth=1", "warmup_ratio=0", "min_warmup_steps=2", "previews=[]"]
    words += ["eval_interval=20", "save_interval=4", "keep_checkpoints=5"]
    sweep = script("train", "-m", *words, "max_steps=20,10", "lr=0.01,0.02")
    assert len(steps) == 2 * 20 + 2 * (10 - 8)
    straight = script("train", *words, "max_steps=10", "lr=0.02")
    [branch] = sweep.folder.glob("*lr=0.02*max_steps=10*")
    for name in "best", "final":
        weights = [(folder / name / "model.safetensors").read_bytes() for folder in (branch, straight.folder)]
        assert weights[0] == weights[1]
    keys = "val_loss", "best_val_loss", "tokens", "flops"
    assert [runs.read_result(branch)[key] for key in keys] == [straight.result[key] for key in keys]
