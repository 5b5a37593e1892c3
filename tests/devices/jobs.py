"""Every task that uses a device, small enough to run in seconds. As a script, it runs them on the pretend one."""

import json
import sys
from pathlib import Path

import torch

import lmexp
from lmexp.data.tokenizer import Tokenizer
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.quant import fidelity
from tests.samples import (
    SMALL,
    conversations,
    preferences,
    quiz,
    small_model,
    stories,
    write_jsonl,
    write_stories,
)

TRAIN = [
    *SMALL[1:], "size.dim=64", "size.num_layers=1", "max_steps=4", "eval_interval=4", "eval_max_tokens=256",
]  # fmt: skip
TEXT = [*TRAIN, "data=text", "data.path=stories.txt"]
CHAT = [*TRAIN, "task=sft", "data=chat", "data.path=chats.jsonl"]
NO_NOISE = "neftune_alpha=0"  # an accelerator draws other noise than a CPU
FROM_LLAMA = ["model=pretrained", "model.path=llama"]
ANSWERING = [
    *TRAIN, "model=pretrained", "model.path=sft", "data=chat", "data.path=chats.jsonl", "max_steps=2", "batch_size=2",
    "task.max_new_tokens=3", "task.eval_prompts=2",
]  # fmt: skip
GREEDY = ["task.temperature=0", "task.max_new_tokens=6"]
QUANTIZE = ["calibration.samples=2", "calibration.seq_len=32", "eval_max_tokens=128"]
# By name: the script, its arguments, and a number of the result that the device must not change.
JOBS = {
    "xonelm": ("train", [*TEXT, "previews=null"], "val_loss"),
    "llama": ("train", [*TEXT, "model=llama", "optimizer=adamw", "hardware.activation_checkpointing=true"], "val_loss"),
    "nanochat": ("train", [*TEXT, "model=nanochat", "optimizer=muon", "model.windows=[8]", "diagnostics=true"],
                 "val_loss"),
    "sft": ("train", [*CHAT, *FROM_LLAMA, NO_NOISE, "score_samples=2", "task.max_new_tokens=4"], "val_loss"),
    "dpo": ("train", [*TRAIN, *FROM_LLAMA, "task=dpo", "data.path=pairs.jsonl", "adapter=lora", "lr=0.01"], "val_loss"),
    "distill": ("train", [*TEXT, "task=distill", "task.target=llama"], "val_kl"),
    "grpo": ("train", [*ANSWERING, "task=grpo", "task.rewards=tests.samples.length_reward", "adapter=lora",
                       "task.beta=0.1", "task.temperature=0.8"], "val_reward_before"),
    "on-policy": ("train", [*ANSWERING, "task=distill", "task.on_policy=true", "task.target=dpo"], "val_kl"),
    "prepare": ("train", [*TEXT, "task=prepare"], "tokens"),
    "loss": ("evaluate", ["model.path=xonelm"], "loss"),
    "score": ("evaluate", ["task=score", "model.path=sft", "task.samples=2", *GREEDY], "scored"),
    "benchmark": ("evaluate", ["task=benchmark", "model.path=xonelm", "task.baseline=llama", "data.path=quiz.jsonl",
                               "task.shots=1"], "mean_accuracy"),
    "generate": (
        "evaluate",
        ["task=generate", "model.path=llama", "task.prompts=[a,The]", "task.draft=distill", "task.max_new_tokens=6",
         "task.repetition_penalty=1.2", "task.min_p=0.1"],
        "acceptance_rate",
    ),
    "draft": (
        "evaluate",
        ["task=draft", "model.path=llama", "task.draft=distill", "task.samples=1", "task.timing_seconds=0", *GREEDY],
        "positions",
    ),
    **{
        kind: ("quantize", [f"model.path={model}", f"quant={kind}", *QUANTIZE, *more], "after.perplexity")
        for kind, model, *more in [
            ("int4_gptq", "xonelm"), ("int4_awq", "llama", "export=gguf"),
            ("int4_distill", "llama"), ("int4_rtn", "llama", "quant.embeddings=true"),
            ("int8_dynamic", "llama"), ("int8_static", "llama"), ("fp8", "llama"), ("bf16", "dpo"), ("fp16", "llama"),
        ]
    },
    "qlora": ("train", [*CHAT, NO_NOISE, "model=pretrained", "model.path=int4_rtn", "adapter=lora"], "val_loss"),
}  # fmt: skip


