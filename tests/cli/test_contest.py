"""Real contests, from the command line."""

import json
from pathlib import Path

import pytest

from lmexp.training.trainer import Trainer
from tests.outcomes import follow
from tests.reports import Report
from tests.samples import ROOT

# A task without training, so that a contest takes seconds. Its points are highest at lr = 8e-3 × skill.
GAME = """
import math, random, signal
from lmexp import Metric
from lmexp.tasks import Task

played = []

class Game(Task):
    script, needs_model = "train", False
    headline = Metric("points", higher_is_better=True)

    def __init__(self, skill=1, boost=1, stop_at=0):
        self.skill, self.boost, self.stop_at = skill, boost, stop_at

    def run(self, job):
        lr, seed = job.settings.lr, job.settings.seed
        played.append((self.skill, self.boost, lr, seed))
        if len(played) == self.stop_at:
            signal.raise_signal(signal.SIGTERM)
        if not self.skill:
            raise RuntimeError("no skill")
        noise = random.Random(f"{self.skill} {seed}").gauss(0, 0.01)
        return {"points": self.skill * self.boost - math.log2(lr / 8e-3 / self.skill) ** 2 + noise}
"""
SLOW_ADAMW = """
import torch

class SlowAdamW(torch.optim.AdamW):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, lr, betas=(0.9, 0.95), weight_decay=weight_decay)

    def step(self):
        for group in self.param_groups:
            group["lr"] /= 30  # the schedule sets it anew before each step
        super().step()
"""


def verdict_of(outcome):
    return json.loads((outcome.folder / "verdict.json").read_text())


def outcomes(result):
    return {(each["ahead"], each["behind"]): each["outcome"] for each in result["verdicts"]}


@pytest.fixture
def game(script):
    Path("my_game.py").write_text(GAME)
    Path("own/task").mkdir(parents=True)
    Path("own/task/game.yaml").write_text(
        "{name: game, _target_: my_game.Game, skill: 1, boost: 1, stop_at: 0}"
    )
    words = ["--config-dir=own", "-m", "search=contest", "task=game", "search.tune=[lr]"]
    return lambda *more, folder="contest": script("train", *words, *more, folder=folder)


def played():
    import my_game

    return my_game.played


def test_a_stopped_contest_continues_and_a_finished_one_runs_nothing(game, script):
    stopped = game("task.skill=1,2", "task.stop_at=7")
    assert stopped.code == 143 and "Still open: task.skill=2 is still being tuned" in stopped.out
    assert not verdict_of(stopped)["finished"]
    ended = follow(script, stopped, "continue")
    assert ended.code == 0 and len(played()) == len(set(played())) + 1, ended.err
    assert "task.skill=2 is better than task.skill=1, by 0.99" in ended.out

    result, count = verdict_of(stopped), len(played())
    first, second = result["entrants"]
    assert (first["name"], first["tuned"], second["tuned"]) == ("task.skill=2", {"lr": 0.012}, {"lr": 0.006})
    assert (first["tuning_seeds"], first["seeds"]) == ([0], [1, 2, 3]) and first["mean"] > second["mean"]
    assert outcomes(result) == {("task.skill=2", "task.skill=1"): "better"} and result["finished"]
    assert "is better than" in Report(stopped.folder).text and "leads" in Report(stopped.folder).charts
    assert {"leads.pdf", "verdicts.tex", "entrants.csv"} <= {
        each.name for each in Path("contest/paper").iterdir()
    }

    again = game("task.skill=1,2", "task.stop_at=7")
    assert again.code == 0 and len(played()) == count and verdict_of(again) == result


def test_a_budget_is_kept_and_what_is_open_is_said(game, script):
    first = game("task.skill=1,2", "search.max_runs=9")
    assert first.code == 0 and len(played()) == 9 and "awaits the look at 3 seeds" in first.out
    assert set(outcomes(verdict_of(first)).values()) == {"undecided"}
    assert game("task.skill=1,2", "search.max_runs=9").code == 0 and len(played()) == 9
    assert "is better" in follow(script, first, "continue without a budget").out
    assert len(played()) == len(set(played()))


