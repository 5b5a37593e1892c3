import shlex
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard

from lmexp import load_model
from tests.stand_ins import Hub


def test_a_run_is_pushed_privately_with_its_card(hub, script, text_file, trained, tmp_path):
    tuning = ["model=pretrained", f"model.path={trained('llama')}", "optimizer=adamw", "previews=[]"]
    data = ["data=text", f"data.path={text_file}", "hardware=cpu", "seq_len=64", "max_steps=1"]
    outcome = script("train", *tuning, *data, "hub.repo_id=me/tiny")
    assert outcome.code == 0 and hub.private == {"me/tiny": True}, outcome.err
    pushed = hub.files["me/tiny"]
    assert pushed["model.safetensors"] == (outcome.folder / "best/model.safetensors").read_bytes()
    Path("copy").mkdir()
    for name, content in pushed.items():
        Path("copy", name).write_bytes(content)
    assert load_model("copy").num_parameters() == outcome.result["parameters"]

    card = ModelCard(pushed["README.md"].decode())
    assert card.data.library_name == "transformers"
    assert "1. pretrain from random weights, with the data stories.txt" in card.text and "\n2. " in card.text
    assert f"| best_val_loss | {outcome.result['best_val_loss']:.4f} |" in card.text
    assert yaml.safe_load(card.text.split("```yaml")[1].strip("`\n"))["max_steps"] == 1
    assert not any(str(tmp_path.parent).encode() in content for content in pushed.values())
    written = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    assert not any(hub.token.encode() in text for text in [*written, (outcome.out + outcome.err).encode()])


@pytest.mark.parametrize(
    ("repo", "token", "words"),
    [
        ("me/tiny", "", ["hf auth login"]),
        ("me/tiny", "hf_wrong", ["me/tiny", "401"]),
        ("you/tiny", Hub.token, ["you/tiny", "Check the owner"]),
        ("tiny", Hub.token, ["owner/name"]),
        ("me/open", Hub.token, ["is public", "hub.private=false"]),
    ],
)
@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_access_is_checked_before_training(repo, token, words, sweep, hub, script, quick, monkeypatch):
    hub.private["me/open"] = False
    monkeypatch.setenv("HF_TOKEN", token)
    outcome = script("train", *sweep, *quick, f"hub.repo_id={repo}")
    assert outcome.refused(*words) and not list(outcome.folder.rglob("*.json*"))


def test_a_failed_upload_loses_nothing_and_is_repeated_alone(hub, script, quick):
    hub.private["me/tiny"], hub.files["me/tiny"] = False, {"chat_template.jinja": b"old", "notes.md": b"mine"}
    hub.full = True
    failed = script("train", *quick, "hub.repo_id=me/tiny", "hub.private=false")
    assert failed.refused("Out of storage", "The model is intact")
    assert '"finished"' in (failed.folder / "result.json").read_text()

    hub.full = False
    again = shlex.split(failed.err.partition("alone with: ")[2].splitlines()[0])
    assert script("evaluate", *again[2:]).result["url"] == f"{hub.address}/me/tiny"
    pushed = hub.files["me/tiny"]
    assert pushed["model.safetensors"] == (failed.folder / "best/model.safetensors").read_bytes()
    assert "notes.md" in pushed and "chat_template.jinja" not in pushed


def test_a_sweep_pushes_its_winner_once(hub, script, quick):
    sweep = script("train", "-m", *quick, "lr=0.01,0.001", "hub.repo_id=me/tiny")
    [best] = sweep.folder.glob("lr=0.01,*/best/model.safetensors")
    assert (
        sweep.code == 0
        and hub.commits == 1
        and hub.files["me/tiny"]["model.safetensors"] == best.read_bytes()
    )
    [loser] = sweep.folder.glob("lr=0.001,*")
    assert script("train", f'resume="{loser}"', folder=False).code == 0 and hub.commits == 1


def test_a_quantized_model_is_pushed_and_a_task_without_one_refused(hub, script, trained):
    words = [f"model.path={trained('llama')}", "hardware=cpu", "hub.repo_id=me/small"]
    assert script("evaluate", *words).refused("makes no model", "task=push") and not hub.private
    outcome = script("quantize", *words, "quant=int4_rtn", "quant.group_size=32")
    assert outcome.code == 0 and b"| after.perplexity |" in hub.files["me/small"]["README.md"]
    assert b"quantization_config" in hub.files["me/small"]["config.json"]
