"""The names of run and sweep folders, as resolvers for conf/common.yaml."""

import hashlib
import os
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from omegaconf import OmegaConf

from lmexp.runtime.files import legal_name
from lmexp.tracking.keys import override_key
from lmexp.tracking.sweeps import swept_keys

UNNAMED = (
    "search",
    "wandb",
    "hub",
    "log_interval",
    "diagnostics",
    "save_interval",
    "keep_checkpoints",
    "plugins",
)
UNSAFE = re.compile(r"[^\w.=+@-]+", re.ASCII)
LONGEST_VALUE = 32
# File systems allow 255 characters in a name, but Windows only 260 in a whole path.
READABLE_NAME, LONGEST_NAME = (50, 70) if os.name == "nt" else (80, 200)


def fresh_name(kind: str) -> str:
    """The random part keeps apart two runs that start in the same second."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{kind}_{secrets.token_hex(2)}"


def job_name(overrides: Sequence[str], sweep: str) -> str:
    """A job's overrides in alphabetical order, or just the swept ones if that is long. A hash holds the rest."""
    swept = swept_keys(Path(str(sweep)))
    values = dict(sorted({override_key(word): word.partition("=")[2] for word in overrides}.items()))
    words = {
        key: f"{key}={value}"
        for key, value in values.items()
        if key in swept or key.split(".")[0] not in UNNAMED
    }
    parts = {key: f"{UNSAFE.sub('_', key)}={_readable(values[key])}" for key in words}
    if len(",".join(parts.values())) > READABLE_NAME:
        parts = {key: part for key, part in parts.items() if key in swept}
    while len(",".join(parts.values())) > LONGEST_NAME:
        parts.popitem()
    rest = [word for key, word in words.items() if parts.get(key) != word]
    digest = [hashlib.sha256(repr(rest).encode()).hexdigest()[:6]] if rest else []
    name = ",".join([*parts.values(), *digest]) or "default"
    return legal_name(name) if os.name == "nt" else name


def _readable(value: str) -> str:
    """Of a path, the last part."""
    return UNSAFE.sub("_", Path(value.strip("'\"")).name).strip("_")[:LONGEST_VALUE]


OmegaConf.register_new_resolver("fresh_name", fresh_name, use_cache=True, replace=True)
OmegaConf.register_new_resolver("job_name", job_name, replace=True)
