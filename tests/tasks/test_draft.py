import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmexp import Llama, load_tokenizer
from lmexp.data.tokenizer import Tokenizer
from lmexp.evaluation.drafts import speedup
from lmexp.models.formats.folder import save_model
from lmexp.tracking.services.wandb_run import WandbRun
from tests.samples import small_model, stories

PROMPTS = ["Story 7.\nThe fox", "The owl went to the"]
QUICK = ["task=draft", "hardware=cpu", "task.timing_seconds=0", "task.max_new_tokens=24"]


@pytest.fixture(autouse=True)
def few_timings(monkeypatch):
    monkeypatch.setattr(speedup, "FEWEST_ROUNDS", 1)


@pytest.fixture
def report(script, trained, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))

    def run(draft, *arguments, target="llama"):
        models = f"model.path={trained(target)}", f"task.draft={draft}"
        return script("evaluate", *QUICK, *models, f"task.prompts={prompts}", *arguments)

    return run


def matches_in_transformers(target, draft, prompts, new_tokens):
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (target, draft)]
    for prompt in prompts:
        whole = models[0].generate(torch.tensor([prompt]), max_new_tokens=new_tokens, do_sample=False)
        ours, theirs = (model(whole).logits[0, len(prompt) - 1 : -1].argmax(1) for model in models)
        yield whole[0, len(prompt) :].tolist(), (ours == theirs).tolist()


def check_against(expected, result):
    matches = [match for _, each in expected for match in each]
    assert (result["top1_agreement"], result["positions"]) == (sum(matches) / len(matches), len(matches))
    for case, (tokens, each) in zip(result["cases"], expected, strict=True):
        assert case["target"]["token_ids"] == tokens
        assert [position["agree"] for position in case["first_positions"]] == each[:20]
    low, high = result["agreement_interval"]
    assert 0 < low < result["top1_agreement"] < high < 1 and result["speculation_exact"]


def test_the_agreement_is_that_of_plain_transformers(report, script, trained, text_args, monkeypatch):
    draft = script("train", *text_args, "model=llama", "model.num_layers=1", "max_steps=40", "lr=1e-2").folder
    tables = {}
    monkeypatch.setattr(WandbRun, "table", lambda _, name, *table: tables.update({name: table}))
    run, prompts = report(draft), map(load_tokenizer(draft).encode, PROMPTS)
    check_against(
        list(matches_in_transformers(trained("llama") / "best", draft / "best", prompts, 24)), run.result
    )
    assert run.result["layers"] == {"target": 2, "draft": 1} and "≠" in run.out
    best = max(run.result["predictions"], key=lambda row: row["speedup"])
    assert (run.result["draft_length"], run.result["predicted_speedup"]) == (
        best["draft_length"],
        best["speedup"],
    )
    columns, rows, _ = tables["draft/cases"]
    assert [dict(zip(columns, row, strict=True))["input"] for row in rows] == PROMPTS


@pytest.mark.slow
def test_smollm2_agrees_as_in_plain_transformers(script):
    target, draft = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
    question = "Why is the sky blue?"
    models = f"model.path={target}", f"task.draft={draft}"
    run = script("evaluate", *QUICK, *models, f'task.prompts=["{question}"]', "task.chat=true")
    turns = [{"role": "user", "content": question}]
    prompt = AutoTokenizer.from_pretrained(target).apply_chat_template(turns, add_generation_prompt=True)
    check_against(list(matches_in_transformers(target, draft, [prompt["input_ids"]], 24)), run.result)
    assert run.result["coherent"]


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_a_model_against_itself(name, report, trained):
    run = report(trained(name), "task.min_agreement=1", "task.draft_length=2", target=name)
    result = run.result
    assert result["top1_agreement"] == result["identical_fraction"] == result["acceptance_rate"] == 1
    assert result["coherent"] and result["passed"] and result["draft_length"] == 2
    assert all(case["draft"]["text"] == case["target"]["text"] != "" for case in result["cases"])


