"""`task=doctor`: what works on this machine, and what to do about the rest."""

import os
import platform
import shutil
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lmexp import __version__
from lmexp.data.store.cache import cache_folder
from lmexp.inference.fast_steps.choose import DECODING_STEP
from lmexp.kernels.attention import FUSED_ATTENTION, PACKED_ATTENTION
from lmexp.kernels.compiled import COMPILING
from lmexp.kernels.luminav import FUSED_LUMINAV
from lmexp.kernels.matmul import ONEDNN
from lmexp.kernels.norm import SHORT_NORM
from lmexp.kernels.packed import INT4_KERNEL, INT8_KERNEL, INT8_WEIGHT_KERNEL
from lmexp.kernels.paged_attention import CPU_PAGED_ATTENTION
from lmexp.kernels.softmax import FUSED_LOSS
from lmexp.kernels.tiled_attention import TILED_ATTENTION
from lmexp.models.llama import Llama
from lmexp.optim.adamw import FUSED_ADAMW
from lmexp.runtime import gpus
from lmexp.runtime.files import disk_usage
from lmexp.runtime.hardware import Hardware, machine_memory_bytes
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console

PACKAGES = (
    "torch", "triton", "numba", "numpy", "tokenizers", "hydra-core", "wandb", "huggingface_hub", "transformers",
)  # fmt: skip
TIMEOUT = 5  # seconds, for each service


@dataclass(frozen=True)
class Doctor(Task):
    network: bool

    needs_model = False
    keeps_record = False

    def run(self, job: Job) -> dict[str, Any]:
        """Each section is shown when it is ready, so that a crash in a kernel leaves those before it."""
        sections = {
            "machine": lambda: _machine(job.hardware),
            "versions": _versions,
            "fast_paths": lambda: _fast_paths(job.hardware),
            "caches": _caches,
            "services": lambda: {"wandb": _wandb(self.network), "Hub": _hub(self.network)},
        }
        result = {}
        for name, section in sections.items():
            result[name] = {key: value.replace(str(Path.home()), "~") for key, value in section().items()}
            console.facts(name.replace("_", " ").capitalize(), result[name])
        return result


def _machine(hardware: Hardware) -> dict[str, str]:
    facts = {
        "system": platform.platform(),
        "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores",
        "memory": console.size(machine_memory_bytes()),
        "device": f"{hardware.name}; tier {hardware.tier}, precision {hardware.precision}",
    }
    if hardware.device.type == "cuda":
        card = gpus.card_at(hardware.device.index)
        capability = ".".join(map(str, card.capability))
        facts["GPUs"] = (
            f"{torch.cuda.device_count()} × {console.size(card.memory_bytes)}, capability {capability}"
        )
    if found := gpus.driver():
        facts["driver"] = found[1]
    return facts | ({"to do": hardware.note} if hardware.note else {})


def _versions() -> dict[str, str]:
    versions = {"lmexp": __version__, "Python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions | {"torch's CUDA": torch.version.cuda or "none"}


def _fast_paths(hardware: Hardware) -> dict[str, str]:
    device, dtype = hardware.device, hardware.inference_dtype
    model = Llama(64, 64, 1, 1).to(device, dtype).eval()
    obstacles = {
        FUSED_LUMINAV: FUSED_LUMINAV.obstacle(device, hardware.weight_dtype, True, True, True),
        FUSED_ATTENTION: FUSED_ATTENTION.obstacle(device, dtype, 64),
        PACKED_ATTENTION: PACKED_ATTENTION.obstacle(device, dtype, 64, False),
        DECODING_STEP: DECODING_STEP.obstacle(device, dtype, model=model),
        CPU_PAGED_ATTENTION: CPU_PAGED_ATTENTION.obstacle(device, dtype),
    }
    int_kernels = INT4_KERNEL, INT8_KERNEL, INT8_WEIGHT_KERNEL
    for path in (TILED_ATTENTION, FUSED_ADAMW, FUSED_LOSS, SHORT_NORM, ONEDNN, *int_kernels, COMPILING):
        obstacles[path] = path.obstacle(device)
    facts = {
        path.name: f"not used: {obstacle}" if obstacle else "works" for path, obstacle in obstacles.items()
    }
    if obstacles[COMPILING]:
        facts[COMPILING.name] += (
            ". compile=true needs a C++ compiler, and on a GPU Triton and Python's headers"
        )
    return facts


def _caches() -> dict[str, str]:
    from huggingface_hub import constants

    return {
        "lmexp": _cache(cache_folder(), "LMEXP_CACHE"),
        "Hub": _cache(Path(constants.HF_HUB_CACHE), "HF_HOME"),
    }


def _cache(folder: Path, variable: str) -> str:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return f"{folder}: {console.size(disk_usage(folder))}, {console.size(shutil.disk_usage(folder).free)} free"
    except OSError as error:
        return f"{folder} cannot be written to ({error.strerror}). Set {variable} to a folder that can."


def _wandb(network: bool) -> str:
    import wandb

    if (mode := os.environ.get("WANDB_MODE")) in ("offline", "disabled"):
        return f"{mode}, by WANDB_MODE"
    try:
        wandb.setup(wandb.Settings(silent=True))
        if not wandb.login(prompt=False, verify=False):
            return "no key, so runs are logged offline. To log online, run `wandb login`."
        if network:
            wandb.Api(timeout=TIMEOUT).viewer  # noqa: B018  (asks the server)
        return "logged in" if network else "has a key"
    except Exception as error:
        return f"cannot log in ({type(error).__name__}). Check the network, or run `wandb login --relogin`."


def _hub(network: bool) -> str:
    from huggingface_hub import constants, get_session, get_token

    token = get_token()
    login = "has a token" if token else "no token; gated models and pushing need `hf auth login`"
    if not network or constants.HF_HUB_OFFLINE:
        return f"{login}; not asked"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = get_session().get(f"{constants.ENDPOINT}/api/whoami-v2", headers=headers, timeout=TIMEOUT)
    except Exception as error:
        return f"cannot be reached ({type(error).__name__}). Check the network, or give local folders."
    if not token:
        return f"reachable; {login}"
    if response.status_code != 200:
        return f"the token is not accepted ({response.status_code}). Run `hf auth login` again."
    return "logged in"
