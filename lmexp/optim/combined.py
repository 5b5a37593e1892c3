"""Several optimizers as one, each on parameters of its own."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch


class Combined(torch.optim.Optimizer):
    """The parts share this one's groups and state, so schedules and checkpoints need not know of them."""

    def __init__(self, parts: Sequence[torch.optim.Optimizer]) -> None:
        self.parts = parts
        groups = [group for part in parts for group in part.param_groups]
        super().__init__(groups, {"lr": parts[0].defaults.get("lr")})
        self._link()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_groups = iter(state_dict["param_groups"])
        for part in self.parts:
            groups = list(itertools.islice(saved_groups, len(part.param_groups)))
            own = {index for group in groups for index in group["params"]}
            state = {index: entry for index, entry in state_dict["state"].items() if index in own}
            part.load_state_dict({"state": state, "param_groups": groups})
        self._link()

    def _link(self) -> None:
        self.param_groups = [group for part in self.parts for group in part.param_groups]
        self.state = defaultdict(dict)
        for part in self.parts:
            self.state.update(part.state)
            part.state = self.state


def name_of(optimizer: torch.optim.Optimizer) -> str:
    parts = optimizer.parts if type(optimizer) is Combined else [optimizer]
    return " with ".join(type(part).__name__ for part in parts)
