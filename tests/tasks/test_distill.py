import shutil
import signal
import subprocess
import sys

import pytest
import torch

from lmexp import load_model
from lmexp.comparison.comparison import compare_runs
from lmexp.comparison.saved_runs import find_runs
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.formats.folder import load_tokenizer, save_model
from lmexp.training.objectives.distillation import Distillation
from lmexp.training.trainer import Trainer
from tests.samples import ROOT, small_model, stories


@pytest.fixture
def distill_args(text_args, trained):
    return [*text_args, "task=distill", f"task.target={trained('llama')}", "max_steps=6", "eval_interval=3"]


def weights(run):
    return torch.cat([param.flatten() for param in load_model(run.folder / "final").parameters()])


def test_distilling_agrees_more_than_training_on_labels(script, distill_args):
    arguments = [
        *distill_args,
        "model=llama",
        "model.num_layers=1",
        "max_steps=80",
        "eval_interval=40",
        "lr=1e-2",
    ]
    distilled, labelled = (script("train", *arguments, f"task.label_weight={weight}") for weight in (0, 1))
    logged = [row["val_top1_agreement"] for row in distilled.metrics if "val_loss" in row]
    assert len(logged) == 3 and logged[0] < 0.2 and logged[-1] == distilled.result["val_top1_agreement"]
    assert logged[-1] > labelled.result["val_top1_agreement"]
    assert distilled.result["val_kl"] < labelled.result["val_kl"]
    assert "task=draft" in distilled.out
    assert distilled.result["best_val_kl"] == min(row.get("val_kl", 99) for row in distilled.metrics)
    assert (
        compare_runs(find_runs([str(distilled.folder), str(labelled.folder)])).winner.folder
        == distilled.folder
    )


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_a_draft_starts_from_the_targets_layers(name, script, distill_args, trained):
    arguments = [*distill_args, f"task.target={trained(name)}"]
    start, stepped = script("train", *arguments, "task.target_layers=2", "max_steps=1").metrics
    assert stepped["lr"] == 1e-4
    assert start["val_top1_agreement"] == 1 and start["val_kl"] == pytest.approx(0, abs=1e-6)
    run = script("train", *arguments, "task.target_layers=[1]", "lr=1e-3")
    draft = load_model(run.folder)
    assert (draft.model_type, len(draft.blocks)) == (name, 1)
    assert run.result["val_kl"] < run.metrics[0]["val_kl"]


def test_chat_data_and_a_pretrained_draft(script, chat_args, chat_file):
    target, draft = (script("train", *chat_args, f"max_steps={steps}").folder for steps in (8, 1))
    arguments = [
        "task=distill",
        f"task.target={target}",
        "model=pretrained",
        f"model.path={draft}",
        "lr=3e-3",
    ]
    run = script("train", *arguments, "data=chat", f"data.path={chat_file}", "batch_size=32", "previews=[]")
    assert run.result["step"] == 8 and run.result["val_kl"] < run.metrics[0]["val_kl"]
    assert load_tokenizer(run.folder).chat_template


def test_a_continued_run_is_the_straight_one_and_needs_its_own_target(
    script, distill_args, trained, monkeypatch, tmp_path
):
    shutil.copytree(trained("llama") / "best", "target")
    arguments = [
        *distill_args,
        "task.target=target",
        "dropout=0.2",
        "neftune_alpha=5",
        "task.target_layers=1",
    ]
    straight, step = script("train", *arguments), Trainer.step

    def interrupted(trainer, number, lr):
        if number == 4:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, number, lr)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        run = script("train", *arguments)
    assert run.code == 130
    (tmp_path / "target").rename("moved")
    resume = f"resume={run.folder}"
    assert script("train", resume, f"task.target={trained('xonelm')}", folder=False).refused(
        "model has changed"
    )
    continued = script("train", resume, "task.target=moved", folder=run.folder)
    assert continued.result["val_kl"] == straight.result["val_kl"]
    assert torch.equal(weights(continued), weights(straight))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_give_what_one_does(parallel, script, distill_args):
    arguments = [*distill_args, "model=llama", "optimizer=adamw"]
    alone = script("train", *arguments).result
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    shared = [f"hardware.parallel={parallel}", "hardware.micro_batch_tokens=64", "hydra.run.dir=two"]
    subprocess.run([*launch, "--nproc-per-node=2", ROOT / "train.py", *arguments, *shared], check=True)
    together = script("train", *arguments, folder="two")
    assert "finished this experiment already" in together.out
    for key in ("train_loss", "val_loss", "val_kl", "val_top1_agreement"):
        assert together.result[key] == pytest.approx(alone[key], rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["task.target=null"], ["needs task.target="]),
        (["task.target=./nowhere"], ["no folder ./nowhere"]),
        (["task.target_layers=[2]"], ["task.target_layers", "0 to 1"]),
        (["task.label_weight=2"], ["task.label_weight"]),
        (["seq_len=128"], ["seq_len=128", "target's context of 64"]),
        (["tokenizer.path=other"], ["Drop tokenizer.path"]),
        (["score_samples=3"], ["score_samples"]),
        (["model=pretrained", "model.path=other"], ["other ids"]),
        (
            ["model=pretrained", "model.path=other", "task.target_layers=1"],
            ["task.target_layers", "Drop one"],
        ),
    ],
)
def test_what_cannot_work_is_refused(arguments, words, script, distill_args, tmp_path):
    save_model(small_model("llama", 320), Tokenizer.train(stories(50, seed=5), 320), tmp_path / "other")
    run = script("train", *distill_args, *arguments)
    assert run.refused(*words) and not (run.folder / "config.yaml").exists()


def test_chat_data_needs_a_chat_target(script, distill_args, chat_file):
    assert script("train", *distill_args, "data=chat", f"data.path={chat_file}").refused("no chat template")


def test_validation_is_repeated_when_memory_runs_out(script, text_args, trained, monkeypatch):
    job = [*text_args, "task=distill", f"task.target={trained('llama')}", "max_steps=2"]
    expected, measure = script("train", *job).result, Distillation.measure

    def short_of_memory(self, model, hidden, batch):
        if len(hidden) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return measure(self, model, hidden, batch)

    monkeypatch.setattr(Distillation, "measure", short_of_memory)
    outcome = script("train", *job)
    assert "Out of memory" in outcome.err and outcome.result["val_kl"] == pytest.approx(
        expected["val_kl"], rel=1e-4
    )
