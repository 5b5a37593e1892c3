"""Sampling many sequences at once: in fp32 beside transformers' batched generate, and in int4 beside llama.cpp.

It also times one sequence under a JSON Schema. The int4 part needs a CPU, and llama-batched-bench on the PATH.
"""

import json
import tempfile
import time
from pathlib import Path

import torch
from llama_programs import llama_cpp
from timing import alternate, parser, report
from transformers import AutoModelForCausalLM

from lmexp import InferenceEngine, load_model, load_tokenizer, quantize_model
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.quant.gguf.export import BLOCK, write_gguf

PROMPT_TOKENS = 16
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 50}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}},
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}


def sample(engine: InferenceEngine, prompts: torch.Tensor, tokens: int, schema: dict | None = None) -> None:
    """The end tokens are ruled out, as they are for the peers."""
    sampling = Sampling(**SAMPLING, logit_bias=tuple((end, -1e4) for end in engine.tokenizer.stop_ids))
    grammar = engine.grammar_for(schema)
    requests = [
        Request(row, tokens, sampling, seed, grammar=grammar) for seed, row in enumerate(prompts.tolist())
    ]
    assert all(len(each.token_ids) == tokens for each in engine.complete(requests))


def llama_cpp_seconds(file: Path, sequences: int, tokens: int) -> float:
    """Its prompts and its decoding. It samples no token and makes no text."""
    sizes = "-npp", PROMPT_TOKENS, "-ntg", tokens, "-npl", sequences, "-c", sequences * 256
    options = "-t", torch.get_num_threads(), "-ngl", 0, "--output-format", "jsonl"
    done = llama_cpp("llama-batched-bench", "-m", file, *sizes, *options)
    [line] = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")]
    return json.loads(line)["t"]


def in_fp32(engine: InferenceEngine, name: str, prompts: torch.Tensor, tokens: int, rounds: int) -> None:
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(engine.model.device)
    ids = prompts.to(peer.device)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": True, "pad_token_id": 0}
    contenders = {
        "lmexp fp32": lambda: sample(engine, prompts, tokens),
        "transformers": lambda: peer.generate(
            ids, attention_mask=torch.ones_like(ids), **options, **SAMPLING
        ),
    }
    report(alternate(contenders, rounds), "transformers", len(prompts) * tokens)


def in_int4(engine: InferenceEngine, prompts: torch.Tensor, tokens: int, rounds: int) -> None:
    model = quantize_model(engine.model, "int4_rtn", BLOCK, embeddings=True)
    quantized, ours, theirs = InferenceEngine(model, engine.tokenizer), [], []
    sample(quantized, prompts, 2)
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(model, engine.tokenizer, file := Path(scratch, "model.gguf"))
        for _ in range(rounds):
            started = time.perf_counter()
            sample(quantized, prompts, tokens)
            ours.append(time.perf_counter() - started)
            theirs.append(llama_cpp_seconds(file, len(prompts), tokens))
    report({"lmexp int4": ours, "llama.cpp": theirs}, "llama.cpp", len(prompts) * tokens)


def under_a_schema(engine: InferenceEngine, tokens: int, rounds: int) -> None:
    prompt = torch.tensor([engine.encode("A list of people, in JSON:")])
    people = {"type": "array", "items": PERSON, "minItems": tokens}
    contenders = {
        "with a schema": lambda: sample(engine, prompt, tokens, people),
        "without": lambda: sample(engine, prompt, tokens),
    }
    report(alternate(contenders, rounds), "without", tokens)


if __name__ == "__main__":
    arguments = parser(__doc__, rounds=3)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments.add_argument("--sequences", type=int, default=64)
    arguments.add_argument("--tokens", type=int, default=64)
    arguments.add_argument("--parts", nargs="+", default=["fp32", "int4", "schema"])
    args = arguments.parse_args()
    engine = InferenceEngine(load_model(args.model), load_tokenizer(args.model), args.device)
    # All differ from their first token on, so nothing is shared.
    shape, generator = (args.sequences, PROMPT_TOKENS), torch.Generator().manual_seed(0)
    prompts = torch.randint(100, len(engine.tokenizer), shape, generator=generator)
    if "fp32" in args.parts:
        in_fp32(engine, args.model, prompts, args.tokens, args.rounds)
    if "int4" in args.parts and args.device.type == "cpu":
        in_int4(engine, prompts, args.tokens, args.rounds)
    if "schema" in args.parts:
        under_a_schema(engine, args.tokens, args.rounds)