def test_with_nothing_to_tune_only_fresh_seeds_run(game):
    outcome = game("task.skill=1,2", "search.tune=[]")
    assert sorted(seed for *_, seed in played()) == [1, 1, 2, 2, 3, 3] and verdict_of(outcome)["finished"]


def test_across_shows_that_a_lead_grows(game):
    outcome = game("task.skill=1,2", "task.boost=1,3", "search.across=task.boost", "search.tune=[]")
    result = verdict_of(outcome)
    assert [stage["name"] for stage in result["across"]] == ["task.boost=1", "task.boost=3"]
    assert result["trends"][0]["change"] == pytest.approx(-2) and "shrinks" in outcome.out


def test_an_entrant_that_crashes_is_not_judged(game):
    outcome = game("task.skill=0,1,2", "search.tune=[]")
    found = outcomes(verdict_of(outcome))
    assert outcome.code == 1 and "task.skill=0 crashed with seed 1" in outcome.out
    assert [pair for pair in found if found[pair] == "better"] == [("task.skill=1", "task.skill=2")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["task.skill=1"], "two entrants"),
        (["task.skill=1,2", "seed=0,1"], "chooses its seeds"),
        (["task.skill=1,2", "search.tune=[lrr]"], "search.tune: lrr"),
        (["task.skill=1,2", "search.tune=[dropout]"], "positive value"),
        (["task.skill=1,2", "search.across=size"], "size=a,b"),
        (["task.skill=1,2", "search.max_seeds=2"], "search.max_seeds"),
    ],
)
def test_bad_contests_are_refused_before_any_run(words, message, game):
    outcome = game(*words)
    assert outcome.refused(message) and not outcome.folder.exists()


def test_a_sweep_tells_a_divergence_from_a_crash(script, quick, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda self, n, lr: 1 / 0 if self.settings.lr == 1 else step(self, n, lr)
    )
    sweep = script("train", "-m", *quick, "lr=0.01,1,1e30", "max_steps=25")
    results = {file.parent.name: json.loads(file.read_text()) for file in sweep.folder.glob("*/result.json")}
    assert [name.split(",")[0] for name in results if results[name].get("diverged")] == ["lr=1e+30"]
    assert "failed: ZeroDivisionError" in sweep.out and len(results) == 3


@pytest.mark.slow
def test_a_rescaled_adamw_ties_with_adamw_and_both_beat_sgd(script, quick, monkeypatch):
    Path("my_optimizer.py").write_text(SLOW_ADAMW)
    Path("own/optimizer").mkdir(parents=True)
    for name, target in ("slow", "my_optimizer.SlowAdamW"), ("sgd", "torch.optim.SGD"):
        node = {"_target_": target, "_partial_": True, "lr": "${lr}", "weight_decay": 0.0}
        Path(f"own/optimizer/{name}.yaml").write_text(json.dumps(node))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    job = [word for word in quick if not word.startswith(("optimizer", "max_steps", "eval_interval"))]
    job += ["max_steps=30", "eval_interval=30", "weight_decay=0", "size.num_layers=1"]
    outcome = script("train", "--config-dir=own", "-m", "search=contest", "optimizer=adamw,slow,sgd", *job)
    result = verdict_of(outcome)
    assert outcome.code == 0 and not result["warnings"], outcome.err
    better = {pair for pair, said in outcomes(result).items() if said == "better"}
    assert better == {("optimizer=adamw", "optimizer=sgd"), ("optimizer=slow", "optimizer=sgd")}
    rates = {each["name"]: each["tuned"]["lr"] for each in result["entrants"]}
    assert 30 / 4 < rates["optimizer=slow"] / rates["optimizer=adamw"] < 30 * 4
