"""Fine-tuning steps on the same rows, in fp32 with AdamW: lmexp beside transformers loops and TRL.

With --lora, both train an adapter of rank 16 on every linear layer, and TRL with PEFT is the only peer.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from race import race, work
from timing import parser

BATCH_SIZE, LR = 8, 1e-5
Rows = list[dict[str, list[int]]]


def choose_batches(args) -> list[Rows]:
    from lmexp import load_tokenizer
    from lmexp.data import ChatData
    from lmexp.data.sampler import Sampler

    split = ChatData(args.data).prepare(load_tokenizer(args.model), args.seq_len).train
    sampler = Sampler(split, "chat", BATCH_SIZE, args.seq_len, seed=0)

    def row(start: int, length: int) -> dict[str, list[int]]:
        span = slice(start, start + length + 1)
        return {"input_ids": split.tokens[span].tolist(), "labels": split.labels[span].tolist()}

    return [
        [row(start, length) for start, length, *_ in sampler.spans(step)]
        for step in range(1, args.rounds + 1)
    ]


def run_lmexp(args, batches: list[Rows], turn: Callable[[], None]) -> None:
    from lmexp import AdamW, load_tokenizer
    from lmexp.data import ChatData
    from lmexp.data.sampler import Sampler
    from lmexp.runtime.hardware import Hardware
    from lmexp.training.objectives.base import NextToken
    from lmexp.training.settings import Settings
    from lmexp.training.trainer import Trainer

    split = ChatData(args.data).prepare(load_tokenizer(args.model), args.seq_len).train
    sampler = Sampler(split, "chat", BATCH_SIZE, args.seq_len, seed=0)
    hardware = Hardware("cpu" if args.device.type == "cpu" else "auto", precision="fp32")
    torch.set_float32_matmul_precision("highest")
    trainer = Trainer(our_model(args), AdamW, NextToken(0.0), sampler, Settings(), hardware)
    for step in range(1, len(batches) + 1):
        turn()
        trainer.step(step, LR)


def our_model(args):
    from lmexp import load_model
    from lmexp.models.adapters.lora import Lora
    from lmexp.models.base import AdapterBase

    model = load_model(args.model)
    return Lora().attach(model, AdapterBase(args.model, True, ""), seed=0) if args.lora else model


def peer_adapter(args):
    from peft import LoraConfig

    return (
        LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        if args.lora
        else None
    )


def peer_model(args):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).train()


def run_padded(args, batches: list[Rows], turn: Callable[[], None]) -> None:
    model = peer_model(args)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def padded(rows: Rows, key: str, filler: int) -> torch.Tensor:
        tensors = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler).to(
            args.device
        )

    for rows in batches:
        turn()
        ids = padded(rows, "input_ids", -1)
        model(
            ids.clamp(min=0), attention_mask=ids >= 0, labels=padded(rows, "labels", -100), use_cache=False
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def run_grouped(args, batches: list[Rows], turn: Callable[[], None]) -> None:
    rows = sorted((row for batch in batches for row in batch), key=lambda row: len(row["input_ids"]))
    run_padded(args, [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)], turn)


def run_trl(
    args, batches: list[Rows], turn: Callable[[], None], micro_batch: int, padding_free: bool
) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class TakeTurns(TrainerCallback):
        def on_step_begin(self, *_, **__) -> None:
            turn()

    config = SFTConfig(
        tempfile.mkdtemp(), per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH_SIZE // micro_batch,
        num_train_epochs=1, learning_rate=LR, bf16=False, gradient_checkpointing=False, max_length=None,
        padding_free=padding_free, train_sampling_strategy="sequential", use_cpu=args.device.type == "cpu",
        save_strategy="no", report_to="none", disable_tqdm=True, dataset_kwargs={"skip_prepare_dataset": True},
    )  # fmt: skip
    rows = Dataset.from_list([row for batch in batches for row in batch])
    SFTTrainer(
        peer_model(args), config, train_dataset=rows, callbacks=[TakeTurns()], peft_config=peer_adapter(args)
    ).train()


CONTENDERS = {
    "lmexp": run_lmexp,
    "padded": run_padded,
    "length-grouped": run_grouped,
    "TRL, padding-free": lambda *given: run_trl(*given, micro_batch=BATCH_SIZE, padding_free=True),
    "TRL, row by row": lambda *given: run_trl(*given, micro_batch=1, padding_free=False),
}


def main() -> None:
    arguments = parser(__doc__, rounds=4)
    arguments.add_argument(
        "--data", default="hf://datasets/databricks/databricks-dolly-15k/databricks-dolly-15k.jsonl"
    )
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--seq-len", type=int, default=512)
    arguments.add_argument("--lora", action="store_true")
    arguments.add_argument("--worker", choices=CONTENDERS, help="internal")
    arguments.add_argument("--batches", type=Path, help="internal")
    args = arguments.parse_args()
    if args.worker:
        return work(partial(CONTENDERS[args.worker], args, json.loads(args.batches.read_text())), args.device)

    batches = choose_batches(args)
    tokens = sum(len(row["input_ids"]) for batch in batches for row in batch)
    print(f"{args.model} on {args.device}: {len(batches)} steps of {BATCH_SIZE} rows, {tokens:,} real tokens")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "batches.json")
        file.write_text(json.dumps(batches))
        # In heats with lmexp, because all of them at once would not fit in memory.
        for peers in (["padded"], ["length-grouped"], ["TRL, padding-free", "TRL, row by row"]):
            if args.lora and "TRL" not in peers[0]:
                continue
            commands = {
                name: [sys.executable, *sys.argv, f"--worker={name}", f"--batches={file}"]
                for name in ["lmexp", *peers]
            }
            race(commands, args.rounds, tokens, "tokens")


if __name__ == "__main__":
    main()
