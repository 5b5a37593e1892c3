"""Decoding speed and memory of quantized models, beside transformers in fp32; and where the kernels pay."""

import multiprocessing
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from timing import alternate, parser, report

from lmexp import InferenceEngine, Int4Linear, load_model, load_tokenizer, quantize_model
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.models import quantized
from lmexp.models.formats.folder import save_model
from lmexp.models.formats.locate import locate
from lmexp.models.grids import Int8Grid

PROMPT = "The history of the printing press begins"
NEW_TOKENS = 64
TYPES = ("int4_rtn", "int8_dynamic", "int8_static", "fp8")  # the int4 solvers share one grid and one kernel


def decode(engine: InferenceEngine) -> None:
    [generation] = engine.complete([Request(engine.encode(PROMPT), NEW_TOKENS, Sampling(temperature=0))])
    assert len(generation.token_ids) == NEW_TOKENS


def resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])


def memory_of(folder: Path) -> tuple[int, int]:
    """The model's tensors, and what loading it adds to this process."""
    before = resident_bytes()
    model = load_model(folder)
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers())), resident_bytes() - before


@torch.no_grad()
def compare_paths(device: torch.device, rounds: int) -> None:
    layer = torch.nn.Linear(576, 1536, bias=False, device=device)
    layers = {
        "int4": Int4Linear.from_float(layer),
        "int8": quantized.Int8Linear(Int8Grid().nearest(layer.weight)),
    }
    for tokens in 1, 16, 64, 256:
        x = torch.randn(tokens, 576, device=device)
        with patch.object(quantized, "INT8_KERNEL_TOKENS", tokens):
            for name, each in layers.items():
                each._kernel_tokens = tokens
                paths = {
                    "kernel": each._multiply,
                    "portable": partial(quantized.QuantizedLinear._multiply, each),
                }
                timed = {
                    f"{name}, {tokens:>3} tokens, {key:<8}": partial(run, x) for key, run in paths.items()
                }
                report(alternate(timed, 20 * rounds), peer=list(timed)[1])


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM

    arguments = parser(__doc__, rounds=5)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = arguments.parse_args()
    source, tokenizer = load_model(args.model, args.device), load_tokenizer(args.model)
    peer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    ids = torch.tensor([tokenizer.encode(PROMPT)], device=args.device)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.end_id}
    contenders = {
        "transformers fp32": partial(peer.generate, ids, do_sample=False, **lengths),
        "lmexp fp32": partial(decode, InferenceEngine(source, tokenizer)),
    }
    # Speed does not depend on how well a model is calibrated, so its own text will do.
    text = tokenizer.encode(PROMPT + InferenceEngine(source, tokenizer).generate(PROMPT, 128, seed=0))

    with tempfile.TemporaryDirectory() as scratch:
        folders = {"fp32": locate(args.model)}
        for name in TYPES:
            model = quantize_model(
                source, name, calibration_data=text if "static" in name else None, embeddings=True
            )
            save_model(model, tokenizer, folders.setdefault(name, Path(scratch, name)))
            engine = InferenceEngine(load_model(folders[name], args.device), tokenizer)
            contenders[f"lmexp {name}"] = partial(decode, engine)
        report(alternate(contenders, args.rounds), "transformers fp32", NEW_TOKENS)

        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
            for name, folder in folders.items():
                sizes = (folder / "model.safetensors").stat().st_size, *fresh.apply(memory_of, [folder])
                print(
                    "{:<13} file {:6.1f} MB, tensors {:6.1f}, resident {:6.1f}".format(
                        name, *(n / 1e6 for n in sizes)
                    )
                )
    compare_paths(args.device, args.rounds)
