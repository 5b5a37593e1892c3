"""Perplexity and time of each quantization type, beside llm-compressor and auto-round on the same token ids.

Each saved folder is measured in lmexp and in transformers. Embeddings and head stay float.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from lmexp import load_model, load_tokenizer, quantize_model
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.formats.folder import save_model
from lmexp.quant.scheme import TYPES

WINDOW = 512
GROUP_SIZE = 64


def windows(tokenizer: Tokenizer, file: Path, count: int) -> torch.Tensor:
    """The file's first `count` × 512 tokens."""
    ids = tokenizer.encode(file.read_text(encoding="utf-8"), add_special_tokens=False)
    return torch.tensor(ids[: count * WINDOW]).view(count, WINDOW)


@torch.no_grad()
def perplexity(model: Callable, rows: torch.Tensor, first: int = 0) -> float:
    """Of the predictions made from position `first` of each row on."""
    losses = [F.cross_entropy(model(row[None]).logits[0, first:-1], row[first + 1 :]) for row in rows]
    return torch.stack(losses).mean().exp().item()


def show(name: str, folder: str | Path, seconds: float | None, tests: list[torch.Tensor]) -> None:
    model = load_model(folder)
    ours = " and ".join(f"{perplexity(model, test):.2f}" for test in tests)
    theirs = perplexity(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tests[0])
    taken = f"  {seconds:6.1f} s to quantize" if seconds else ""
    print(f"{name:<28} perplexity {theirs:6.2f} in transformers, {ours} in lmexp{taken}", flush=True)


def text_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("calibration", type=Path, help="a text file, such as WikiText-2's validation split")
    parser.add_argument("test", type=Path, help="another, such as its test split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, from each file")
    return parser


if __name__ == "__main__":
    parser = text_parser(__doc__)
    parser.add_argument("--types", nargs="*", choices=["float", *TYPES], default=["float", *TYPES])
    parser.add_argument("--peer", help="the Python of an environment that has llmcompressor")
    parser.add_argument("--observers", nargs="+", default=["mse", "imatrix_mse"], help="the peer's")
    parser.add_argument("--auto-round", help="the Python of an environment that has auto-round")
    parser.add_argument(
        "--tunings", nargs="+", default=["200x8"], help="auto-round's iterations x batch size"
    )
    parser.add_argument("--calibration-windows", type=int, help="if not as many as --windows")
    parser.add_argument("--unlike", type=Path, help="a second test text, of another kind")
    args = parser.parse_args()
    tokenizer = load_tokenizer(args.model)
    calibration = windows(tokenizer, args.calibration, args.calibration_windows or args.windows)
    tests = [windows(tokenizer, file, args.windows) for file in (args.test, args.unlike) if file]

    with tempfile.TemporaryDirectory() as scratch:
        for quant_type in args.types:
            if quant_type == "float":
                show("float", args.model, None, tests)
                continue
            model, start = load_model(args.model), time.perf_counter()
            model = quantize_model(
                model, quant_type, GROUP_SIZE, None if quant_type == "int4_rtn" else calibration
            )
            seconds = time.perf_counter() - start
            save_model(model, tokenizer, Path(scratch, quant_type))
            show(quant_type, Path(scratch, quant_type), seconds, tests)

        np.save(ids := Path(scratch, "ids.npy"), calibration.numpy())
        peers = [
            ("llm-compressor", args.peer, "quantize_peer.py", args.observers),
            ("auto-round", args.auto_round, "quantize_auto_round.py", args.tunings),
        ]
        for name, python, script, settings in peers:
            if not python:
                continue
            for setting in settings:
                folder = Path(scratch, setting)
                command = [
                    python,
                    Path(__file__).with_name(script),
                    args.model,
                    ids,
                    setting,
                    str(GROUP_SIZE),
                    folder,
                ]
                printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
                show(f"{name}, {setting}", folder, float(printed.split()[-1]), tests)
