"""Fine-tuning steps on the same rows, in fp32 with AdamW: lmexp beside transformers loops and TRL.

Each contender has a process of its own, for its peak memory, and they take turns step by step.
TRL is not a dependency, so it takes part only with --trl-python.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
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
    from lmexp import AdamW, load_model, load_tokenizer
    from lmexp.data import ChatData
    from lmexp.data.sampler import Sampler
    from lmexp.runtime.hardware import Hardware
    from lmexp.training.objective import NextToken
    from lmexp.training.settings import Settings
    from lmexp.training.trainer import Trainer

    split = ChatData(args.data).prepare(load_tokenizer(args.model), args.seq_len).train
    sampler = Sampler(split, "chat", BATCH_SIZE, args.seq_len, seed=0)
    hardware = Hardware("cpu" if args.device.type == "cpu" else "auto", precision="fp32")
    torch.set_float32_matmul_precision("highest")
    trainer = Trainer(load_model(args.model), AdamW, NextToken(0.0), sampler, Settings(), hardware)
    for step in range(1, len(batches) + 1):
        turn()
        trainer.step(step, LR)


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
    SFTTrainer(peer_model(args), config, train_dataset=rows, callbacks=[TakeTurns()]).train()


CONTENDERS = {
    "lmexp": run_lmexp,
    "padded": run_padded,
    "length-grouped": run_grouped,
    "TRL, padding-free": lambda *given: run_trl(*given, micro_batch=BATCH_SIZE, padding_free=True),
    "TRL, row by row": lambda *given: run_trl(*given, micro_batch=1, padding_free=False),
}


def work(args) -> None:
    """Wait for a line before each step; answer with the seconds so far and the peak memory."""
    answers, sys.stdout = sys.stdout, sys.stderr
    seconds, started = 0.0, None

    def turn() -> None:
        nonlocal seconds, started
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        seconds += time.perf_counter() - started if started else 0
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        peak = torch.cuda.max_memory_allocated() if args.device.type == "cuda" else resident
        print(json.dumps([seconds, peak]), file=answers, flush=True)
        sys.stdin.readline()
        started = time.perf_counter()

    CONTENDERS[args.worker](args, json.loads(args.batches.read_text()), turn)
    turn()


def race(names: list[str], args, file: Path) -> dict[str, list[float]]:
    workers, latest = {}, {}
    for name in names:
        command = [
            args.trl_python if "TRL" in name else sys.executable,
            *sys.argv,
            f"--worker={name}",
            f"--batches={file}",
        ]
        workers[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    workers = {name: worker for name, worker in workers.items() if worker.stdout.readline()}
    for _ in range(args.rounds):
        for name, worker in workers.items():
            print(file=worker.stdin, flush=True)
            latest[name] = json.loads(worker.stdout.readline())
    for worker in workers.values():
        worker.communicate()
    return latest


def main() -> None:
    arguments = parser(__doc__, rounds=4)
    arguments.add_argument(
        "--data", default="hf://datasets/databricks/databricks-dolly-15k/databricks-dolly-15k.jsonl"
    )
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--seq-len", type=int, default=512)
    arguments.add_argument("--trl-python", help="the Python of an environment that has trl")
    arguments.add_argument("--worker", choices=CONTENDERS, help="internal")
    arguments.add_argument("--batches", type=Path, help="internal")
    args = arguments.parse_args()
    if args.worker:
        return work(args)

    batches = choose_batches(args)
    tokens = sum(len(row["input_ids"]) for batch in batches for row in batch)
    print(f"{args.model} on {args.device}: {len(batches)} steps of {BATCH_SIZE} rows, {tokens:,} real tokens")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "batches.json")
        file.write_text(json.dumps(batches))
        # In heats with lmexp, because all of them at once would not fit in memory.
        for peers in (["padded"], ["length-grouped"], ["TRL, padding-free", "TRL, row by row"]):
            if "TRL" in peers[0] and not args.trl_python:
                continue
            results = race(["lmexp", *peers], args, file)
            our_seconds, our_peak = results["lmexp"]
            for name, (seconds, peak) in results.items():
                ratios = f"lmexp: {seconds / our_seconds:.2f}× the speed, {our_peak / peak:.2f}× the memory"
                figures = f"{name:<18} {tokens / seconds:6.1f} tokens/s {peak / 1e9:6.2f} GB"
                print(figures, "" if name == "lmexp" else ratios, flush=True)
            for name in set(peers) - set(results):
                print(f"{name:<18} did not start; see its error above")


if __name__ == "__main__":
    main()
