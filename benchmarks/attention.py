"""One layer's attention at size=base, forward and backward: lmexp's beside torch's kernel on the whole square."""

from functools import partial

import torch
import torch.nn.functional as F
from timing import alternate, parser, report

from lmexp.models.attention import DocumentAttention
from lmexp.models.xonelm.attention import ChunkAttention, Window

HEADS, KV_HEADS, HEAD_DIM, HUB, CHUNK = 8, 4, 64, 512, 1024


def both_passes(attend, *inputs: torch.Tensor) -> None:
    output = attend(*inputs)
    torch.autograd.grad(output, inputs, output.detach())


def whole_square(query, key, value, mask) -> torch.Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)


def llama(length: int, window: int | None, new) -> dict:
    inputs = new(length, HEADS, HEAD_DIM), new(length, KV_HEADS, HEAD_DIM), new(length, KV_HEADS, HEAD_DIM)
    device = inputs[0].device
    mask = window and torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)
    ours = partial(DocumentAttention([length], device), window=window)
    return {
        "lmexp": partial(both_passes, ours, *inputs),
        "torch": partial(both_passes, partial(whole_square, mask=mask), *inputs),
    }


def xonelm(new) -> dict:
    """A second chunk. Its plain twin already gives torch's kernel a block of queries at a time."""
    attention = ChunkAttention([CHUNK], Window(HEADS, HUB, CHUNK), [CHUNK])
    inputs = new(1, HUB, HEAD_DIM), new(1, CHUNK, HEAD_DIM), new(CHUNK, HEADS, HEAD_DIM), new(CHUNK, HEAD_DIM)
    return {
        "lmexp": partial(both_passes, partial(attention, scale=0.125), *inputs),
        "torch": partial(both_passes, partial(attention._in_blocks, scale=0.125), *inputs),
    }


if __name__ == "__main__":
    arguments = parser(__doc__, rounds=5)
    arguments.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default, bfloat16 on a GPU")
    args = arguments.parse_args()
    dtype = getattr(torch, args.dtype or ("float32" if args.device.type == "cpu" else "bfloat16"))

    def new(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=args.device, dtype=dtype, requires_grad=True)

    cases = {f"causal, {length} tokens": llama(length, None, new) for length in (1024, 2048)}
    cases |= {f"a window of 512, {length} tokens": llama(length, 512, new) for length in (2048, 4096, 8192)}
    cases["XoneLM's hub and window, 1024 tokens"] = xonelm(new)
    for name, contenders in cases.items():
        print(name)
        report(alternate(contenders, args.rounds), "torch")
