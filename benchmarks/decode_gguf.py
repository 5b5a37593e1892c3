"""Decoding int4 and int8 weights on the CPU, beside llama.cpp on the same weights. It needs llama-bench on the PATH."""

import json
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from llama_programs import llama_cpp
from quantize_speed import NEW_TOKENS
from timing import parser, report

from lmexp import InferenceEngine, load_model, load_tokenizer, quantize_model
from lmexp.inference.decoder import TextDecoder
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.quant.gguf.export import BLOCK, write_gguf
from quantize import perplexity, windows


def ours(engine: InferenceEngine) -> float:
    """From one token, as llama-bench. That chooses no token and makes no text, which this includes."""
    started = time.perf_counter()
    [generation] = engine.complete([Request(engine.encode("The")[-1:], NEW_TOKENS, Sampling(temperature=0))])
    assert len(generation.token_ids) == NEW_TOKENS
    return time.perf_counter() - started


def theirs(file: Path) -> float:
    options = "-p", 0, "-n", NEW_TOKENS, "-r", 1, "-t", torch.get_num_threads(), "-ngl", 0, "-o", "json"
    [measured] = json.loads(llama_cpp("llama-bench", "-m", file, *options).stdout)
    return measured["avg_ns"] / 1e9


@torch.inference_mode()
def decoded_perplexity(engine: InferenceEngine, rows: torch.Tensor) -> float:
    decoder, losses = TextDecoder(engine.model, engine.tokenizer), []
    for row in rows:
        cache = decoder.new_cache([], None, len(row))
        logits = [decoder.read([part.tolist()], [cache], [len(part)]) for part in row[:-1].split(16)]
        decoder.free(cache)
        losses.append(F.cross_entropy(torch.cat(logits), row[1:]))
    return torch.stack(losses).mean().exp().item()


if __name__ == "__main__":
    arguments = parser(__doc__, rounds=5)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments.add_argument(
        "--text", type=Path, help="also give the perplexity that decoding this file's start has"
    )
    arguments.add_argument("--windows", type=int, default=16, help="of 512 tokens, from that file")
    args = arguments.parse_args()
    source, tokenizer = load_model(args.model), load_tokenizer(args.model)
    for name in "int4_rtn", "int8_dynamic":
        # With text, int8's inputs are smoothed on the windows that follow those measured.
        smoothing = (
            windows(tokenizer, args.text, args.windows + 2)[-2:] if args.text and "int8" in name else None
        )
        model = quantize_model(source, name, BLOCK, smoothing, embeddings=True)
        engine = InferenceEngine(model, tokenizer)
        with tempfile.TemporaryDirectory() as scratch:
            write_gguf(model, tokenizer, file := Path(scratch, "model.gguf"))
            rounds = [(ours(engine), theirs(file)) for _ in range(args.rounds + 1)][1:]
        seconds = dict(zip((f"lmexp {name}", "llama.cpp"), zip(*rounds, strict=True), strict=True))
        report(seconds, "llama.cpp", NEW_TOKENS)
        if args.text:
            rows = windows(tokenizer, args.text, args.windows)
            stepwise, exact = decoded_perplexity(engine, rows), perplexity(model, rows)
            print(
                f"perplexity {stepwise:.3f} in the decoding step, and {exact:.3f} in fp32: {stepwise / exact - 1:+.2%}"
            )
