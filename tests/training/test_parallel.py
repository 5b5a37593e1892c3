"""Real torchrun jobs over gloo, on loopback."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lmexp import save_model
from tests.launching import assert_same, torchrun
from tests.samples import SMALL, preferences, small_model, write_jsonl


def test_ddp_and_fsdp_equal_one_process_for_both_models_and_optimizers(script, chat_args):
    # 13 conversations in batches of 4 and 1 for validation: at times a process has no document.
    job = [*chat_args, "data.max_documents=14", "max_steps=20", "eval_interval=10", "previews=null"]
    grid = ["hardware.parallel=ddp,fsdp", "model=xonelm,llama", "optimizer=luminav,adamw"]
    codes, log = torchrun("-m", *job, *grid, "hardware.micro_batch_tokens=50")
    warned_of = {line.split()[1] for line in log.splitlines() if "Warning" in line}
    assert codes == [0] and warned_of == {"size.kv_latent_dim", "size.hub_size", "size.chunk_size"}, (
        log
    )  # by Llama
    [sweep] = Path("outputs").iterdir()
    for model in ("xonelm", "llama"):
        for optimizer in ("luminav", "adamw"):
            alone = script("train", *job, f"model={model}", f"optimizer={optimizer}")
            folders = list(sweep.glob(f"*model={model},*optimizer={optimizer}*"))
            assert len(folders) == 2
            for folder in folders:
                assert_same(folder, alone)


@pytest.fixture
def job(text_args):
    return [*text_args, "max_steps=20", "eval_interval=5"]


@pytest.mark.slow
def test_two_nodes_share_a_folder_and_one_recovers_from_out_of_memory(script, job):
    codes, log = torchrun(*job, nodes=2, fault="memory")
    assert codes == [0, 0] and log.count("Finished at step 20") == 1 and "Out of memory" in log, log
    assert "Some buckets were sent." in log
    [folder] = Path("outputs").iterdir()
    assert_same(folder, script("train", *job))


@pytest.mark.slow
def test_out_of_memory_in_a_sharded_step_stops_and_one_process_continues(script, job):
    codes, log = torchrun(*job, "hardware.parallel=fsdp", "hydra.run.dir=r", fault="memory")
    assert codes == [1] and "Lower hardware.micro_batch_tokens" in log, log
    assert "from step 5" in script("train", "resume=r", "plugins=[]", folder="r").out
    assert_same("r", script("train", *job))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["luminav", "adamw", "muon"])
def test_a_signal_to_one_process_saves_all_and_shards_continue(optimizer, script, job):
    job = [*job, "model=llama", f"optimizer={optimizer}"]
    codes, log = torchrun(*job, "hydra.run.dir=r", fault="signal")
    assert codes == [1] and Path("r/checkpoints/step-7").exists(), log
    codes, log = torchrun("resume=r", "hardware.parallel=fsdp", "plugins=[]")
    assert codes == [0] and "from step 7" in log, log
    assert_same("r", script("train", *job))


@pytest.mark.slow
def test_a_mixture_is_the_same_on_two_processes(script, mixture_args):
    codes, log = torchrun(*mixture_args, "hydra.run.dir=r")
    assert codes == [0], log
    assert_same("r", script("train", *mixture_args))


@pytest.mark.slow
def test_sharded_mixed_precision_follows_one_process(script, job):
    job = [*job, "hardware.precision=bf16"]
    codes, log = torchrun("-m", *job, "hardware.parallel=fsdp", "model=llama,xonelm", "hydra.sweep.dir=s")
    assert codes == [0], log
    for model in "llama", "xonelm":
        [file] = Path("s").glob(f"*model={model}*/result.json")
        alone = script("train", *job, f"model={model}").result
        assert json.loads(file.read_text())["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-2)


@pytest.mark.slow
def test_muon_is_the_same_on_two_processes(script, job):
    job = [*job, "optimizer=muon"]
    codes, log = torchrun("-m", *job, "hardware.parallel=ddp,fsdp", "hydra.sweep.dir=s")
    assert codes == [0], log
    alone = script("train", *job)
    for parallel in "ddp", "fsdp":
        [folder] = Path("s").glob(f"*parallel={parallel}*")
        assert_same(folder, alone)


@pytest.mark.slow
def test_dpo_with_an_adapter_is_the_same_on_two_processes(script, trained):
    write_jsonl(Path("pairs.jsonl"), preferences(41))
    job = [
        *SMALL,
        "task=dpo",
        "data.path=pairs.jsonl",
        "adapter=lora",
        "model=pretrained",
        f"model.path={trained('llama')}",
    ]
    job += ["max_steps=6", "eval_interval=6", "lr=3e-3", "batch_size=3"]
    codes, log = torchrun("-m", *job, "hardware.parallel=ddp,fsdp", "hydra.sweep.dir=s")
    assert codes == [0], log
    alone = script("train", *job)
    expected = load_file(alone.folder / "final/adapter_model.safetensors")
    for parallel in "ddp", "fsdp":
        [folder] = Path("s").glob(f"*parallel={parallel}*")
        assert json.loads((folder / "result.json").read_text())["val_loss"] == pytest.approx(
            alone.result["val_loss"], abs=1e-3
        )
        torch.testing.assert_close(
            load_file(folder / "final/adapter_model.safetensors"), expected, atol=1e-3, rtol=0
        )


@pytest.mark.slow
def test_a_bridged_model_is_the_same_when_sharded(script, text_args, tokenizer):
    from tests.other_architectures import checkpoint

    checkpoint("gpt2", tokenizer)
    job = [
        *text_args,
        "model=pretrained",
        "model.path=theirs",
        "max_steps=4",
        "eval_interval=4",
        "optimizer=adamw",
    ]
    codes, log = torchrun(*job, "hardware.parallel=fsdp", "hydra.run.dir=r")
    assert codes == [0], log
    assert_same("r", script("train", *job))


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        "task=grpo task.rewards=tests.samples.length_reward task.beta=0.1",
        "task=distill task.on_policy=true task.target=teacher",
    ],
)
def test_learning_from_own_answers_is_the_same_on_two_processes(task, script, chat_file, tokenizer):
    chatty = tokenizer.for_chat()
    for name in "student", "teacher":
        save_model(small_model("llama", len(chatty)), chatty, name)
    job = [
        *SMALL,
        *task.split(),
        "model=pretrained",
        "model.path=student",
        "data=chat",
        f"data.path={chat_file}",
    ]
    job += ["max_steps=4", "batch_size=3", "task.max_new_tokens=5", "log_interval=1", "lr=1e-3"]
    codes, log = torchrun("-m", *job, "hardware.parallel=ddp,fsdp", "hydra.sweep.dir=s")
    assert codes != [0] and "Use hardware.parallel=ddp" in log
    [file] = Path("s").glob("*parallel=ddp*/metrics.jsonl")
    keys = "grad_norm", "train_loss", "train_reward", "val_reward", "val_kl", "tokens"
    for line, row in zip(file.read_text().splitlines(), script("train", *job).metrics, strict=True):
        expected = {key: row[key] for key in keys if key in row}
        found = {key: value for key, value in json.loads(line).items() if key in keys}
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
