"""One optimizer step over 50M fp32 parameters: LuminaV beside luminamoon and fused AdamW."""

import luminamoon
import torch
from timing import alternate, parser, report

from lmexp import AdamW, LuminaV

SHAPES = [(32000, 512), *[(512, 512), (512, 512), (1536, 512), (1536, 512), (512, 1536), (512,)] * 12]


def parameters(device: torch.device) -> list[torch.Tensor]:
    params = [torch.nn.Parameter(0.02 * torch.randn(shape, device=device)) for shape in SHAPES]
    for param in params:
        param.grad = 1e-3 * torch.randn_like(param)
    return params


if __name__ == "__main__":
    args = parser(__doc__, rounds=15).parse_args()
    optimizers = {"lmexp LuminaV": LuminaV, "luminamoon": luminamoon.LuminaV, "fused AdamW": AdamW}
    steps = {name: build(parameters(args.device)).step for name, build in optimizers.items()}
    print(f"{sum(torch.Size(shape).numel() for shape in SHAPES):,} parameters on {args.device}")
    report(alternate(steps, args.rounds), peer="luminamoon")
