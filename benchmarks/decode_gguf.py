"""Decoding int4 and int8 weights on the CPU, beside llama.cpp on the same weights. It needs llama-bench on the PATH."""

import json
import tempfile
import time
from pathlib import Path

import torch
from llama_programs import llama_cpp
from quantize_speed import NEW_TOKENS, decode
from timing import parser, report

from lmexp import InferenceEngine, load_model, load_tokenizer, quantize_model
from lmexp.quant.gguf_export import BLOCK, write_gguf


def ours(engine: InferenceEngine) -> float:
    """This includes reading a short prompt, which llama-bench is spared."""
    started = time.perf_counter()
    decode(engine)
    return time.perf_counter() - started


def theirs(file: Path) -> float:
    options = "-p", 0, "-n", NEW_TOKENS, "-r", 1, "-t", torch.get_num_threads(), "-ngl", 0, "-o", "json"
    [measured] = json.loads(llama_cpp("llama-bench", "-m", file, *options).stdout)
    return measured["avg_ns"] / 1e9


if __name__ == "__main__":
    arguments = parser(__doc__, rounds=5)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = arguments.parse_args()
    source, tokenizer = load_model(args.model), load_tokenizer(args.model)
    for name in "int4_rtn", "int8_dynamic":
        model = quantize_model(source, name, BLOCK, embeddings=True)
        engine = InferenceEngine(model, tokenizer)
        with tempfile.TemporaryDirectory() as scratch:
            write_gguf(model, tokenizer, file := Path(scratch, "model.gguf"))
            rounds = [(ours(engine), theirs(file)) for _ in range(args.rounds + 1)][1:]
        seconds = dict(zip((f"lmexp {name}", "llama.cpp"), zip(*rounds, strict=True), strict=True))
        report(seconds, "llama.cpp", NEW_TOKENS)
