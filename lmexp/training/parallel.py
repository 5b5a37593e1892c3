"""One model on several processes: a replica in each, or a shard in each."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.models.base import LanguageModel
from lmexp.models.formats.empty import build_empty
from lmexp.models.formats.weights import distinct_weights
from lmexp.models.parts import has_user_parts
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware

BUCKET_ELEMENTS = 1 << 22


class DataParallel:
    """Data parallelism with one sum of the gradients per step; alone, it does nothing.

    As in torch's DistributedDataParallel, a bucket is sent as soon as the step's last backward pass has completed
    it. Unlike there, a process that runs out of memory can redo its share alone: the buckets that it has sent were
    whole, so it sends only the rest.
    """

    gradient_scale = 1

    def __init__(self, model: LanguageModel, hardware: Hardware) -> None:
        self.model = model.to(hardware.device, hardware.weight_dtype)
        self.group = processes.device_group(hardware.device) if processes.count() > 1 else None
        self._params = [param for param in model.parameters() if param.requires_grad]
        self._buckets = _buckets(self._params[::-1])  # in the order in which a backward pass completes them
        self._sent: list[tuple[Tensor, Any]] = []  # each bucket's flat gradients, and the work that sums them
        self._complete: set[Tensor] | None = None  # during a last backward pass
        if self.group:
            for weight in distinct_weights(model).values():
                if weight.requires_grad or not model.adapter_base:
                    dist.broadcast(weight.detach(), src=0, group=self.group)
            for param in self._params:
                param.register_post_accumulate_grad_hook(self._on_gradient)

    @contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        self._complete = set() if is_last else None
        try:
            yield
        finally:
            self._complete = None

    def sum_gradients(self) -> None:
        if not self.group:
            return
        is_used = torch.tensor([int(param.grad is not None) for param in self._params])
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for bucket, (flat, work) in zip(self._buckets, self._sent, strict=True):
            work.wait()
            _view_gradients(bucket, flat)
        self._sent = []
        # A parameter that no process used keeps no gradient, as it would on one process.
        for param, users in zip(self._params, processes.total(is_used).tolist(), strict=True):
            if not users:
                param.grad = None

    def _on_gradient(self, param: Tensor) -> None:
        """Every process sends the buckets in the same order."""
        if self._complete is None:
            return
        self._complete.add(param)
        for bucket in self._buckets[len(self._sent) :]:
            if not self._complete.issuperset(bucket):
                break
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        flat = torch.cat(
            [(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in bucket]
        )
        _view_gradients(bucket, flat)  # which frees the separate ones
        self._sent.append((flat, dist.all_reduce(flat, group=self.group, async_op=True)))

    def whole_model(self) -> LanguageModel:
        """An ordinary model with the current weights. All processes call this; the first may use it."""
        return self.model


def _buckets(params: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    for param in params:
        if not buckets or sum(each.numel() for each in buckets[-1]) >= BUCKET_ELEMENTS:
            buckets.append([])
        buckets[-1].append(param)
    return buckets


def _view_gradients(params: Sequence[Tensor], flat: Tensor) -> None:
    for param, part in zip(params, flat.split([param.numel() for param in params]), strict=True):
        param.grad = part.view(param.shape)


class FullySharded:
    """FSDP2. It averages gradients as they are made, so the loss is scaled to turn that into a sum."""

    def __init__(self, model: LanguageModel, hardware: Hardware) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.model = model.to(dtype=hardware.weight_dtype)
        self.gradient_scale = processes.count()
        self._adapted = copy.deepcopy(self.model) if model.adapter_base else None  # no config could build it
        self._class, self._dtype = type(model), hardware.weight_dtype
        mesh = DeviceMesh.from_group(processes.device_group(hardware.device), hardware.device.type)
        # Weights are gathered in bf16, which halves the traffic, and gradients are summed in fp32. Not in fp16,
        # whose range is too small for the residual stream that would then be in it too.
        dtype = torch.bfloat16 if hardware.precision == "bf16" else None
        reduce_dtype = torch.float32 if dtype else None
        policy = MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False)
        if model.calls_blocks_once:
            for block in model.blocks:
                fully_shard(block, mesh=mesh, mp_policy=policy)
        sharded = fully_shard(model, mesh=mesh, mp_policy=policy)
        # A user's part may skip an expert on one process only, yet all must send the same gradients.
        # Older torch lacks the switch.
        if has_user_parts(model) and hasattr(sharded, "set_reduce_scatter_unused_params"):
            sharded.set_reduce_scatter_unused_params(True)

    def backward_pass(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def sum_gradients(self) -> None:
        pass

    def whole_model(self) -> LanguageModel:
        """On the first process's CPU, since it may not fit on a device."""
        self.model.reshard()  # type: ignore[operator]  # a forward pass without a backward leaves the root whole
        whole = self._adapted or build_empty(self._class, copy.deepcopy(self.model.config)).to(self._dtype)
        whole.source_dtype = self.model.source_dtype
        for name, target in distinct_weights(whole).items():
            if self._adapted and not target.requires_grad:
                continue
            shard: Any = (
                self.model.get_parameter(name) if target.requires_grad else self.model.get_buffer(name)
            )
            gathered = shard.full_tensor() if hasattr(shard, "full_tensor") else shard
            if processes.is_main():
                target.detach().copy_(gathered.detach())
        if not self._adapted and processes.is_main():
            whole.verify_after_load()
        return whole
