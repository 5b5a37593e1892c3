"""From the `hardware` settings and the machine to a device, a precision and a micro-batch size."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil
import torch

from lmexp.checks import Count, UserError
from lmexp.runtime import gpus, processes
from lmexp.runtime.gpus import Card
from lmexp.runtime.threads import thread_count, usable_cores

T = TypeVar("T")
Tier = Literal["cpu", "mps", "budget", "entry", "pro", "high", "ultra"]
Precision = Literal["fp32", "bf16", "fp16", "pure_bf16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The least memory of each GPU tier in 10⁹ bytes, so that a "12 GB" card that reports 11.7 GiB counts as 12.
TIER_GIGABYTES: dict[Tier, int] = {"ultra": 75, "high": 30, "pro": 20, "entry": 12, "budget": 0}
# For a model of REFERENCE_SIZE; smaller models take more tokens at once.
TIER_TOKENS: dict[Tier, int] = {"budget": 2048, "entry": 4096, "pro": 8192, "high": 16384, "ultra": 32768}
REFERENCE_SIZE = 1280 * 24  # width × layers
LAPTOP_TOKENS = 2048  # more is no faster on a CPU, and only takes memory
FROZEN_TOKENS = 512  # with an adapter, a pass has no large gradients to add up, so a short one is as fast
MAX_TOKENS = 131072
SMALLEST_FOR_MPS = 128 * 4  # up to size=tiny, launching a kernel takes longer than its work
SMALLEST_FOR_CPU_BF16 = 512 * 12  # from size=base on, matmuls are most of a step
TINY_ON_CPU = "A model this small is trained on the CPU. To try the GPU, add hardware=mps."


def tier_of(card: Card) -> Tier:
    return next(tier for tier, least in TIER_GIGABYTES.items() if card.memory_bytes >= least * 1e9)


def precision_of(card: Card) -> Precision:
    # Cards before Ampere claim bf16 but emulate it, and those before Volta have no fast fp16 either.
    if card.capability >= (8, 0):
        return "bf16"
    return "fp16" if card.capability >= (7, 0) else "fp32"


def cpu_has_bf16() -> bool:
    """AVX-512 BF16, which every processor with AMX has too. Without it, bf16 is many times slower than fp32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def micro_batch_tokens_of(tier: Tier, width: int, layers: int) -> int:
    if tier not in TIER_TOKENS:
        return LAPTOP_TOKENS
    tokens = max(1, TIER_TOKENS[tier] * REFERENCE_SIZE // (width * layers))
    return min(1 << (tokens.bit_length() - 1), MAX_TOKENS)


def probe_card(index: int) -> Card | None:
    if not torch.cuda.is_available():
        return None
    if index >= torch.cuda.device_count():
        raise UserError(f"This node has {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
    card = gpus.card_at(index)
    return card if gpus.has_kernels_for(card) else None


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """To the device without waiting for it. Not on MPS, which would read the tensor after it is freed."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


class Hardware:
    """The device of this process and how to compute on it. `auto` and None are resolved by probing."""

    def __init__(
        self,
        tier: Tier | Literal["auto"] = "auto",
        precision: Precision | Literal["auto"] = "auto",
        micro_batch_tokens: Count | None = None,
        activation_checkpointing: bool | None = None,
        parallel: Literal["ddp", "fsdp"] = "ddp",
        gpu: int = 0,
        model_size: int | None = None,
        threads: Count | None = None,
    ) -> None:
        """torchrun's local rank outranks `gpu`. `model_size` is width × layers, if that is known yet."""
        gpus.configure_allocator()
        index = int(os.environ.get("LOCAL_RANK", gpu))
        card = None if tier in ("cpu", "mps") else probe_card(index)
        has_mps = torch.backends.mps.is_available()
        self.note = gpus.why_unused() if card is None and tier not in ("cpu", "mps") else None  # for the user
        if tier == "auto" and card:
            tier = tier_of(card)
        elif tier == "auto" and has_mps and processes.count() == 1:  # MPS has no process groups
            is_tiny = model_size is not None and model_size <= SMALLEST_FOR_MPS
            tier = "cpu" if is_tiny else "mps"
            self.note = TINY_ON_CPU if is_tiny else None
        elif tier == "auto":
            tier = "cpu"
        if (tier == "mps" and not has_mps) or (tier in TIER_TOKENS and card is None):
            needs = "Apple silicon" if tier == "mps" else "a CUDA GPU"
            raise UserError(
                f"hardware={tier} needs {needs}, and torch finds none here. {self.note or 'Use hardware=auto.'}"
            )

        self.tier: Tier = tier
        self.device = torch.device("cuda", index) if card else torch.device(tier)
        self.threads = min(threads or torch.get_num_threads(), torch.get_num_threads())
        self._thread_limit = threads
        built_in = "Apple GPU" if tier == "mps" else f"CPU, {self.threads} threads"
        self.name = card.name if card else built_in
        if precision == "auto" and card:
            self.precision: Precision = precision_of(card)
        elif precision == "auto":
            is_large = tier == "cpu" and (model_size or 0) >= SMALLEST_FOR_CPU_BF16
            self.precision = "bf16" if is_large and cpu_has_bf16() else "fp32"
        else:
            self.precision = precision
        self.peak_flops = gpus.peak_flops(card) if card and self.precision != "fp32" else None  # each second
        self.parallel = parallel
        self._micro_batch_tokens = micro_batch_tokens
        self._activation_checkpointing = activation_checkpointing
        self.make_current()
        if card:
            torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")  # high is TF32

    def make_current(self) -> None:
        """For this thread, which would otherwise use the first GPU."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def alone(self, work: Callable[[], T]) -> T:
        """Long work for the first process, which gets the others' cores. torchrun gives each process one thread.

        The others wait here, and not in NCCL, whose timeout is ten minutes.
        """
        if processes.count() == 1:
            return work()
        with thread_count(min(self._thread_limit or usable_cores(), usable_cores())):
            return processes.on_main(work)

    @property
    def sharded(self) -> bool:
        return self.parallel == "fsdp" and processes.count() > 1

    @property
    def inference_dtype(self) -> torch.dtype:
        """Without an optimizer, weights need no more precision than the arithmetic has."""
        return DTYPES[self.precision.removeprefix("pure_")]

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "pure_bf16" else torch.float32

    def autocast(self) -> AbstractContextManager[Any]:
        mixed = self.precision in ("bf16", "fp16")
        return torch.autocast(self.device.type, self.inference_dtype) if mixed else nullcontext()

    def micro_batch_tokens(self, width: int, layers: int, is_frozen: bool = False) -> int:
        if self._micro_batch_tokens:
            return self._micro_batch_tokens
        if is_frozen and self.tier == "cpu":
            return FROZEN_TOKENS
        return micro_batch_tokens_of(self.tier, width, layers)

    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return gpus.card_at(self.device.index).memory_bytes
        return machine_memory_bytes()

    def activation_checkpointing(self, width: int, layers: int) -> bool:
        if self._activation_checkpointing is not None:
            return self._activation_checkpointing
        return self.tier in ("budget", "entry", "pro", "high") and width * layers >= REFERENCE_SIZE

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def reset_peak_memory(self) -> None:
        """Start a new measurement: the jobs of a sweep share one process."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        elif os.access("/proc/self/clear_refs", os.W_OK):
            Path("/proc/self/clear_refs").write_text("5")

    def peak_memory_bytes(self) -> int:
        """Allocated by torch on a GPU; the resident size of the process on a CPU."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        if sys.platform == "linux":
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def machine_memory_bytes() -> int:
    """Or a container's share of it."""
    machine = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return machine if limit == "max" else min(machine, int(limit))


def free_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    unused = machine_memory_bytes() - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, max(unused, 0))


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception class for it; the CPU and MPS allocators raise RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    text = str(error)
    return isinstance(error, RuntimeError) and ("can't allocate memory" in text or "out of memory" in text)
