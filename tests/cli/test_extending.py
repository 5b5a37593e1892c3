"""docs/extending.md, as it stands on the page."""

import json
import re
import signal
from pathlib import Path

import pytest
import torch

from lmexp import load_model, load_tokenizer
from lmexp.tracking import runs
from tests.launching import torchrun
from tests.pages import commands_of, write_files_of
from tests.plugins import forget_plugins, stop_at_step
from tests.samples import ROOT

PAGE = ROOT / "docs/extending.md"


@pytest.fixture
def commands():
    assert len(write_files_of(PAGE)) == 11
    return commands_of(PAGE)[2:]  # the first two are those of the part


def test_the_part_trains_logs_generates_and_counts_as_the_runs_code(commands, script, text_args):
    train, generate = commands_of(PAGE)[:2]
    job = [*train, *text_args, "max_steps=30", "lr=1e-2"]
    trained = script(*job, folder="outputs/experts")
    assert trained.result["best_val_loss"] < trained.metrics[0]["val_loss"] - 2
    assert trained.metrics[1]["parts"] == pytest.approx({"balance": 1, "top_gate": 0.28}, abs=0.05)
    assert "lmexp's own format" in trained.out and "plugins=[my_parts]" in trained.out.splitlines()[-1]

    forget_plugins()
    assert script("evaluate", "model.path=outputs/experts").refused("my_parts.Experts", "plugins=[my_parts]")
    assert script(*generate, "task.max_new_tokens=4").result["generations"][0]["token_ids"]
    sweep = script("train", "-m", *train[1:-1], *text_args, "max_steps=1", "seed=0,1")
    assert "plugins=[my_parts]" in sweep.out.partition("try the winner")[2]

    forget_plugins()
    Path("my_parts.py").write_text(Path("my_parts.py").read_text().replace("0.01", "0.02"))
    assert script(*job, folder="outputs/experts").refused("my_parts.py")


def test_the_model_and_optimizer_train_evaluate_and_generate(commands, script, text_args):
    train, evaluate, generate = commands[:3]
    trained = script(*train, *text_args, "max_steps=30", "lr=1e-2", folder="outputs/mine")
    assert trained.result["best_val_loss"] < trained.metrics[0]["val_loss"] - 2
    assert script(*train, *text_args, "optimizer.beta=high").refused("optimizer.beta=high")

    forget_plugins()
    assert script("evaluate").refused("conv_lm", "plugins=")
    assert script(*evaluate).result["loss"] == pytest.approx(trained.result["best_val_loss"], abs=1e-5)

    forget_plugins()
    [generation] = script(*generate, "task.temperature=0", "task.max_new_tokens=12").result["generations"]
    prompt, new = load_tokenizer(trained.folder).encode("The"), generation["token_ids"]
    logits = load_model(trained.folder)(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :]
    assert len(new) > 7 and logits.argmax(1).tolist() == new  # past the reach, so the cache is cut


def test_the_optimizer_enters_a_contest_at_its_own_rate(commands, script, quick):
    contest = "-m", "search=contest", "search.tune=[]", "search.max_seeds=3", "optimizer=sign,adamw"
    outcome = script("train", "--config-dir=my_conf", *quick, *contest)
    verdict = json.loads((outcome.folder / "verdict.json").read_text())
    assert verdict["finished"] and len(verdict["verdicts"]) == 1
    configs = [runs.read_config(file.parent) for file in outcome.folder.glob("*/result.json")]
    rates = {config["optimizer"]["_target_"]: config["lr"] for config in configs}
    assert rates == {"my_optimizer.SignMomentum": 1e-3, "lmexp.AdamW": 3e-3}


def test_the_search_stops_where_the_loss_rises_and_continues_without_training(commands, script, quick):
    words = [*commands[-1], *quick, "lr=0.64"]
    first = script(*words, folder="search")
    results = {
        file.parent.name: json.loads(file.read_text()) for file in Path("search").glob("*/result.json")
    }
    losses = [results[name]["best_val_loss"] for name in sorted(results, reverse=True)]
    assert first.code == 0 and 2 < len(losses) < 8 and "winner" in first.out
    assert losses[:-1] == sorted(losses[:-1], reverse=True) and losses[-1] > losses[-2]
    again = script(*words, folder="search")
    assert again.code == 0 and "starts a round" not in again.out and f"{len(losses)} finished" in again.out


@pytest.fixture
def jobs(commands, text_args, trained):
    """The page's objective and its task, each with the headline that it should have."""
    short = [*text_args, "max_steps=12", "eval_interval=4", "lr=1e-2"]
    return {
        "best_val_accuracy": [*commands[3][1:], *short],
        "generalization_gap": [*commands[4][1:], *short, f"model.path={trained('llama')}"],
    }


@pytest.mark.parametrize(("headline", "higher"), [("best_val_accuracy", True), ("generalization_gap", False)])
def test_the_objective_and_the_task_resume_and_are_judged_by_their_own_metric(headline, higher, jobs, script):
    straight = script("train", *jobs[headline])
    assert straight.result["headline"] == {"name": headline, "higher_is_better": higher}
    with stop_at_step(6):
        assert script("train", *jobs[headline], folder="r").code == 128 + signal.SIGTERM
    forget_plugins()
    resumed = script("train", "resume=r", folder="r")
    assert "Continuing from step 6" in resumed.out and resumed.result[headline] == straight.result[headline]
    assert (
        Path("r/final/model.safetensors").read_bytes()
        == (straight.folder / "final/model.safetensors").read_bytes()
    )

    sweep = script("train", "-m", *jobs[headline], "lr=1e-5,1e-2,3e-2")
    scores = {
        str(file.parent): json.loads(file.read_text())[headline]
        for file in sweep.folder.glob("*/result.json")
    }
    ranking = script("evaluate", "task=compare", f"task.runs={sweep.folder}").result
    assert len(set(scores.values())) == 3 and ranking["metric"] == headline
    assert ranking["winner"] == (max if higher else min)(scores, key=scores.get)
    assert re.search(rf"winner +\S*{re.escape(Path(ranking['winner']).name)}", sweep.out)


def test_the_objectives_metric_picks_the_best_model(jobs, script):
    """With the direction turned round, so that the loss would pick another step."""
    file = Path("my_objective.py")
    file.write_text(file.read_text().replace("higher_is_better=True", "higher_is_better=False"))
    outcome = script("train", *jobs["best_val_accuracy"], "eval_interval=1")
    rows = outcome.metrics
    least_accurate = min(rows, key=lambda row: row["val_accuracy"])["step"]
    assert outcome.result["best_step"] == least_accurate != min(rows, key=lambda row: row["val_loss"])["step"]


def test_the_task_trains_only_what_its_transform_leaves(jobs, script, trained):
    before = load_model(trained("llama")).state_dict()
    after = load_model(script("train", *jobs["generalization_gap"]).folder / "final").state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("blocks.1.")}


@pytest.mark.parametrize("headline", ["best_val_accuracy", "generalization_gap"])
def test_two_processes_give_the_result_of_one(headline, jobs, script):
    alone = script("train", *jobs[headline]).result
    grid = "hardware.parallel=ddp,fsdp", "hardware.micro_batch_tokens=100"
    codes, log = torchrun("-m", *jobs[headline], *grid, "hydra.sweep.dir=two")
    results = [json.loads(file.read_text()) for file in Path("two").glob("*/result.json")]
    assert codes == [0] and len(results) == 2, log
    for key in (headline, "val_loss", "train_loss"):
        assert [result[key] for result in results] == pytest.approx([alone[key]] * 2, abs=5e-3)
