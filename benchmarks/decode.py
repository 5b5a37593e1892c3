"""Greedy decoding of one prompt in fp32: lmexp beside transformers' generate, and beside the memory's speed."""

import statistics

import torch
from timing import alternate, parser, report
from transformers import AutoModelForCausalLM

from lmexp import InferenceEngine, load_model, load_tokenizer
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling

PROMPT = "The history of the printing press begins"

if __name__ == "__main__":
    arguments = parser(__doc__, rounds=5)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments.add_argument("--tokens", type=int, default=64)
    args = arguments.parse_args()

    engine = InferenceEngine(load_model(args.model), load_tokenizer(args.model), args.device)
    peer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    prompt = engine.encode(PROMPT)
    # As many bytes as the weights, all of which are read for each token.
    block = torch.ones(engine.model.num_parameters(), device=args.device)

    def ours() -> list[int]:
        return engine.complete([Request(prompt, args.tokens, Sampling(temperature=0))])[0].token_ids

    def theirs() -> list[int]:
        ids = torch.tensor([prompt], device=args.device)
        done = peer.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=args.tokens,
            do_sample=False,
            pad_token_id=0,
        )
        return done[0, len(prompt) :].tolist()

    tokens = ours()
    print(
        f"{args.model} on {args.device}, {len(tokens)} tokens; the same as transformers': {tokens == theirs()}"
    )
    seconds = alternate(
        {"lmexp": ours, "transformers": theirs, "reading": lambda: [block.sum() for _ in range(8)]},
        args.rounds,
    )
    reading = statistics.median(seconds.pop("reading")) / 8
    report(seconds, peer="transformers", tokens=len(tokens))
    share = reading * len(tokens) / statistics.median(seconds["lmexp"])
    print(
        f"Memory is read at {block.nbytes / reading / 1e9:.1f} GB/s; lmexp's decoding reaches {share:.0%} of that."
    )
