"""Every kind of model with every task. Each pair works, or is refused at once with the reason and the way round."""

import json
import math
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import lmexp
from lmexp import InferenceEngine, load_model, load_tokenizer, quantize_model, save_model
from lmexp.data import DataSource
from lmexp.quant import fidelity
from lmexp.tracking.keys import flatten
from tests.devices.jobs import write_data
from tests.other_architectures import SIZES
from tests.parts import GatedAttention, Routed
from tests.samples import ROOT, SMALL, small_model
from tests.servers import ask_the_next_server
from tests.speech_models import save_whisper, write_clip

KINDS = (
    "xonelm",
    "llama",
    "nanochat",
    "parts",
    "bridged",
    "adapter",
    "adapter_on_int4",
    "int8",
    "int4",
    "speech",
)
QUANTIZED = ("adapter_on_int4", "int8", "int4")
SHORT = "hardware=cpu seq_len=64 eval_max_tokens=128"
TRAIN = f"train {SHORT} batch_size=2 max_steps=2 eval_interval=2 previews=[]"
TUNE = f"{TRAIN} model=pretrained model.path=MODEL"
EVALUATE = f"evaluate {SHORT} model.path=MODEL"
QUANTIZE = f"quantize {SHORT} model.path=MODEL data.path=DATA/stories.txt calibration.samples=4 calibration.seq_len=32"
TEXT, CHATS = "data=text data.path=DATA/stories.txt", "data=chat data.path=DATA/chats.jsonl"
ANSWERING = f"{CHATS} task.max_new_tokens=4 task.eval_prompts=2"
GRPO = f"task=grpo {ANSWERING} task.rewards=tests.samples.length_reward task.group_size=3"
ON_POLICY = f"task=distill task.on_policy=true task.target=DATA/llama {ANSWERING}"
TASKS = {
    "prepare": f"{TUNE} task=prepare {CHATS}",
    "pretrain": f"{TUNE} task=pretrain {TEXT} optimizer=muon schedule=wsd",
    "sft": f"{TUNE} task=sft {CHATS}",
    "lora": f"{TUNE} task=sft {CHATS} adapter=lora",
    "dpo": f"{TUNE} task=dpo data.path=DATA/pairs.jsonl",
    "dpo with lora": f"{TUNE} task=dpo data.path=DATA/pairs.jsonl adapter=lora",
    "grpo": f"{TUNE} {GRPO}",
    "grpo with lora": f"{TUNE} {GRPO} adapter=lora task.beta=0.1",
    "on-policy": f"{TUNE} {ON_POLICY}",
    "on-policy with lora": f"{TUNE} {ON_POLICY} adapter=lora",
    "distill": f"{TRAIN} task=distill task.target=MODEL {TEXT} model=llama size.dim=32 size.num_layers=1",
    "distill its layers": f"{TRAIN} task=distill task.target=MODEL {TEXT} task.target_layers=1",
    "loss": f"{EVALUATE} task=loss data.path=DATA/stories.txt",
    "score": f"{EVALUATE} task=score data.path=DATA/chats.jsonl task.samples=2 task.max_new_tokens=4",
    "benchmark": f"{EVALUATE} task=benchmark data.path=DATA/quiz.jsonl task.baseline=MODEL",
    "generate": f"{EVALUATE} task=generate task.prompts=[The] task.max_new_tokens=4 task.draft=MODEL",
    "chat": f"{EVALUATE} task=generate task.prompts=[Hi] task.max_new_tokens=4 task.chat=true",
    "draft": f"{EVALUATE} task=draft task.draft=MODEL task.max_new_tokens=4 task.timing_seconds=0 INPUT",
    "serve": f"{EVALUATE} task=serve task.port=0",
    "push": f"{EVALUATE} task=push hub.repo_id=me/model",
    "int4_distill": f"{QUANTIZE} quant=int4_distill",
    "int8": f"{QUANTIZE} quant=int8_dynamic",
    "merge": f"{QUANTIZE} quant=bf16",
    "gguf": f"{QUANTIZE} quant=bf16 export=gguf",
}
WITHOUT_A_MODEL = {"clean", "compare", "dashboard", "doctor", "runs", "scaling"}
# The kinds, the tasks, the reason and the way round. Every other pair works.
REFUSALS = [
    (QUANTIZED, ["prepare", "pretrain", "sft", "dpo", "grpo", "on-policy"], "is quantized", "adapter=lora"),
    (QUANTIZED, ["distill its layers"], "cannot be trained", "Use the float target"),
    (["int8", "int4"], ["int4_distill", "int8"], "quantized already", "Start from the float model"),
    (["bridged"], ["distill its layers"], "cannot cut", "with model= and size="),
    (["bridged"], ["int8"], "where to fold scales", "calibration.samples=0"),
    (
        ["bridged", "xonelm", "nanochat", "parts"],
        ["gguf"],
        "llama.cpp has no such architecture",
        "task=serve",
    ),
    (["speech"], TASKS.keys() - {"draft", "push"}, "is a speech model", "only task=draft"),
]
REFUSED = {(kind, task): words for kinds, tasks, *words in REFUSALS for kind in kinds for task in tasks}