@pytest.mark.parametrize("tied", [True, False])
def test_a_random_draft_is_incoherent_and_fails_the_gate(tied, report, trained, tmp_path):
    """With tied embeddings it repeats one token; without, it babbles."""
    draft = Llama(320, dim=32, num_layers=1, num_heads=2, tie_embeddings=tied)
    save_model(draft, load_tokenizer(trained("llama")), tmp_path / "random")
    run = report("random", "task.min_agreement=0.9")
    assert run.refused("below task.min_agreement=0.9") and "incoherent" in run.out
    result = json.loads((run.folder / "result.json").read_text())
    assert result["coherent"] is result["passed"] is False


@pytest.mark.parametrize(("gain", "advice"), [(0.8, "Do not use"), (1.02, "Do not use"), (1.3, "Use")])
def test_the_advice_follows_the_measurement(gain, advice, report, trained, monkeypatch):
    monkeypatch.setattr(speedup, "measure", lambda *_: speedup.Measurement(gain, 0.5, 10, 10 * gain, True))
    run = report(trained("xonelm"), "task.max_new_tokens=4")
    assert f"\n{advice} this draft" in run.out
    assert run.result["recommended"] == ("task=generate" in run.out) == (advice == "Use")


def test_held_out_prompts_and_sampling(script, trained):
    models = f"model.path={trained('llama')}", f"task.draft={trained('xonelm')}"
    result = script("evaluate", *QUICK, *models, "task.samples=6", "task.temperature=1").result
    assert len(result["cases"]) == 6 and all(case["input"].startswith("Story") for case in result["cases"])
    expected = result["predictions"][result["draft_length"] - 1]["acceptance_rate"]
    assert result["acceptance_rate"] == pytest.approx(expected, abs=0.15)
    assert result["speculation_exact"] is None


def test_a_draft_without_a_tokenizer_takes_the_targets(report, trained):
    shutil.copytree(trained("llama") / "best", "bare", ignore=shutil.ignore_patterns("token*"))
    assert report("bare", "task.max_new_tokens=1").result["top1_agreement"] == 1


def test_outputs_end_with_the_shorter_context(report, trained, tmp_path):
    tokenizer = load_tokenizer(trained("llama"))
    save_model(small_model("llama", 320, max_positions=14), tokenizer, tmp_path / "short")
    lengths = [case["positions"] for case in report("short").result["cases"]]
    assert lengths == [14 - len(tokenizer.encode(prompt)) for prompt in PROMPTS]
    assert report("short", f'task.prompts=["{"The cat " * 9}"]').refused("draft's context of 14")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["task.draft=null"], ["needs task.draft="]),
        (["task.draft=./nowhere"], ["no folder ./nowhere"]),
        ([], ["tokenizer of the draft", "other gives other ids"]),
        (["task.min_agreement=80"], ["task.min_agreement"]),
        (["task.audio=clip.wav"], ["task.audio", "task.prompts"]),
        (["task.audio=clip.wav", "task.prompts=null"], ["needs a Whisper or Voxtral model"]),
    ],
)
def test_what_cannot_work_is_refused(arguments, words, report, tmp_path):
    save_model(small_model("llama", 320), Tokenizer.train(stories(50, seed=5), 320), tmp_path / "other")
    run = report("other", *arguments)
    assert run.refused(*words) and not (run.folder / "config.yaml").exists()


def test_generate_with_a_draft_streams_the_same_text(script, trained):
    arguments = [
        "task=generate",
        f"model.path={trained('xonelm')}",
        "task.prompts=[The,Story]",
        "task.temperature=0",
    ]
    plain, drafted = (
        script("evaluate", *arguments),
        script("evaluate", *arguments, f"task.draft={trained('llama')}"),
    )
    assert drafted.result["generations"] == plain.result["generations"]
    assert all(each["prompt"] + each["text"] in drafted.out for each in plain.result["generations"])
    assert 0 < drafted.result["acceptance_rate"] < 1 and "acceptance_rate" not in plain.result


def test_repeating_a_sweep_does_not_pass_a_failed_gate(script, trained):
    pair = f"model.path={trained('llama')}", f"task.draft={trained('xonelm')}"
    arguments = "-m", "task=draft", *pair, "task.timing_seconds=0", "task.min_agreement=1"
    assert [script("evaluate", *arguments, folder="gate").code for _ in range(2)] == [1, 1]
