"""DPO steps on the same pairs, in fp32 with AdamW: lmexp beside TRL. The time includes the reference's passes."""

import itertools
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from race import Turn, race, work
from sft import BATCH_SIZE, LR, our_model, peer_adapter, peer_model
from timing import parser

ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}


def read_rows(args) -> list[dict[str, str]]:
    with args.data.open(encoding="utf-8") as file:
        return [
            json.loads(line)
            for line in itertools.islice(file, 0, args.rounds * BATCH_SIZE * args.stride, args.stride)
        ]


def run_lmexp(args, turn: Turn) -> None:
    from lmexp import AdamW, load_tokenizer
    from lmexp.data import PreferenceData
    from lmexp.data.sampler import Sampler
    from lmexp.runtime.hardware import Hardware
    from lmexp.training.objectives.dpo import DirectPreference, score_reference
    from lmexp.training.settings import Settings
    from lmexp.training.trainer import Trainer

    file = Path(tempfile.mkdtemp(), "pairs.json")
    file.write_text(json.dumps(read_rows(args)))
    source = PreferenceData(str(file), val_fraction=1)
    source.use_pairs()
    split = source.prepare(load_tokenizer(args.model), args.seq_len).val
    assert len(split) == 2 * args.rounds * BATCH_SIZE, "a pair was left out"
    sampler, objective = Sampler(split, "chat", BATCH_SIZE, args.seq_len, seed=0), DirectPreference(0.1)
    sampler.reads_ahead = False  # a batch needs its reference, which is scored just before its step
    hardware = Hardware("cpu" if args.device.type == "cpu" else "auto", precision="fp32")
    trainer = Trainer(our_model(args), AdamW, objective, sampler, Settings(), hardware)
    for step in range(1, args.rounds + 1):
        turn()
        # A run does this for all steps beforehand. Here it is part of each turn, as it is of TRL's.
        score_reference(trainer, split, sampler.spans(step))
        trainer.step(step, LR)


def run_trl(args, turn: Turn, micro_batch: int) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer

    class TakeTurns(TrainerCallback):
        def on_step_begin(self, *_, **__) -> None:
            turn()

    config = DPOConfig(
        tempfile.mkdtemp(), per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH_SIZE // micro_batch, num_train_epochs=1, learning_rate=LR, bf16=False,
        gradient_checkpointing=False, max_length=args.seq_len, use_cpu=args.device.type == "cpu",
        save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    rows = [
        {key: [{"role": role, "content": row[key]}] for key, role in ROLES.items()} for row in read_rows(args)
    ]
    options = {
        "train_dataset": Dataset.from_list(rows),
        "callbacks": [TakeTurns()],
        "peft_config": peer_adapter(args),
    }
    DPOTrainer(peer_model(args), args=config, **options).train()


CONTENDERS = {
    "lmexp": run_lmexp,
    "TRL, pair by pair": partial(run_trl, micro_batch=1),
    "TRL, 2 at once": partial(run_trl, micro_batch=2),
}

if __name__ == "__main__":
    arguments = parser(__doc__, rounds=3)
    arguments.add_argument("data", type=Path, help="JSON Lines with prompt, chosen and rejected as text")
    arguments.add_argument("--stride", type=int, default=50, help="take every n-th row")
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--seq-len", type=int, default=512)
    arguments.add_argument("--lora", action="store_true")
    arguments.add_argument("--worker", choices=CONTENDERS, help="internal")
    args = arguments.parse_args()
    if args.worker:
        work(partial(CONTENDERS[args.worker], args), args.device)
    else:
        commands = {name: [sys.executable, *sys.argv, f"--worker={name}"] for name in CONTENDERS}
        race(commands, args.rounds, args.rounds * BATCH_SIZE, "pairs")
