"""Run folders of earlier releases, read as if this one had written them."""

from typing import Any

from lmexp.tracking.keys import KeyRoles
from lmexp.tracking.metric import Metric

# Config keys that the first release lacks, each with the value that gives its behaviour. A key that is
# missing here counts as null.
ADDED_KEYS: dict[str, Any] = {
    "schedule": "cosine",
    "decay_ratio": 0.2,
    "task.margin": 0.01,
    "diagnostics": False,
    "task.on_policy": False,
    "task.max_new_tokens": 128,
    "task.eval_prompts": 64,
}

# The first two releases did not record the roles of a run's keys. These were the same for every run.
ROLES = KeyRoles(
    location_keys=(
        "data.path", "data.val_path", "data.splits", "data.sources.*.path", "data.sources.*.val_path", "model.path",
        "init_weights", "tokenizer.path", "tokenizer.chat_template", "task.target", "task.draft", "task.baseline",
    ),
    runtime_keys=(
        "compile", "log_interval", "diagnostics", "previews", "save_interval", "keep_checkpoints", "save_dtype",
    ),
    measuring_keys=("seq_len", "eval_max_tokens"),
)  # fmt: skip

# The first release recorded neither a run's headline nor whether it is an experiment to rank.
HEADLINES = {
    "pretrain": Metric("best_val_loss", higher_is_better=False),
    "sft": Metric("best_val_loss", higher_is_better=False),
    "distill": Metric("best_val_kl", higher_is_better=False),
    "prepare": Metric("tokens", higher_is_better=True),
    "loss": Metric("loss", higher_is_better=False),
    "score": Metric("rouge_l", higher_is_better=True),
    "draft": Metric("top1_agreement", higher_is_better=True),
    "generate": Metric("tokens_per_second", higher_is_better=True),
    "quantize": Metric("kl", higher_is_better=False),
}
UNRANKED_TASKS = ("compare", "dashboard", "push")


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """A draft that was cut from its target had a `model` that was never built."""
    task = config.get("task")
    is_distilling = isinstance(task, dict) and task.get("_target_") == "lmexp.tasks.Distill"
    if is_distilling and config["task"].get("target_layers") is not None:
        return config | {"model": {"_target_": "lmexp.Pretrained", "path": config["task"].get("target")}}
    return config


def measured_on(config: dict[str, Any], record: dict[str, Any]) -> dict[str, str]:
    """As much as the first two releases' records tell of what a run's metrics were measured on."""
    task, fingerprints = config.get("task", {}).get("name"), record.get("fingerprints", {})
    known = {
        "questions": fingerprints.get("data" if task == "benchmark" else "benchmark"),
        "loss unit": {"pretrain": "token", "sft": "token", "distill": "token", "dpo": "pair"}.get(task),
    }
    return {name: value for name, value in known.items() if value}


def as_first_read(data: dict[str, Any]) -> dict[str, Any]:
    """A run's `data`, for reading it again. The first release trained on every file of a folder."""
    reads_files = data.get("_target_") in ("lmexp.data.TextData", "lmexp.data.ChatData")
    return {"splits": False} | data if reads_files else data


def diverged(result: dict[str, Any]) -> bool:
    return bool(result.get("diverged", str(result.get("error")).startswith("Training diverged")))


def metric_of_model(origin: dict[str, Any]) -> Metric:
    """What a training run chose a model by, from its lmexp.json."""
    if "metric" in origin:
        return Metric(**origin["metric"])
    return Metric("val_kl" if "val_kl" in origin else "val_loss", higher_is_better=False)
