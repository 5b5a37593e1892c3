"""Pretraining steps at size=base with fused AdamW: Llama beside transformers and the matmul rate, and XoneLM
beside Llama. A step is random tokens, in documents of each length asked for.
"""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from timing import alternate, parser, report
from transformers import LlamaConfig, LlamaForCausalLM

from lmexp import AdamW, Llama, XoneLM
from lmexp.data.sampler import Sampler
from lmexp.data.store.corpus import Split
from lmexp.kernels.matmul import ONEDNN, linear
from lmexp.runtime.hardware import Hardware
from lmexp.training.objectives.base import NextToken
from lmexp.training.settings import Settings
from lmexp.training.trainer import Trainer

VOCABULARY, DIM, LAYERS, HEADS, KV_HEADS = 32000, 512, 12, 8, 4
LR, SQUARE, MATMULS = 1e-4, 2048, 10


def ours(model: torch.nn.Module, rows: np.ndarray, hardware: Hardware) -> Callable[[], object]:
    count, length = rows.shape
    split = Split(rows.ravel(), rows.ravel(), np.arange(count + 1) * length, np.zeros(count, int))
    sampler = Sampler(split, "chat", count, length - 1, seed=0)  # which keeps documents whole
    trainer, steps = Trainer(model, AdamW, NextToken(0.0), sampler, Settings(), hardware), itertools.count(1)
    return lambda: trainer.step(next(steps), LR)


def theirs(rows: np.ndarray, hardware: Hardware, compiles: bool) -> Callable[[], None]:
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=DIM, intermediate_size=3 * DIM, num_hidden_layers=LAYERS,
        num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = LlamaForCausalLM(config).to(hardware.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    forward = torch.compile(model) if compiles else model
    at_once = max(hardware.micro_batch_tokens(DIM, LAYERS) // (rows.shape[1] - 1), 1)
    micro_batches = torch.from_numpy(rows[:, :-1]).to(hardware.device).split(at_once)

    def step() -> None:
        for ids in micro_batches:
            with hardware.autocast():
                loss = forward(ids, labels=ids).loss / len(micro_batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def matmuls(square: torch.Tensor) -> None:
    for _ in range(MATMULS):
        linear(square, square)


def llama_flops(model: Llama, length: int) -> int:
    """For each token: 6 for each weight, and attention over half of its document, forward and backward."""
    return 6 * model.num_parameters() + 6 * LAYERS * DIM * length


def main() -> None:
    arguments = parser(__doc__, rounds=3)
    arguments.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048])
    arguments.add_argument(
        "--tokens", type=int, default=4096, help="in a step, or one document if that is more"
    )
    arguments.add_argument("--precision", default="auto", help="on a CPU, auto is fp32")
    arguments.add_argument(
        "--compile", action="store_true", help="also time transformers under torch.compile"
    )
    arguments.add_argument(
        "--onednn",
        action="store_true",
        help="let lmexp call oneDNN in fp32 on AMD, where transformers has MKL",
    )
    args = arguments.parse_args()
    ONEDNN.is_avoided = not args.onednn
    hardware = Hardware("cpu" if args.device.type == "cpu" else "auto", args.precision)
    square = torch.randn(SQUARE, SQUARE, device=hardware.device, dtype=hardware.inference_dtype)

    for length in args.lengths:
        rows = np.random.default_rng(0).integers(VOCABULARY, size=(max(args.tokens // length, 1), length + 1))
        llama, tokens = (
            Llama(VOCABULARY, DIM, LAYERS, HEADS, KV_HEADS, max_positions=length),
            len(rows) * length,
        )
        contenders = {"Llama": ours(llama, rows, hardware), "XoneLM": ours(XoneLM(), rows, hardware)}
        contenders["transformers"] = theirs(rows, hardware, compiles=False)
        if args.compile:
            contenders["transformers, compiled"] = theirs(rows, hardware, compiles=True)
        seconds = alternate(contenders | {"matmul": partial(matmuls, square)}, args.rounds)

        print(f"Documents of {length:,} tokens, {hardware.name}, {hardware.precision}")
        report({name: seconds[name] for name in contenders}, "Llama", tokens)
        reached = llama_flops(llama, length) * tokens / statistics.median(seconds["Llama"])
        rate = 2 * MATMULS * SQUARE**3 / statistics.median(seconds["matmul"])
        print(f"Llama's {reached / 1e9:,.0f} GFLOP/s are {reached / rate:.0%} of a large matmul's")


if __name__ == "__main__":
    main()
