"""A pretend accelerator: CPU numbers behind another device's name. Importing this changes the whole process.

It refuses what a real one does, mixed devices and float64, and counts what costs time on one. Jobs get it as
their device, whatever `hardware=` says. Code that asks `is_cuda` does not run.
"""

import re
from collections import Counter
from contextlib import nullcontext

import torch
from torch.distributed.checkpoint import filesystem
from torch.utils import _foreach_utils, backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from lmexp.runtime.hardware import Hardware

aten = torch.ops.aten
TRANSFERS = (aten._to_copy.default, aten.copy_.default, aten._copy_from.default)
# The host must wait for these to learn a number or a shape.
WAITING = (
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.nonzero.default,
    aten.masked_select.default,
)
TAKE_CPU_INDICES = (
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
)
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)  # attention too is made of these here

counts = Counter()  # launches and blocking_transfers
shapes = set()  # of the products


class Backend(backend_registration._DummyBackendModule):
    # Its random numbers come from the CPU's generator.
    get_rng_state = staticmethod(lambda device=None: torch.zeros(1))
    set_rng_state = manual_seed = synchronize = empty_cache = staticmethod(lambda *arguments: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


backend_registration._setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE = torch.device("pretend", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers):
        if (
            numbers.dtype == torch.float64 and numbers.ndim
        ):  # torch's loss scaler uses one number, except on MPS
            raise TypeError("The pretend accelerator has no float64, as MPS has none.")
        layout = {
            "strides": numbers.stride(),
            "storage_offset": numbers.storage_offset(),
            "dtype": numbers.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device=DEVICE, **layout)
        tensor.numbers = numbers
        return tensor

    def __repr__(self):
        return f"OnDevice({self.numbers})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return run(operator, *arguments, **options or {})


def run(operator, *arguments, **options):
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose(*arguments, **options)  # inference mode passes these on whole
    if operator is aten._copy_from.default:
        operator, arguments = aten.copy_.default, (arguments[1], arguments[0], *arguments[2:])
    tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
    stays = (options.get("device") or DEVICE).type == DEVICE.type
    account(operator, arguments, options, tensors, stays)

    wrappers = {id(each.numbers): each for each in tensors if isinstance(each, OnDevice)}
    inner, inner_options = tree_map(lambda each: getattr(each, "numbers", each), (arguments, options))
    result = operator(
        *inner, **inner_options | ({"device": torch.device("cpu")} if "device" in options else {})
    )
    if not stays or (operator is aten.copy_.default and not isinstance(arguments[0], OnDevice)):
        return result

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if operator._schema.is_mutable and id(value) in wrappers and wrappers[id(value)].shape == value.shape:
            return wrappers[id(value)]
        return OnDevice(value)

    with torch.inference_mode(arguments[0].is_inference()) if operator.is_view else nullcontext():
        return tree_map(wrap, result)


def account(operator, arguments, options, tensors, stays):
    on_host = [each for each in tensors if not isinstance(each, OnDevice)]
    if operator in TRANSFERS:
        is_download = not stays or (operator is aten.copy_.default and not isinstance(arguments[0], OnDevice))
        is_queued = options.get("non_blocking") or arguments[2:] == (True,)
        counts["blocking_transfers"] += is_download or (bool(on_host) and not is_queued)
    elif operator in TAKE_CPU_INDICES and isinstance(arguments[0], OnDevice):
        waits = (each is not None and (each.is_cpu or each.dtype == torch.bool) for each in arguments[1])
        counts["blocking_transfers"] += sum(waits)
        on_host = [each for each in arguments[2:3] if each.is_cpu]
    if operator not in TRANSFERS and "device" not in options and any(each.ndim for each in on_host):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} got one on the CPU."
        )
    counts["blocking_transfers"] += operator in WAITING
    counts["launches"] += not operator.is_view and not re.search("empty|_unsafe_view", operator.name())
    if operator in PRODUCTS:
        shapes.add(tuple(tuple(each.shape) for each in tensors))


library = torch.library.Library("aten", "IMPL")
for name in "empty.memory_format", "empty_strided", "_copy_from", "arange.start_step", "eye.m", "eye":
    packet, _, overload = name.partition(".")
    known = getattr(getattr(aten, packet), overload or "default")
    library.impl(name, lambda *a, known=known, **k: run(known, *a, **k), "PrivateUse1")
autocast = torch.library.Library("_", "IMPL")  # it casts nothing, but fp16's loss scaling runs
autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_foreach_utils._foreach_supported_types.append(OnDevice)
torch.__future__.set_swap_module_params_on_conversion(True)  # or moving a model would untie its weights

filesystem._OverlappingCpuLoader = lambda read, **_: filesystem._SerialCpuLoader(read)  # it has no streams

choose_hardware = Hardware.__init__


def choose_pretend(self, *arguments, **options):
    choose_hardware(self, *arguments, **options)
    self.device, self.name = DEVICE, "pretend"


choose_pretend.__wrapped__ = choose_hardware  # whose signature checks the settings
Hardware.__init__ = choose_pretend