def write_data():
    write_stories(Path("stories.txt"), stories(120))
    write_jsonl(Path("chats.jsonl"), conversations(120))
    write_jsonl(Path("quiz.jsonl"), quiz(2))
    write_jsonl(Path("pairs.jsonl"), preferences(60))


def run_jobs(*settings):
    """In the working folder. Gives each job's number."""
    write_data()
    numbers = {}
    for name, (script, arguments, key) in JOBS.items():
        result = getattr(lmexp, script)(*arguments, *settings, f"hydra.run.dir={name}")
        for part in key.split("."):
            result = result[part]
        numbers[name] = result
    lmexp.train("resume=xonelm", "max_steps=6")
    numbers["resume"] = json.loads(Path("xonelm/result.json").read_text())["val_loss"]
    return numbers


def step_costs(*arguments):
    """For each step of a run on the pretend accelerator: its counts, and the shapes that are known after it."""
    from lmexp.training.trainer import Trainer
    from tests.devices import pretend

    costs, step = [], Trainer.step

    def counted(self, number, lr):
        pretend.counts.clear()
        if number == 1:
            pretend.shapes.clear()
        metrics = step(self, number, lr)
        sizes = {size for product in pretend.shapes for shape in product for size in shape}
        costs.append({**pretend.counts, "shapes": len(pretend.shapes), "sizes": sorted(sizes)})
        return metrics

    Trainer.step = counted
    lmexp.train(*arguments, "eval_interval=1000")
    Trainer.step = step
    return costs


def decoding_models():
    """A tokenizer, and by name each kind of model with its draft."""
    import transformers

    torch.manual_seed(0)
    tokenizer = Tokenizer.train(stories(20), 300)
    gpt2 = transformers.GPT2Config(
        vocab_size=300, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(gpt2).save_pretrained("gpt2")
    models = {name: (small_model(name, 300, num_layers=1), None) for name in ("llama", "xonelm")}
    models["gpt2"] = lmexp.load_model("gpt2"), None
    models["drafted"] = small_model("llama", 300, num_layers=1), small_model("llama", 300, num_layers=1)
    return tokenizer, models


def ragged_log_probs(device):
    """For each kind of model, those of greedy answers to prompts of unequal lengths, decoded together."""
    tokenizer, models = decoding_models()
    sampling = Sampling(temperature=0, logit_bias=((tokenizer.end_id, -100),))
    requests = [Request(list(range(5, 5 + length)), 4, sampling, top_log_probs=0) for length in (2, 9, 21)]
    found = {}
    for name, (model, draft) in models.items():
        engine = lmexp.InferenceEngine(model, tokenizer, device, draft=draft, draft_length=2)
        found[name] = [score.log_prob for each in engine.complete(requests) for score in each.scores]
    return found


def round_costs():
    """For each kind of model, the counts of a decoding round with 2 sequences and with 64."""
    from tests.devices import pretend

    tokenizer, models = decoding_models()
    sampling, costs = Sampling(repetition_penalty=1.1, logit_bias=((tokenizer.end_id, -100),)), {}
    for name, (model, draft) in models.items():
        engine = lmexp.InferenceEngine(model, tokenizer, pretend.DEVICE, draft=draft, draft_length=2)
        grammar = engine.grammar_for({"type": "string", "minLength": 200})
        for count in 2, 64:
            batch = engine.new_batch()
            for seed in range(count):
                batch.add(Request([5] * (1 + seed % 2), 20, sampling, seed, top_log_probs=2, grammar=grammar))
            for _ in range(3):
                pretend.counts.clear()
                list(batch.step())
            costs.setdefault(name, []).append(dict(pretend.counts))
            batch.clear()
    return costs


if __name__ == "__main__":
    from tests.devices import pretend

    fidelity.TIMED_TOKENS, fidelity.TIMED_ROUNDS = 2, 1  # decoding is slow here, and its speed means nothing
    if sys.argv[1] == "jobs":
        found = run_jobs("hardware=cpu")
    elif sys.argv[1] == "ragged":
        found = ragged_log_probs(pretend.DEVICE)
    elif sys.argv[1] == "rounds":
        found = round_costs()
    else:
        write_data()
        found = {arguments: step_costs("hardware=cpu", *arguments.split()) for arguments in sys.argv[2:]}
    Path("found.json").write_text(json.dumps(found))
