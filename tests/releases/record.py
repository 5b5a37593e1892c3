"""Record a release: python -m tests.releases.record CHECKOUT tests/releases/VERSION

CHECKOUT holds the release's code, which makes everything here. stored.tar.xz gets one of each thing that it
writes to disk, expected.json what it computed from them, and interface.json its names and keys.
"""

import json
import os
import re
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

PLACEHOLDER = "@ROOT@"  # for the folder that holds the fixtures, in the files that record paths
PATH_FILES = ("config.yaml", "multirun.yaml", "run.json", "result.json", "lmexp.json", "metadata.json")
SMALL = [
    "hardware=cpu", "size.dim=16", "size.num_layers=2", "size.num_heads=2", "size.num_kv_heads=1",
    "size.kv_latent_dim=8", "size.hub_size=8", "size.chunk_size=16", "tokenizer.vocab_size=280", "seq_len=64",
    "batch_size=4", "previews=[]", "log_interval=1", "eval_interval=4", "max_steps=8",
]  # fmt: skip
TEXT = [*SMALL, "data=text", "data.path=stories.txt"]
CHAT = [*SMALL, "data=chat", "data.path=chats.jsonl"]
SCORER = "def same_start(prediction, reference, prompt):\n    return prediction[:2] == reference[:2]\n"

# Each is stopped halfway and stored. A straight run gives its curve.
TRAININGS = {
    "luminav": [*TEXT, "model=xonelm", "optimizer=luminav"],
    "luminav_bf16": [*TEXT, "model=llama", "optimizer=luminav", "hardware.precision=pure_bf16"],
    "adamw": [*TEXT, "model=llama", "optimizer=adamw", "dropout=0.1"],
    "plugins": ["--config-dir=my_conf", *TEXT, "model=conv", "optimizer=sign", "plugins=[my_model]"],
    "sft": [*CHAT, "task=sft", "model=pretrained", "model.path=models/xonelm", "lr=3e-3", "score_samples=2",
            "scorers=[my_scorer.same_start]", "task.max_new_tokens=4"],
    "distill": [*TEXT, "task=distill", "model=llama", "task.target=models/float", "task.label_weight=0.2"],
    "distill_layers": [*TEXT, "task=distill", "task.target=models/xonelm", "task.target_layers=1"],
}  # fmt: skip
SWEEP = ["-m", *TEXT, "model=llama", "size.num_layers=1", "optimizer=adamw,luminav", "max_steps=4"]
DATA = ["hardware=cpu", "data.path=stories.txt", "seq_len=64"]
GREEDY = ["hardware=cpu", "task.temperature=0", "task.max_new_tokens=8", "task.prompts=[Story]"]
QUICK_DRAFT = ["task=draft", "task.timing_seconds=0", "task.draft_length=2"]
QUANTIZE = ["model.path=models/float", *DATA, "calibration.samples=4", "quant.group_size=32"]
MODELS = ("float", "int8", "int4", "xonelm", "draft", "chat", "conv")
JOBS = {
    **{f"loss {name}": ["evaluate", f"model.path=models/{name}", *DATA, "plugins=[my_model]"] for name in MODELS},
    "generate": ["evaluate", "task=generate", "model.path=models/float", "task.draft=models/draft", *GREEDY],
    "score": ["evaluate", "task=score", "model.path=models/chat", "hardware=cpu", "data.path=chats.jsonl",
              "task.samples=4", "task.max_new_tokens=6", "scorers=[my_scorer.same_start]"],
    "draft": ["evaluate", *QUICK_DRAFT, "model.path=models/float", "task.draft=models/draft", *GREEDY],
    "speech": ["evaluate", *QUICK_DRAFT, "model.path=models/whisper", "task.draft=models/whisper",
               "hardware=cpu", "task.audio=clip.wav", "task.max_new_tokens=4"],
    "compare": ["evaluate", "task=compare", "task.runs=sweep", "task.by=optimizer"],
    "prepare": ["train", "task=prepare", *CHAT],
    "store": ["train", *SMALL, "model=llama", "data=tokens", "data.path=store", "tokenizer.path=models/float"],
    "quantize": ["quantize", *QUANTIZE, "quant=int4_awq"],
}  # fmt: skip


