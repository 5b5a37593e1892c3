"""A training step with a user's MLP that equals SwiGLU, beside the built-in one, at size=tiny and size=small."""

from functools import partial

from timing import alternate, parser, report
from tiny_step import LENGTH, MODELS, ROWS, whole_step

# isort: split
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmexp import AdamW
from lmexp.runtime.hardware import Hardware

SIZES = {"tiny": {"dim": 128, "num_layers": 4}, "small": {"dim": 256, "num_layers": 8}}


class OwnSwiGLU(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.gate = nn.Linear(dim, hidden_dim, bias=False)
        self.up = nn.Linear(dim, hidden_dim, bias=False)
        self.down = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


if __name__ == "__main__":
    args = parser(__doc__, rounds=30).parse_args()
    hardware = Hardware("cpu" if args.device.type == "cpu" else "auto")
    print(f"{ROWS} × {LENGTH} tokens, {hardware.name}, {hardware.precision}")
    for size, dimensions in SIZES.items():
        for name, model_class in MODELS.items():
            build = partial(model_class, **dimensions)
            contenders = {}
            for label, mlp in ("built-in", "swiglu"), ("the user's", OwnSwiGLU):
                torch.manual_seed(0)
                contenders[label] = whole_step(build(mlp=mlp), AdamW, hardware)
            print(f"\n{name}, size={size}")
            report(alternate(contenders, args.rounds), "built-in", ROWS * LENGTH)