def words_of(command, model, data):
    is_speech = Path(model).name == "speech"
    command = command.replace("INPUT", "task.audio=DATA/clip.wav" if is_speech else "task.prompts=[The]")
    return [
        word.replace("MODEL", Path(model).as_posix()).replace("DATA", data.as_posix())
        for word in command.split()
    ]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tokenizer, private_cache):
    """A folder with the data, and a model of each kind under its name."""
    folder, tokenizer = tmp_path_factory.mktemp("everything"), tokenizer.for_chat()
    torch.manual_seed(0)
    with chdir(folder):
        write_data()
        write_clip(Path("clip.wav"), 0.3)
        save_whisper(Path("speech"), sorted(ByteLevel.alphabet()))
        for name in "xonelm", "llama", "nanochat":
            save_model(small_model(name, len(tokenizer), dim=64), tokenizer, name)
        parts = {"mlp": Routed, "attention": GatedAttention, "norm": torch.nn.LayerNorm, "logit_softcap": 5}
        save_model(small_model("llama", len(tokenizer), dim=64, **parts), tokenizer, "parts")
        config = transformers.AutoConfig.for_model("olmo2", **SIZES | {"vocab_size": len(tokenizer)})
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained("bridged")
        tokenizer.save(Path("bridged"))
        for name, quant_type in ("int8", "int8_dynamic"), ("int4", "int4_rtn"):
            save_model(quantize_model(load_model("llama"), quant_type), tokenizer, name)
        for name, base in ("adapter", "llama"), ("adapter_on_int4", "int4"):
            lmexp.train(*words_of(TASKS["lora"], base, folder)[1:], f"hydra.run.dir={name}")
    return folder


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(fidelity, "TIMED_TOKENS", 2)


def test_the_table_has_every_task():
    named = {word.removeprefix("task=") for command in TASKS.values() for word in command.split()}
    assert {file.stem for file in ROOT.glob("conf/task/*.yaml")} - named == WITHOUT_A_MODEL


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_table(kind, task, inputs, script, hub, monkeypatch):
    words = words_of(TASKS[task], inputs / kind, inputs)
    if (kind, task) in REFUSED:
        monkeypatch.setattr(DataSource, "prepare", None)
        outcome = script(*words)
        assert outcome.refused(*REFUSED[kind, task]) and not (outcome.folder / "run.json").exists()
    elif task == "serve":
        replies = ask_the_next_server(monkeypatch, "Hi")
        assert script(*words).code == 0 and replies == [answer_of(inputs / kind)]
    elif task == "push":
        assert script(*words).code == 0 and any(
            name.endswith(".safetensors") for name in hub.files["me/model"]
        )
    else:
        outcome = script(*words)
        assert math.isfinite(dict(flatten(outcome.result))[outcome.result["headline"]["name"]])
        if any((outcome.folder / name).exists() for name in ("best", "model")):
            assert load_model(outcome.folder)(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


def answer_of(model):
    return InferenceEngine(load_model(model), load_tokenizer(model)).generate(
        "Hi", 8, temperature=0, chat=True
    )


def test_xonelm_goes_from_pretraining_to_the_server(script, monkeypatch):
    write_data()

    def run(command, model, *more):
        outcome = script(*words_of(command, model, Path()), *more)
        assert outcome.code == 0, outcome.err
        return outcome

    trained = "max_steps=40", "eval_interval=40", "batch_size=4", "lr=1e-2"
    base = run(f"{TRAIN} {TEXT} optimizer=muon schedule=wsd", "", *SMALL, "size.dim=64", *trained)
    tuned = run(TASKS["lora"], base.folder, *trained)
    assert tuned.result["val_loss"] < tuned.metrics[0]["val_loss"] - 1
    merged = run(TASKS["merge"], tuned.folder)
    preferring = run(TASKS["dpo with lora"], merged.folder, "max_steps=10", "lr=3e-3")
    assert preferring.result["val_accuracy"] > 0.8
    small = run(TASKS["int4_distill"], preferring.folder)
    assert small.result["top1_agreement"] > 0.8
    assert json.loads((small.folder / "model/config.json").read_text())["model_type"] == "xonelm"
    assert run(TASKS["benchmark"], small.folder).result["benchmarks"]["quiz"]["questions"] == 2

    [chat] = run(TASKS["chat"], small.folder, "task.temperature=0", "task.max_new_tokens=8").result[
        "generations"
    ]
    replies = ask_the_next_server(monkeypatch, "Hi")
    run(TASKS["serve"], small.folder)
    assert replies == [chat["text"]] and chat["text"]
