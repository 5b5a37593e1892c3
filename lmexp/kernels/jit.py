"""What the CPU kernels share. numba brings its own compiler, and caches what it has compiled."""

from typing import Any

import numba
import torch
from numba import extending

COMPILE: dict[str, Any] = {"error_model": "numpy", "nogil": True, "cache": True}
intrinsic: Any = extending.intrinsic  # whose annotations take the first argument for the caller's


def use_torch_threads() -> None:
    """Give the kernels that this thread calls as many threads as torch has."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # numba's start resets OpenMP's count, which is torch's too
        torch.set_num_threads(threads)


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    """A tensor's `data_ptr()`, as `numba.carray` takes it."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.int64), build


@intrinsic
def add_atomically(typing: Any, address: Any, amount: Any) -> Any:
    """To the int64 at `address`. Gives the value that it had."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        return builder.atomic_rmw("add", target, arguments[1], "monotonic")

    return numba.int64(numba.int64, numba.int64), build
