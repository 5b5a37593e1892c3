"""Greedy speculative decoding: the predicted and the measured speed-up, beside transformers' assisted generation."""

import copy
import statistics
from functools import partial

import torch
from timing import alternate, parser, report

from lmexp import InferenceEngine, load_draft, load_model, load_tokenizer
from lmexp.evaluation.drafts.agreement import Pair, compare
from lmexp.evaluation.drafts.assessment import WORTHWHILE
from lmexp.evaluation.drafts.speedup import LONGEST_DRAFT, predict
from lmexp.inference.requests import Request, acceptance_rate
from lmexp.inference.sampling import Sampling
from lmexp.models.formats.locate import locate

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Tell me a story about a fox.",
]


def transformers_contenders(options, prompts, draft_length):
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    target, draft = (
        AutoModelForCausalLM.from_pretrained(locate(path), dtype=torch.float32).to(options.device)
        for path in (options.target, options.draft)
    )
    fixed = copy.deepcopy(draft)
    fixed.generation_config.update(
        num_assistant_tokens=draft_length,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0,
    )

    def generate(assistant):
        settings = {"max_new_tokens": options.tokens, "do_sample": False, "assistant_model": assistant}
        rows = (torch.tensor([prompt], device=options.device) for prompt in prompts)
        return [target.generate(row, **settings)[0, row.shape[1] :].tolist() for row in rows]

    return {
        "transformers": partial(generate, None),
        "assisted, its defaults": partial(generate, draft),
        f"assisted, {draft_length} at a time": partial(generate, fixed),
    }


def main():
    arguments = parser(__doc__, rounds=3)
    arguments.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument(
        "--prompts", nargs="+", default=PROMPTS, help="put through the chat template, if any"
    )
    arguments.add_argument("--tokens", type=int, default=48)
    arguments.add_argument("--no-peer", action="store_true", help="for XoneLM and for quantized models")
    options = arguments.parse_args()

    tokenizer = load_tokenizer(options.target)
    draft = load_draft(options.draft, tokenizer)
    engine = InferenceEngine(load_model(options.target), tokenizer, options.device, draft=draft)
    pair = Pair(engine.target, engine.draft, tokenizer)
    prompts = [engine.encode(prompt, chat=bool(tokenizer.chat_template)) for prompt in options.prompts]
    requests = [pair.fitted(Request(prompt, options.tokens, Sampling(temperature=0))) for prompt in prompts]

    engine.complete([Request(prompts[0], 4, Sampling(temperature=0))])
    comparisons = [compare(pair, request) for request in requests]
    best = max(predict(pair, requests, comparisons, LONGEST_DRAFT, 2.0), key=lambda each: each.speedup)
    expected = [each.target.generation.token_ids for each in comparisons]
    drafted = []

    def generate(loop):
        generations = [loop.complete([request])[0] for request in requests]
        if loop.draft:
            drafted[:] = generations
        return [generation.token_ids for generation in generations]

    def checked(name, contender):
        if contender() != expected:
            raise SystemExit(f"{name} gave other tokens than the target's, so the speeds cannot be compared.")

    contenders = {
        "lmexp": partial(generate, pair.alone(pair.target)),
        "lmexp with the draft": partial(generate, pair.speculating(best.draft_length)),
        **({} if options.no_peer else transformers_contenders(options, prompts, best.draft_length)),
    }
    seconds = alternate(
        {name: partial(checked, name, run) for name, run in contenders.items()}, options.rounds
    )
    report(seconds, "lmexp" if options.no_peer else "transformers", tokens=sum(map(len, expected)))

    rounds = zip(seconds["lmexp"], seconds["lmexp with the draft"], strict=True)
    measured = statistics.median(plain / speculative for plain, speculative in rounds)
    costs = f"c = {best.draft_step:.2f}, v = {best.verify_step:.2f}"
    print(f"\nk = {best.draft_length}, a = {acceptance_rate(drafted):.3f}, {costs}")
    print(f"predicted {best.speedup:.2f}×, measured {measured:.2f}× ({measured / best.speedup - 1:+.0%})")
    print("Use this draft here." if measured >= WORTHWHILE else "Do not use this draft here.")


if __name__ == "__main__":
    main()
