"""What a run tells of its own health."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
import transformers

from lmexp import Batch, load_model
from lmexp.runtime.hardware import Hardware
from lmexp.tracking.services.wandb_run import sectioned
from lmexp.training.diagnostics import Diagnostics
from lmexp.training.progress import Progress
from lmexp.training.warning_signs import check_for_spike
from tests.launching import torchrun
from tests.plugins import stop_at_step
from tests.reports import Report
from tests.samples import small_model

NAMES = {"grad_norm", "update_ratio", "activation_rms", "max_attention_logit"}
SPARE = """
import torch
from lmexp import Llama

class Spare(Llama):
    def __init__(self, **options):
        super().__init__(**options)
        self.spare = torch.nn.Parameter(torch.ones(3))
"""


def measured(model, batch):
    """After a plain step of gradient descent."""
    diagnostics = Diagnostics(model, Hardware("cpu"))
    model(batch).loss.backward()
    diagnostics.see_gradients()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return diagnostics.measure(batch)


def test_the_numbers_are_those_of_transformers_llama(tokenizer):
    from lmexp import save_model

    model, tokens = small_model("llama", len(tokenizer)), torch.randint(320, (1, 41))
    save_model(model, tokenizer, "model")
    found = measured(model, Batch.from_sequences(tokens.tolist()))

    theirs = transformers.AutoModelForCausalLM.from_pretrained("model", attn_implementation="eager")
    theirs(tokens, labels=tokens).loss.backward()
    for numbers, layer in zip(found, theirs.model.layers, strict=True):
        grad_norm = torch.cat([param.grad.flatten() for param in layer.parameters()]).norm().item()
        weight_norm = torch.cat([param.flatten() for param in layer.parameters()]).norm().item()
        assert numbers["grad_norm"] == pytest.approx(grad_norm, rel=1e-4)
        assert numbers["update_ratio"] == pytest.approx(0.1 * grad_norm / weight_norm, rel=1e-3)

    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    outputs, logits, softmax = [], [], torch.nn.functional.softmax
    for layer in theirs.model.layers:
        layer.register_forward_hook(lambda *call: outputs.append(call[2].square().mean().sqrt().item()))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(
            torch.nn.functional, "softmax", lambda x, **k: logits.append(x.max().item()) or softmax(x, **k)
        )
        theirs(tokens[:, :-1])
    assert [each["activation_rms"] for each in found] == pytest.approx(outputs, rel=1e-3)
    assert [each["max_attention_logit"] for each in found] == pytest.approx(logits, rel=1e-3)


def test_xonelm_and_a_model_of_transformers_show_their_logits():
    batch = Batch.from_sequences([list(range(30)), list(range(9))])
    assert all(block["max_attention_logit"] > 0 for block in measured(small_model("xonelm"), batch))
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    assert all(value > 0 for block in measured(load_model("gpt2"), batch) for value in block.values())


@pytest.mark.parametrize("model", ["llama", "xonelm"])
def test_they_change_no_result_and_reach_the_log_and_the_report(model, script, text_args):
    words = [*text_args, f"model={model}", "max_steps=6", "log_interval=2", "eval_interval=6", "dropout=0.1"]
    plain, diagnosed = script("train", *words), script("train", *words, "diagnostics=true")
    weights = [(each.folder / "final/model.safetensors").read_bytes() for each in (plain, diagnosed)]
    assert weights[0] == weights[1] and not any("layers" in row for row in plain.metrics)
    rows = [row for row in diagnosed.metrics if "layers" in row]
    assert [row["step"] for row in rows] == [1, 2, 4, 6]
    assert all([set(block) for block in row["layers"]] == [NAMES] * 2 for row in rows)
    assert (
        sectioned(rows[0])["layers/grad_norm/1"] == rows[0]["layers"][1]["grad_norm"] < rows[0]["grad_norm"]
    )
    report = Report(script("evaluate", "task=compare", f"task.runs={diagnosed.folder}").folder)
    assert report.charts["layers"] >= NAMES and "FLOPs" in report.text
    assert "without diagnostics" in script("train", *words, "diagnostics=true", folder=plain.folder).err


@pytest.mark.slow
def test_several_processes_give_the_numbers_of_one(script, quick):
    alone = script("train", *quick, "diagnostics=true").metrics[-1]
    codes, log = torchrun(
        "-m", *quick, "diagnostics=true", "hardware.parallel=ddp,fsdp", "hydra.sweep.dir=two"
    )
    rows = [json.loads(file.read_text().splitlines()[-1]) for file in Path("two").glob("*/metrics.jsonl")]
    assert codes == [0] and len(rows) == 2, log
    for row in rows:
        assert row["flops"] == alone["flops"]
        assert row["layers"] == [pytest.approx(block, rel=1e-2) for block in alone["layers"]]


def test_a_run_that_blows_up_says_so_and_a_sound_one_says_nothing(script, text_args):
    words = [*text_args, "model=llama", "optimizer=adamw", "max_steps=14"]
    wild = script("train", *words, "lr=3", "grad_clip=0")
    assert "ended worse than it began" in wild.err and wild.result["loss_spikes"] >= 1
    assert "The loss spiked at step 2," in wild.err
    sound = script("train", *words)
    assert "worse" not in sound.err and "gradient" not in sound.err and sound.result["loss_spikes"] == 0
    assert "from before training" not in sound.err
    assert "from before training" in script("train", *words, "lr=1e-30", "max_steps=1").err
    assert sound.result["non_embedding_parameters"] == sound.result["parameters"] - 32 * 320
    assert sound.result["flops"] / sound.result["tokens"] == pytest.approx(
        6 * sound.result["parameters"], rel=0.1
    )
    with stop_at_step(11):
        script("train", *words, "lr=3", "grad_clip=0", folder="stopped")
    resumed = script("train", "resume=stopped", folder="stopped")
    assert "ended worse" in resumed.err
    assert [resumed.result[key] for key in ("flops", "loss_spikes")] == [
        wild.result["flops"],
        wild.result["loss_spikes"],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_planted_spikes_are_found_and_noise_is_not(seed, capsys):
    pick, progress, planted = random.Random(seed), Progress(), {120: 4, 121: 3, 300: 1.5, 599: 1.5, 600: 1.5}
    counts = []
    for progress.step in range(1, 2001):
        curve = 2 + 5 * math.exp(-progress.step / 30)
        check_for_spike(progress, curve + pick.gauss(0, 0.1) + planted.get(progress.step, 0))
        counts.append(progress.loss_spikes)
    assert [counts.index(count) + 1 for count in (1, 2)] == [120, 600]
    warnings = capsys.readouterr().err
    assert progress.loss_spikes == 2 and "at step 120," in warnings and warnings.count("spiked") == 1


def test_a_parameter_without_a_gradient_is_named(script, quick):
    Path("my_spare.py").write_text(SPARE)
    outcome = script("train", *quick, "model._target_=my_spare.Spare")
    assert outcome.code == 0 and outcome.err.count("Warning: spare got no gradient in 2 step(s)") == 1


def test_the_loss_by_position_is_that_of_the_logits(script, trained, tokenizer):
    from lmexp import load_tokenizer

    Path("one.txt").write_text("The cat went to the river and sang a song. " * 3 + "The end of it.")
    found = script("evaluate", f"model.path={trained('llama')}", "data.path=one.txt").result
    own = load_tokenizer(trained("llama"))
    tokens = torch.tensor([[*own.encode(Path("one.txt").read_text()), own.end_id]])
    logits = load_model(trained("llama"))(tokens[:, :-1]).logits[0]
    losses = torch.nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="none")
    ranges = {"1-16": losses[:16], "17-32": losses[16:32], f"33-{len(losses)}": losses[32:]}
    assert found["position_loss"] == pytest.approx(
        {name: each.mean().item() for name, each in ranges.items()}, abs=1e-4
    )
