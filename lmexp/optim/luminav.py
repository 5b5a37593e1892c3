"""LuminaV as a torch optimizer. The update rule itself is in `kernels/luminav_rule.py`."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lmexp.checks import NonNegative, Positive, Rate, UserError
from lmexp.kernels.luminav import Kernel, eager_updates, fastest_kernel, has_fused_kernel
from lmexp.kernels.luminav_rule import Update
from lmexp.runtime.seeds import derive_seed

MASK_SCALE_DECAY = {1: 0.95, 2: 0.8}  # by buffer


class LuminaV(torch.optim.Optimizer):
    """A tanh-limited, cautious Nesterov optimizer.

    `buffer=1` keeps no second moment. `execution="fused"` makes one pass over memory, on a CPU or CUDA;
    `"auto"` does so wherever it can. bf16 and fp16 parameters have no master copy: they are written
    back with stochastic rounding, seeded by `seed` (by default torch's initial seed) and the step.
    """

    rounds_stochastically = True
    # torch wraps these only to hide them from its compiler, and the wrappers take a second to import it.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.Optimizer.zero_grad)

    def __init__(
        self,
        params: ParamsT,
        lr: NonNegative = 8e-4,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.08,
        tau: Positive = 0.8,
        buffer: Literal[1, 2] = 2,
        cautious: bool = True,
        execution: Literal["auto", "fused", "eager"] = "auto",
        bound: bool = True,
        seed: int | None = None,
    ) -> None:
        rules = {
            "lr and weight_decay must not be negative": lr >= 0 and weight_decay >= 0,
            "betas must be two numbers in [0, 1)": len(betas) == 2 and all(0 <= beta < 1 for beta in betas),
            "eps and tau must be positive": eps > 0 and tau > 0,
            "buffer must be 1 or 2": buffer in (1, 2),
            "execution must be auto, fused or eager": execution in ("auto", "fused", "eager"),
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"LuminaV: {rule}.")
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            "tau": tau,
            "buffer": buffer,
            "cautious": cautious,
            "execution": execution,
            "bound": bound,
            "seed": torch.initial_seed() if seed is None else seed,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        work: dict[Kernel, list[tuple[Tensor, Update]]] = {}
        members = [(group, param) for group in self.param_groups for param in group["params"]]
        for index, (group, param) in enumerate(members):
            if param.grad is not None:
                update = self._begin_update(param, group, index)
                work.setdefault(_choose_kernel(update, group["execution"]), []).append((param, update))
        agreeing: dict[Tensor, tuple[Update, Tensor]] = {}
        for kernel, pairs in work.items():
            counts = kernel([update for _, update in pairs])
            for (param, update), count in zip(pairs, counts, strict=True):
                # The fused kernels write behind autograd's back.
                torch.autograd.graph.increment_version(param)
                if update.cautious:
                    agreeing[param] = update, count
        for device in dict.fromkeys(param.device for _, param in members):
            # In the order of the parameters, which all processes share; their kernels may differ.
            params = [param for _, param in members if param in agreeing and param.device == device]
            if params:
                self._track_mask_scales(params, [agreeing[param] for param in params])
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # The base class casts state to each parameter's type, but it is fp32 beside bf16 weights too.
        saved_ids = (index for group in state_dict["param_groups"] for index in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        for index, param in zip(saved_ids, params, strict=True):
            for name, value in state_dict["state"].get(index, {}).items():
                if isinstance(value, Tensor):
                    self.state[param][name] = value.to(param.device, torch.float32, copy=True)

    def _begin_update(self, param: Tensor, group: dict[str, Any], index: int) -> Update:
        assert param.grad is not None
        if param.grad.is_sparse or param.is_complex():
            raise UserError("LuminaV needs real parameters with dense gradients.")
        state = self.state[param]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(param, dtype=torch.float32)
            state["mask_scale"] = torch.ones((), dtype=torch.float32, device=param.device)
        if group["buffer"] == 2 and "exp_avg_sq" not in state:
            state["exp_avg_sq"] = torch.zeros_like(param, dtype=torch.float32)
        state["step"] += 1
        update = Update(
            param=_local(param.detach()),
            grad=_local(param.grad),
            exp_avg=_local(state["exp_avg"]),
            exp_avg_sq=_local(state["exp_avg_sq"]) if group["buffer"] == 2 else None,
            mask_scale=state["mask_scale"],
            step=state["step"],
            lr=float(group["lr"]),
            noise_key=(derive_seed(group["seed"], state["step"], index) + _first_element(param)) % 2**32,
            **{name: group[name] for name in ("betas", "eps", "weight_decay", "tau", "cautious", "bound")},
        )
        if update.cautious and update.step == 1:
            # The first step has no earlier mask to go by, but with empty moments u has the sign of g.
            moving = (update.grad.isfinite() & (update.grad != 0)).sum()
            update.mask_scale.copy_(_mask_scales([param], [moving])[0])
        return update

    def _track_mask_scales(self, params: list[Tensor], outcomes: list[tuple[Update, Tensor]]) -> None:
        updates = [update for update, _ in outcomes]
        now = _mask_scales(params, [count for _, count in outcomes])
        weights = [1 - MASK_SCALE_DECAY[1 if update.exp_avg_sq is None else 2] for update in updates]
        torch._foreach_lerp_([update.mask_scale for update in updates], list(now.unbind()), weights)


def _mask_scales(params: list[Tensor], agreeing: list[Tensor]) -> Tensor:
    """1 / max(mean(mask), 0.5) for each parameter, over the whole tensor where FSDP has sharded it."""
    counts = torch.stack(agreeing)
    if mesh := getattr(params[0], "device_mesh", None):
        torch.distributed.all_reduce(counts, group=mesh.get_group())
    sizes = _sizes(tuple(max(param.numel(), 1) for param in params), counts.device)
    return (counts / sizes).clamp_(min=0.5).reciprocal_()


@lru_cache(maxsize=256)
def _sizes(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since sending them to the device on each step would make the host wait."""
    return torch.tensor(sizes).to(device)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor


def _first_element(param: Any) -> int:
    """Where this process's shard starts, so that rounding noise does not depend on the sharding."""
    if not hasattr(param, "device_mesh"):
        return 0
    rows = -(-len(param) // param.device_mesh.size())
    return param.device_mesh.get_local_rank() * rows * (param.numel() // len(param))


def _choose_kernel(update: Update, execution: str) -> Kernel:
    if execution == "fused" and not has_fused_kernel(update):
        raise UserError(
            f"LuminaV has no fused step for this {update.param.dtype} tensor on {update.param.device}. It needs "
            "contiguous fp32 or bf16, on a CPU or CUDA. Use execution=auto."
        )
    return eager_updates if execution == "eager" else fastest_kernel(update)
