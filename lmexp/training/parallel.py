"""One model on several processes: a replica in each, or a shard in each."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lmexp.models.base import LanguageModel
from lmexp.models.formats.folder import build_empty
from lmexp.models.formats.weights import distinct_weights
from lmexp.runtime import processes
from lmexp.runtime.hardware import Hardware

BUCKET_ELEMENTS = 1 << 24


class DataParallel:
    """Data parallelism with one sum of the gradients per step; alone, it does nothing.

    torch's DistributedDataParallel communicates during the backward pass, so a process that runs out of
    memory there strands the others. Summing afterwards lets each redo its share by itself.
    """

    gradient_scale = 1

    def __init__(self, model: LanguageModel, hardware: Hardware) -> None:
        self.model = model.to(hardware.device, hardware.weight_dtype)
        self.group = processes.device_group(hardware.device) if processes.count() > 1 else None
        if self.group:
            for weight in distinct_weights(model).values():
                if weight.requires_grad or not model.adapter_base:
                    dist.broadcast(weight.detach(), src=0, group=self.group)

    def sum_gradients(self) -> None:
        if not self.group:
            return
        params = [param for param in self.model.parameters() if param.requires_grad]
        # A parameter that no process used keeps no gradient, as it would on one process.
        used = processes.total(torch.tensor([int(param.grad is not None) for param in params])).tolist()
        buckets: list[list[Tensor]] = [[]]
        for param in (param for param, count in zip(params, used, strict=True) if count):
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            if sum(grad.numel() for grad in buckets[-1]) >= BUCKET_ELEMENTS:
                buckets.append([])
            buckets[-1].append(param.grad)
        for bucket in buckets:
            flat = torch.cat([grad.flatten() for grad in bucket])
            dist.all_reduce(flat, group=self.group)
            for grad, summed in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
                grad.copy_(summed.view(grad.shape))

    def whole_model(self) -> LanguageModel:
        """An ordinary model with the current weights. All processes call this; the first may use it."""
        return self.model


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
        gathered = torch.bfloat16 if hardware.precision == "bf16" else None
        policy = MixedPrecisionPolicy(gathered, gathered and torch.float32, cast_forward_inputs=False)
        for block in model.blocks if model.calls_blocks_once else ():
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh, mp_policy=policy)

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
            whole.examine()
        return whole
