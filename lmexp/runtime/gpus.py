"""NVIDIA GPUs: which one a job takes, and why torch cannot use one that is there."""

import itertools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from lmexp.runtime.files import digest

OTHER_BUILD = "Install torch's build for CUDA {}, as PyTorch's “Get started” page shows."
OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
BLACKWELL = 10  # from this major capability on, torch's build for CUDA 12.6 has no kernels
# Dense half-precision TFLOP/s with fp32 sums, by words in the card's name. The first entry that matches counts.
PEAK_TERAFLOPS = {
    "B200": 2250, "H200 NVL": 836, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989, "A100": 312,
    "L40S": 362, "L4": 121, "A40": 150, "A10G": 70, "A10": 125, "RTX 5090": 209, "RTX 4090": 165, "RTX 3090": 71,
}  # fmt: skip


@dataclass(frozen=True)
class Card:
    """What matters of a CUDA device."""

    name: str
    memory_bytes: int
    capability: tuple[int, int]


def card_at(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    return Card(properties.name, properties.total_memory, (properties.major, properties.minor))


def peak_flops(card: Card) -> float | None:
    words = set(re.split(r"[ -]", card.name))
    if words & {"Laptop", "Ti", "MIG"}:  # these share a name with another chip, or are a slice of one
        return None
    return next(
        (1e12 * peak for name, peak in PEAK_TERAFLOPS.items() if words.issuperset(name.split())), None
    )


def has_kernels_for(card: Card) -> bool:
    """torch calls a card available even if it was built for newer ones only, or for older ones."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = card.capability
    # Machine code (sm) runs within its generation, and PTX (compute) on any later card too.
    return not built or any(
        int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major)
        for kind, number in built
    )


def driver() -> tuple[str, str] | None:
    """The first GPU's name and its driver's version, whether or not torch can use them."""
    name, _, version = _ask_driver("name,driver_version").rpartition(",")
    return (name.strip(), version.strip()) if name else None


@cache
def _ask_driver(fields: str) -> str:
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            query = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
            answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
            return answer.partition("\n")[0]
    return ""


def _is_blackwell_or_later() -> bool:
    """A driver that is too old to know the capability is too old for such a card."""
    major = _ask_driver("compute_cap").partition(".")[0]
    return major.isdigit() and int(major) >= BLACKWELL


def why_unused() -> str | None:
    """For a job that runs without CUDA: what stands in the way, if this machine has an NVIDIA GPU."""
    if torch.cuda.is_available():
        card = card_at(0)
        if has_kernels_for(card):
            return None
        build = "13.0 or later" if card.capability[0] >= BLACKWELL else "12.6"
        return f"This build of torch has no kernels for the {card.name}. {OTHER_BUILD.format(build)}"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (found := driver()) is None:
        return None
    name, version = found
    is_new = _is_blackwell_or_later()
    if torch.version.cuda is None:
        build = "13.0 or later" if is_new else "12.6 or later"
        return f"This build of torch is for CPUs only, so the {name} is unused. {OTHER_BUILD.format(build)}"
    needed = OLDEST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    if int(version.partition(".")[0]) < needed:
        fix = "Update the driver." if is_new else f"{OTHER_BUILD.format('12.6')} Or update the driver."
        return (
            f"The {name} is unused: torch is built for CUDA {torch.version.cuda}, which needs driver {needed} or "
            f"later, and this one is {version}. {fix}"
        )
    return f"torch cannot open the {name}. Check CUDA_VISIBLE_DEVICES, and that a container was started with its GPUs."


def configure_allocator() -> None:
    """Ragged batches fragment fixed segments. Expandable ones do not exist on Windows, and fail on WSL2."""
    is_plain_linux = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    if is_plain_linux and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # read when CUDA starts


@contextmanager
def free_gpu(sweep: Path) -> Iterator[int]:
    """The index of a GPU that no other job of the sweep is using, or else of one that the fewest are."""
    count = torch.cuda.device_count()
    if count < 2:
        yield 0
        return
    view = digest(platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    for seat in itertools.count():
        lock = FileLock(sweep / ".gpus" / f"{view}-{seat}.lock", blocking=False)
        with suppress(Timeout):
            lock.acquire()
            break
    try:
        yield seat % count
    finally:
        lock.release()
