"""Record a release: python -m tests.releases.record CHECKOUT tests/releases/VERSION

CHECKOUT holds the release's code, which makes everything here. stored.tar.xz gets what it writes to disk,
expected.json what it computed from that, and interface.json its names and keys. The lists below make each stored
format, with the features that the earlier releases' folders lack, so rewrite them for each release.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

PLACEHOLDER = "@ROOT@"  # for the folder that holds the fixtures, in the files that record paths
PATH_FILES = (
    "config.yaml", "multirun.yaml", "run.json", "result.json", "lmexp.json", "metadata.json", "adapter_config.json",
    "verdict.json", "scaling.json",
)  # fmt: skip
SMALL = [
    "hardware=cpu", "size.dim=16", "size.num_layers=2", "size.num_heads=2", "size.num_kv_heads=1",
    "hardware.threads=1", "tokenizer.vocab_size=280", "seq_len=64",
    "batch_size=4", "previews=[]", "log_interval=1", "eval_interval=4", "max_steps=8",
]  # fmt: skip
TEXT = [*SMALL, "data=text", "data.path=stories.txt"]
CHAT = [*SMALL, "data=chat", "data.path=chats.jsonl"]
FROM_CHAT = ["model=pretrained", "model.path=models/chat"]
# The other processors' rounding must not turn a sampled token, so few are sampled, and among few choices.
LABELS = ["data.path=labels.jsonl", "task.schema=labels.json"]
CLEANING = ["data.dedup=near", "data.filters=[repetition]", "data.exclude=quiz.jsonl"]

# Each is stopped halfway and stored. A straight run gives its curve.
TRAININGS = {
    "nanochat": [*TEXT, *CLEANING, "model=nanochat", "optimizer=muon", "diagnostics=true"],
    "experts": [*TEXT, "model=llama", "model.mlp=[relu2,my_parts.Experts]", "model.qk_norm=true",
                "model.windows=[8,null]"],
    "grpo": [*SMALL, "task=grpo", "adapter=lora", "adapter.rank=2", *FROM_CHAT, *LABELS, "task.rewards=[exact_match]",
             "task.group_size=4", "task.beta=0.1", "task.temperature=4", "batch_size=2"],
    "on_policy": [*CHAT, "task=distill", "task.on_policy=true", "task.target=models/chat", "model=llama",
                  "task.max_new_tokens=2", "task.eval_prompts=2", "batch_size=1"],
    "dpo": [*SMALL, "task=dpo", *FROM_CHAT, "data.path=pairs.jsonl", "lr=1e-3"],
}  # fmt: skip
PAIRS = [*SMALL, "task=prepare", *FROM_CHAT, "data=preferences", "data.path=pairs.jsonl"]
CONTEST = [
    "-m", *TEXT, "model=llama", "size.num_layers=1", "search=contest", "search.tune=[]", "search.max_seeds=3",
    "optimizer=adamw,muon", "max_steps=4",
]  # fmt: skip
LADDER = [
    "-m", "search=ladder", "search.depths=[1,2,3]", "search.tune=[]", "search.max_seeds=1", "search.predict=4",
    "model=llama", "optimizer=muon", "model.qk_norm=false,true", "hardware=cpu", "hardware.threads=1", "data=text",
    "data.path=words.txt", "size.aspect=8", "size.tokens_per_parameter=12", "tokenizer.vocab_size=280", "seq_len=32",
    "eval_max_tokens=1000", "previews=[]", "log_interval=1000",
]  # fmt: skip
ANSWERS = [
    "task=generate", "model.path=models/chat", "hardware=cpu", "task.chat=true", "task.prompts=labels.jsonl",
    "task.schema=labels.json", "task.temperature=0", "task.output=NAME.jsonl",
]  # fmt: skip
DATA = ["hardware=cpu", "data.path=stories.txt", "seq_len=64"]
QUANTIZE = [
    "model.path=models/float",
    *DATA,
    "quant=int4_distill",
    "calibration.samples=4",
    "quant.group_size=32",
]
OWN_TEXT = [*QUANTIZE, "calibration.own_text=true"]
JOBS = {
    **{f"loss {name}": ["evaluate", f"model.path=models/{name}", *DATA] for name in ("int4", "grpo", "nanochat")},
    "loss experts": ["evaluate", "model.path=models/experts", "plugins=[my_parts]", *DATA],
    "score": ["evaluate", "task=score", "model.path=models/grpo", "task.baseline=models/chat", "hardware=cpu", *LABELS,
              "scorers=[json_fields]"],
    "cleaning": ["train", *TEXT, "task=prepare", *CLEANING],
}  # fmt: skip


def call(script, *arguments, folder):
    """The folder's result."""
    from lmexp import cli

    sys.argv = [f"{script}.py", *arguments, f"hydra.{'sweep' if '-m' in arguments else 'run'}.dir={folder}"]
    getattr(cli, script)()
    result = Path(folder, "result.json")
    return json.loads(result.read_text()) if result.exists() else None


