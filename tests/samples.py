"""Small made-up inputs and models."""

import json
import random
from pathlib import Path

import torch

from lmexp import Llama, NanoChat, XoneLM

ROOT = Path(__file__).parents[1]
SCALED = [
    "hardware=cpu", "hardware.threads=1", "data=text", "size.aspect=8", "tokenizer.vocab_size=270", "seq_len=32",
    "eval_max_tokens=1000",
]  # fmt: skip
SMALL = [
    "hardware=cpu", "size.dim=32", "size.num_layers=2", "size.kv_latent_dim=8", "size.hub_size=8",
    "size.chunk_size=16", "tokenizer.vocab_size=320", "seq_len=64", "batch_size=4", "previews=[]",
]  # fmt: skip
ANIMALS = ["cat", "dog", "fox", "owl", "hen", "bee", "ant", "cow", "elk", "yak"]
PLACES = ["river", "forest", "garden", "meadow", "harbour", "café", "mountain", "village"]
DEEDS = ["found a key", "sang a song", "lost a hat", "baked a pie", "drew a map", "told a joke"]


def stories(count, seed=0):
    """Distinct documents of unequal length."""
    pick = random.Random(seed)

    def sentence():
        return f"The {pick.choice(ANIMALS)} went to the {pick.choice(PLACES)} and {pick.choice(DEEDS)}."

    return [f"Story {n}.\n" + " ".join(sentence() for _ in range(pick.randint(1, 6))) for n in range(count)]


def conversations(count, seed=0):
    pick, rows = random.Random(seed), []
    for number in range(count):
        animal = pick.choice(ANIMALS)
        category, question, answer = pick.choice(
            [
                ("where", f"Where is {animal} {number}?", f"At the {PLACES[ANIMALS.index(animal) % 8]}."),
                ("what", f"What did {animal} {number} do?", f"The {animal} {pick.choice(DEEDS)}."),
            ]
        )
        rows.append({"question": question, "answer": answer, "category": category})
    return rows


def preferences(count, seed=0):
    """The chosen answer is the right one."""
    rows = conversations(count, seed)
    return [
        {
            "prompt": row["question"],
            "chosen": row["answer"],
            "rejected": row["answer"][:4] + "no idea" + " at all" * (n % 3),
        }
        for n, row in enumerate(rows)
    ]


def quiz(count, seed=0):
    pick, rows = random.Random(seed), []
    for number in range(count):
        choices = pick.sample(PLACES, pick.randint(3, 4))
        question = f"Where did the {pick.choice(ANIMALS)} of story {number} go?"
        rows.append({"question": question, "choices": choices, "answer": pick.randrange(len(choices))})
    return rows


def length_reward(prediction, reference, prompt):
    return len(prediction)


def zipf_texts(count):
    """Rarer and rarer words, so that there is always more to learn. The stories are learned at a stroke."""
    pick = random.Random(0)
    words = ["".join(pick.choices("aeioubdgklmnprst", k=pick.randint(2, 6))) for _ in range(500)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return [" ".join(pick.choices(words, weights, k=25)) for _ in range(count)]


def write_stories(path, documents):
    path.write_text("".join(f"{text}\n<|endoftext|>\n" for text in documents), encoding="utf-8")
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def small_model(name, vocab_size=64, **options):
    """With large random weights everywhere, so that a fault in any part shows in the logits."""
    if name in ("llama", "nanochat"):
        sizes = {"dim": 32, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2}
        model = (Llama if name == "llama" else NanoChat)(vocab_size, **sizes | options)
    else:
        sizes = {"dim": 32, "num_layers": 2, "num_heads": 4, "kv_latent_dim": 12, "hub_size": 8}
        memory = {"num_specialized_hubs": 3, "num_terminals": 2, "slots_per_terminal": 3, "chunk_size": 8}
        model = XoneLM(vocab_size, **sizes | memory | options)
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.15 * torch.randn_like(param))
    return model.eval()


def with_tags(tokenizer, kind):
    """A copy in which the think and tool tags are "added" tokens, "special" ones, or with None plain text."""
    backend = tokenizer.backend_with_special_tokens()
    add = backend.add_special_tokens if kind == "special" else backend.add_tokens
    add(["<think>", "</think>", "<tool_call>", "</tool_call>"] if kind else [])
    return type(tokenizer)(backend, tokenizer.named_tokens, tokenizer.chat_template)


WORD = {"type": "string", "maxLength": 4}
TICKET = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["bug", "Köln €"]},
        "tags": {"type": "array", "items": WORD, "maxItems": 2},
    },
    "required": ["kind", "tags"],
    "additionalProperties": False,
}
