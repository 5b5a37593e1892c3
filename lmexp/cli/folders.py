"""The names of run and sweep folders, as resolvers for conf/common.yaml."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from datetime import datetime

from omegaconf import OmegaConf

from lmexp.tracking.experiment import override_key

UNNAMED = ("wandb", "hub", "log_interval", "save_interval", "keep_checkpoints", "plugins")
UNSAFE = re.compile(r"[^\w.=+@-]+", re.ASCII)
LONGEST_VALUE = 32
LONGEST_NAME = 160


def fresh_name(kind: str) -> str:
    """The random part keeps apart two runs that start in the same second."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{kind}_{secrets.token_hex(2)}"


def job_name(overrides: Sequence[str]) -> str:
    """A sweep job's folder: its overrides in alphabetical order, so that a grid can grow."""
    named = sorted((override_key(word), word.partition("=")[2]) for word in overrides)
    parts = [
        f"{key}={_fitted(value, LONGEST_VALUE)}" for key, value in named if key.split(".")[0] not in UNNAMED
    ]
    name = ",".join(parts) or "default"
    return name if len(name) <= LONGEST_NAME else _fitted(name, LONGEST_NAME)


def _fitted(text: str, limit: int) -> str:
    """As a part of a file name. What has to be changed or cut gets a hash, to stay distinct."""
    if len(text) <= limit and not UNSAFE.search(text):
        return text
    return f"{UNSAFE.sub('_', text)[7 - limit :].strip('_.')}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


OmegaConf.register_new_resolver("fresh_name", fresh_name, use_cache=True, replace=True)
OmegaConf.register_new_resolver("job_name", job_name, replace=True)
