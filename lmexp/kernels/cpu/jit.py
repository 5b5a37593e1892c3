"""What the CPU kernels share. numba brings its own compiler, and caches what it has compiled."""

from typing import Any

import numba
import numpy as np
import torch
from numba import carray, extending, float32, int32

COMPILE: dict[str, Any] = {"error_model": "numpy", "nogil": True, "cache": True}
# Sums may be reordered, which lets them vectorize. Not "nnan" or "ninf": what is not finite must stay so.
VECTORIZED: dict[str, Any] = COMPILE | {"fastmath": {"contract", "nsz", "reassoc"}}
# For what only other kernels call. It is compiled into them, and needs no wrapper for Python.
HELPER: dict[str, Any] = VECTORIZED | {"cache": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
intrinsic: Any = extending.intrinsic  # whose annotations take the first argument for the caller's


def use_torch_threads() -> int:
    """Give the kernels that this thread calls as many threads as torch has. Returns their number."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # numba's start resets OpenMP's count, which is torch's too
        torch.set_num_threads(threads)
    return numba.get_num_threads()


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    """A tensor's `data_ptr()`, as `numba.carray` takes it."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.int64), build


@intrinsic
def add_atomically(typing: Any, address: Any, amount: Any) -> Any:
    """To the int64 at `address`. Returns the value that it had."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        return builder.atomic_rmw("add", target, arguments[1], "acq_rel")

    return numba.int64(numba.int64, numba.int64), build


@intrinsic
def load_atomically(typing: Any, address: Any) -> Any:
    """The int64 at `address`. What other threads wrote before they added to it can be read afterwards."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        return builder.load_atomic(builder.inttoptr(arguments[0], kind.as_pointer()), "acquire", 8, typ=kind)

    return numba.int64(numba.int64), build


@numba.njit(**HELPER)
def floats(address: int, shape: Any) -> Any:
    """The fp32 array at `address`. It has no reference count for threads to contend over."""
    return carray(pointer(address), shape, np.float32)


@numba.njit(inline="always", **HELPER)
def exp(x: Any) -> Any:
    """To within 1e-6 of the result. A loop with it vectorizes, which one with numba's own does not."""
    x = min(max(x, float32(-87)), float32(88))
    octaves = np.rint(x * float32(1.442695041))
    r = x - octaves * float32(0.6931471806)
    tail = float32(1 / 24) + r * (float32(1 / 120) + r * float32(1 / 720))
    series = float32(1) + r * (float32(1) + r * (float32(1 / 2) + r * (float32(1 / 6) + r * tail)))
    return series * np.int32(int32(int32(octaves) + int32(127)) << int32(23)).view(np.float32)