@contextmanager
def interrupted(owner, name, argument):
    """The job gets Ctrl-C once that method has been called with that first argument."""
    method = getattr(owner, name)

    def then_stop(self, first, *rest):
        given = method(self, first, *rest)
        if first == argument:
            signal.raise_signal(signal.SIGINT)
        return given

    with patch.object(owner, name, then_stop), pytest.raises(SystemExit, match="130"):
        yield


def write_inputs(checkout):
    from tests.pages import write_files_of
    from tests.samples import (
        conversations,
        preferences,
        quiz,
        stories,
        write_jsonl,
        write_stories,
        zipf_texts,
    )

    write_stories(Path("stories.txt"), stories(60))
    for name, rows in {"chats": conversations(60), "pairs": preferences(60), "quiz": quiz(8)}.items():
        write_jsonl(Path(f"{name}.jsonl"), rows)
    write_stories(Path("words.txt"), zipf_texts(1000))
    labels = [{"prompt": f"Is {n} odd?", "answer": ("no", "yes")[n % 2]} for n in range(20)]
    write_jsonl(Path("labels.jsonl"), labels)
    Path("labels.json").write_text(json.dumps({"enum": ["no", "yes"]}))
    write_files_of(checkout / "docs/extending.md")


def write_models(scratch):
    def keep(name, script, *arguments):
        call(script, *arguments, folder=scratch / name)
        shutil.copytree(scratch / name / ("best" if script == "train" else "model"), f"models/{name}")

    trained = "max_steps=60", "eval_interval=60", "lr=1e-2"
    keep("float", "train", *TEXT, "model=llama", "size.dim=32", "model.mlp_dim=64", *trained)
    keep("chat", "train", *CHAT, "task=sft", "model=pretrained", "model.path=models/float", *trained)
    keep("int4", "quantize", *QUANTIZE)
    for name in "grpo", "nanochat", "experts":
        keep(name, "train", *TRAININGS[name])
    shutil.copytree(call("train", *PAIRS, folder=scratch / "prepared")["store"], "store")


def record(checkout, destination, work):
    from lmexp.quant import distill
    from lmexp.quant.journal import Journal
    from lmexp.training.trainer import Trainer
    from tests.releases import interface

    root, scratch = work / "stored", work / "scratch"
    root.mkdir()
    os.chdir(root)
    write_inputs(checkout)
    write_models(scratch)
    expected = {"trainings": {}, "jobs": {}}
    for name, arguments in TRAININGS.items():
        with interrupted(Trainer, "step", 4):
            call("train", *arguments, "keep_checkpoints=1", folder=f"stopped/{name}")
        straight = scratch / "straight" / name
        result = call("train", *arguments, folder=straight)
        metrics = list(map(json.loads, (straight / "metrics.jsonl").read_text().splitlines()))
        expected["trainings"][name] = {"arguments": arguments, "result": result, "metrics": metrics}
    call("train", *CONTEST, folder="contest")
    call("train", *LADDER, folder="ladder")
    for search in "contest", "ladder":  # what can be drawn again, or is never read, would only take up room
        Path(search, "report.html").unlink()
        for folder in [Path(search, "paper"), *Path(search).glob("*/final")]:
            shutil.rmtree(folder)
    call("evaluate", *ANSWERS, folder=scratch / "answers")
    expected["stores"] = {"pairs": PAIRS}
    expected["contests"] = {"contest": CONTEST}
    expected["ladders"] = {"ladder": LADDER}
    expected["answers"] = {"answers": ANSWERS}
    with patch.object(distill, "SAVE_SECONDS", 0), interrupted(Journal, "write", "tuning"):
        call("quantize", *OWN_TEXT, folder="stopped/int4")
    straight = call("quantize", *OWN_TEXT, folder=scratch / "straight/int4")
    expected["quantizations"] = {"int4": {"arguments": OWN_TEXT, "result": straight}}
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