def call(script, *arguments, folder, stop_at=None):
    """The folder's result. `stop_at` is the step at which the job is sent SIGTERM."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from lmexp import cli

    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == stop_at:
            signal.raise_signal(signal.SIGTERM)

    sys.argv = [f"{script}.py", *arguments, f"hydra.{'sweep' if '-m' in arguments else 'run'}.dir={folder}"]
    with register_optimizer_step_post_hook(count):
        try:
            getattr(cli, script)()
        except SystemExit as exit:
            assert stop_at and exit.code == 128 + signal.SIGTERM
    result = Path(folder, "result.json")
    return json.loads(result.read_text()) if result.exists() else None


def write_inputs(checkout):
    from tests.samples import conversations, stories, write_jsonl, write_stories

    write_stories(Path("stories.txt"), stories(60))
    write_jsonl(Path("chats.jsonl"), conversations(60))
    page = (checkout / "docs/extending.md").read_text()
    for name, content in re.findall(r"^`([\w/.]+)`\n\n```\w+\n(.*?)^```", page, re.M | re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    Path("my_scorer.py").write_text(SCORER)


def write_models(scratch):
    from tokenizers.pre_tokenizers import ByteLevel

    from tests.speech_models import save_whisper, write_clip

    def keep(name, script, *arguments):
        call(script, *arguments, folder=scratch / name)
        shutil.copytree(scratch / name / ("best" if script == "train" else "model"), f"models/{name}")

    trained = "max_steps=60", "eval_interval=60", "lr=1e-2"
    keep("float", "train", *TEXT, "model=llama", "size.dim=32", "model.mlp_dim=64", *trained)
    keep("xonelm", "train", *TEXT, *trained)
    keep("draft", "train", *TRAININGS["distill"], *trained)
    keep("chat", "train", *TRAININGS["sft"], *trained)
    keep("conv", "train", *TRAININGS["plugins"])
    keep("int8", "quantize", *QUANTIZE, "quant=int8_static")
    keep("int4", "quantize", *QUANTIZE, "quant=int4_gptq")
    save_whisper(Path("models/whisper"), sorted(ByteLevel.alphabet()))
    write_clip(Path("clip.wav"), 0.3)
    prepared = call("train", "task=prepare", *TEXT, folder=scratch / "prepared")
    shutil.copytree(prepared["store"], "store")


def record(checkout, destination, work):
    from tests.releases import interface

    root, scratch = work / "stored", work / "scratch"
    root.mkdir()
    os.chdir(root)
    write_inputs(checkout)
    write_models(scratch)
    expected = {"trainings": {}, "jobs": {}}
    for name, arguments in TRAININGS.items():
        call("train", *arguments, "keep_checkpoints=1", folder=f"stopped/{name}", stop_at=4)
        straight = scratch / "straight" / name
        result = call("train", *arguments, folder=straight)
        metrics = list(map(json.loads, (straight / "metrics.jsonl").read_text().splitlines()))
        expected["trainings"][name] = {"arguments": arguments, "result": result, "metrics": metrics}
    call("train", *SWEEP, folder="sweep")
    Path("sweep/report.html").unlink()
    expected["sweep"] = SWEEP
    for index, (name, arguments) in enumerate(JOBS.items()):
        result = call(*arguments, folder=scratch / f"job{index}")
        expected["jobs"][name] = {"arguments": arguments, "result": result}

    def portable(text):
        return text.replace(str(root), PLACEHOLDER).replace(str(work), "/elsewhere")

    for file in root.rglob("*"):
        if file.name in PATH_FILES:
            file.write_text(portable(file.read_text()).replace(str(checkout), "/checkout"))
    destination.mkdir(exist_ok=True)
    with tarfile.open(destination / "stored.tar.xz", "w:xz") as archive:
        archive.add(
            root, ".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )
    configs = {command: interface.config_values(command) for command in interface.commands()}
    public = {"signatures": interface.signatures(), "configs": configs}
    for name, sections in {"expected.json": expected, "interface.json": public}.items():
        (destination / name).write_text(portable(_an_entry_to_a_line(sections)))


def _an_entry_to_a_line(sections):
    def lines(section):
        if isinstance(section, list):
            return json.dumps(section)
        return "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section.items()) + "\n}"

    return "{" + ",\n".join(f"{json.dumps(name)}: {lines(each)}" for name, each in sections.items()) + "}\n"


if __name__ == "__main__":
    checkout, destination = (Path(word).absolute() for word in sys.argv[1:])
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as work:
        os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled", LMEXP_CACHE=f"{work}/cache")
        sys.path.insert(0, str(checkout))
        import lmexp

        assert Path(lmexp.__file__).is_relative_to(checkout)
        record(checkout, destination, Path(work))
