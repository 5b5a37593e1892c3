"""GRPO steps with LoRA, from sampling to the update: lmexp beside TRL's GRPOTrainer.

A step is 4 prompts with 8 answers each. The reward is random, so every group has a signal and none is spared its
backward pass. With `--tokens 16` the answers are short; with 128, they are stories.
"""

import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from race import Turn, race, work
from sft import LR, our_model, peer_adapter, peer_model
from timing import parser

PROMPTS, GROUP_SIZE = 4, 8
ANIMALS = ["fox", "owl", "hen", "bee", "elk", "yak", "cat", "ant"]


def make_rows(args) -> list[dict]:
    numbers = range((args.rounds + 1) * PROMPTS)
    texts = [f"Tell a story about {n + 2} friends of a {ANIMALS[n % len(ANIMALS)]}." for n in numbers]
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def chance(completions, **_) -> list[float]:
    return [random.random() for _ in completions]


def run_lmexp(args, turn: Turn, precision: str) -> None:
    from lmexp import AdamW, load_tokenizer
    from lmexp.data import ChatData
    from lmexp.data.sampler import Sampler
    from lmexp.data.store.prompts import PromptRows
    from lmexp.evaluation.rewards import Reward
    from lmexp.runtime.hardware import Hardware
    from lmexp.training.groups import Groups, Judge
    from lmexp.training.objectives.policy_gradient import PolicyGradient
    from lmexp.training.rollouts import Answerer
    from lmexp.training.settings import Settings
    from lmexp.training.trainer import Trainer

    file = Path(tempfile.mkdtemp(), "prompts.json")
    file.write_text(json.dumps(make_rows(args)))
    source, tokenizer = ChatData(str(file), val_fraction=1), load_tokenizer(args.model)
    source.use_prompts(with_columns=True)
    corpus = source.prepare(tokenizer, 1024)
    rows, sampler = PromptRows(corpus, "val"), Sampler(corpus.val, "chat", PROMPTS, 1024, seed=0)
    answerer, judge = Answerer(tokenizer, args.tokens, 1024), Judge([Reward("chance", chance)], args.rounds)
    groups = Groups(sampler, rows, answerer, judge, GROUP_SIZE, temperature=1.0, trains_on_all=False)
    objective = PolicyGradient(answerer, judge, [], rows, temperature=1.0, beta=0.0)
    hardware = Hardware("cpu" if args.device.type == "cpu" else "auto", precision=precision)
    trainer = Trainer(our_model(args), AdamW, objective, groups, Settings(), hardware)
    trainer.step(1, LR)  # untimed, as TRL's first is
    for step in range(2, args.rounds + 2):
        turn()
        trainer.step(step, LR)


def run_trl(args, turn: Turn, micro_batch: int, dtype: torch.dtype) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class TakeTurns(TrainerCallback):
        def on_step_begin(self, _, state, *__, **___) -> None:
            if state.global_step:
                turn()

    config = GRPOConfig(
        tempfile.mkdtemp(), per_device_train_batch_size=micro_batch, num_generations=GROUP_SIZE,
        gradient_accumulation_steps=PROMPTS * GROUP_SIZE // micro_batch, max_completion_length=args.tokens,
        max_steps=args.rounds + 1, learning_rate=LR, bf16=dtype == torch.bfloat16, gradient_checkpointing=False,
        scale_rewards="none", use_cpu=args.device.type == "cpu", save_strategy="no", report_to="none",
        disable_tqdm=True,
    )  # fmt: skip
    options = {"callbacks": [TakeTurns()], "peft_config": peer_adapter(args)}
    GRPOTrainer(
        peer_model(args).to(dtype), chance, config, Dataset.from_list(make_rows(args)), **options
    ).train()


CONTENDERS = {
    "lmexp": partial(run_lmexp, precision="fp32"),
    "lmexp bf16": partial(run_lmexp, precision="bf16"),
    **{
        f"TRL {name} by {size}": partial(run_trl, micro_batch=size, dtype=dtype)
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        for size in (4, 8, 32)
    },
}

if __name__ == "__main__":
    arguments = parser(__doc__, rounds=2)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--tokens", type=int, default=16, help="of an answer, at most")
    arguments.add_argument(
        "--peers", nargs="+", choices=CONTENDERS, default=["TRL fp32 by 8", "TRL bf16 by 8"]
    )
    arguments.add_argument("--worker", choices=CONTENDERS, help="internal")
    arguments.set_defaults(lora=True)
    args = arguments.parse_args()
    if args.worker:
        work(partial(CONTENDERS[args.worker], args), args.device)
    else:
        commands = {name: [sys.executable, *sys.argv, f"--worker={name}"] for name in ["lmexp", *args.peers]}
        race(commands, args.rounds, args.rounds * PROMPTS * GROUP_SIZE, "answers")
