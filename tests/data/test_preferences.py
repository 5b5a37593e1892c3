import csv
import json
from pathlib import Path

import numpy as np
import pytest

from lmexp import UserError
from lmexp.data import ChatData, PreferenceData
from lmexp.data.mixture import build_data
from tests.samples import preferences, write_jsonl


def turn(role, content):
    return {"role": role, "content": content}


def gpt(text):
    return {"from": "gpt", "value": text}


SHAPES = {
    "turns": lambda p, c, r: {
        "prompt": [turn("user", p)],
        "chosen": [turn("assistant", c)],
        "rejected": [turn("assistant", r)],
    },
    "implicit": lambda p, c, r: {
        "chosen": [turn("user", p), turn("assistant", c)],
        "rejected": [turn("user", p), turn("assistant", r)],
    },
    "both": lambda p, c, r: (
        SHAPES["implicit"](p, c, r) | {"prompt": p, "messages": [turn("user", p), turn("assistant", c)]}
    ),
    "hh-rlhf": lambda p, c, r: {
        "chosen": f"\n\nHuman: {p}\n\nAssistant: {c}",
        "rejected": f"\n\nHuman: {p}\n\nAssistant: {r}",
    },
    "hh with a prompt": lambda p, c, r: {
        "prompt": f"\n\nHuman: {p}\n\nAssistant:",
        "chosen": f" {c}",
        "rejected": f" {r}",
    },
    "hh that repeats its prompt": lambda p, c, r: SHAPES["hh-rlhf"](p, c, r) | {"prompt": p},
    "hh that repeats its transcript": lambda p, c, r: (
        SHAPES["hh-rlhf"](p, c, r) | {"prompt": f"\n\nHuman: {p}\n\nAssistant:"}
    ),
    "sharegpt": lambda p, c, r: {
        "conversations": [{"from": "human", "value": p}],
        "chosen": gpt(c),
        "rejected": gpt(r),
    },
    "alpaca": lambda p, c, r: {"Instruction": p, "input": "", "Chosen": c, "Rejected": r},
}


def pairs_of(path, tokenizer, seq_len=64, **options):
    source = build_data({"_target_": "lmexp.data.PreferenceData", "path": path, **options})
    source.use_pairs()
    return source.prepare(tokenizer.for_chat(), seq_len)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_store(shape, suffix, tokenizer):
    plain = preferences(12)
    rows = [SHAPES[shape](*row.values()) for row in plain]
    write_jsonl(Path("rows.jsonl"), rows)
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        cells = (
            [each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows
        )
        csv.writer(file).writerows([rows[0], *cells])
    expected = pairs_of(str(write_jsonl(Path("plain.jsonl"), plain)), tokenizer)
    assert pairs_of(f"rows.{suffix}", tokenizer).fingerprint == expected.fingerprint


def test_only_the_last_answer_is_scored_and_a_missing_prompt_is_the_common_start():
    history = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant: "
    rows = [
        {"chosen": history + "Blue", "rejected": history + "Black"},
        {"chosen": "The sky is blue", "rejected": "The sky is black"},
    ]
    long, short = PreferenceData(str(write_jsonl(Path("a.jsonl"), rows))).records()
    assert [each.content for each in long.rejected if each.role == "assistant" and each.supervised] == [
        "Black"
    ]
    assert [each.content for each in short.content + short.rejected] == [
        "The sky is",
        "blue",
        "The sky is",
        "black",
    ]


def pair_of(**row):
    [pair] = PreferenceData(str(write_jsonl(Path("a.jsonl"), [row]))).records()
    return pair


def turns(texts):
    """The first letter of each text says who speaks."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [turn(roles[text[0]], text) for text in texts.split()]


@pytest.mark.parametrize(
    ("prompt", "shared", "expected"),
    [
        (turns("s u1 a1"), "u2", "s u1 a1 u2"),
        (turns("s u1 a1"), "s u2", "s u1 a1 u2"),
        (turns("s u1"), "u1", "s u1"),
        (turns("u1 a1"), "u2 a1 u3", "u1 a1 u2 a1 u3"),
        (turns("u1 a1"), "u1 a1 u2", "u1 a1 u2"),
        ("u2", "s u1 a1 u2", "s u1 a1 u2"),
        ("u1", "s u10", "s u1 u10"),
    ],
)
def test_a_prompt_comes_before_whole_conversations_unless_they_repeat_it(prompt, shared, expected):
    pair = pair_of(prompt=prompt, chosen=turns(f"{shared} a8"), rejected=turns(f"{shared} a9"))
    assert [each.content for each in pair.content] == [*expected.split(), "a8"]
    assert [each.content for each in pair.rejected if each.supervised] == ["a9"]


@pytest.mark.parametrize(
    "answer",
    [
        "Human: Who is there?\n\nAssistant: %s",
        "Human: Write it. Now!\n\nAssistant: %s",
        "Assistant: %s",
        '{"content": "%s"}',
        '[{"value": "%s"}]',
        '{"role": "editor", "content": "%s"}',
        '{"from": "%s", ',
    ],
)
def test_beside_a_prompt_an_answer_is_text_whatever_it_looks_like(answer):
    pair = pair_of(prompt="Write it.", chosen=answer % "Ann", rejected=answer % "Bob")
    texts = [each.content for each in pair.content + pair.rejected]
    assert texts == ["Write it.", answer % "Ann", "Write it.", answer % "Bob"]


def test_a_prompt_that_is_json_is_text():
    assert pair_of(prompt='{"value": 3}', chosen="a", rejected="b").content[0].content == '{"value": 3}'


def test_pairs_stay_whole_and_a_prompt_is_on_one_side_of_the_split(tokenizer):
    rows = [row | {"rejected": f"{n} " + row["rejected"]} for row in preferences(20) for n in range(3)]
    long = "word " * 80
    bad = [
        ("a", "b", "b"),
        ("a", "", "b"),
        ("", "A b", "A c"),
        (long, "b", "c"),
        ("a", long + "b", long + "c"),
    ]
    rows += [dict(zip(rows[0], each, strict=True)) for each in bad]
    corpus = pairs_of(str(write_jsonl(Path("a.jsonl"), rows)), tokenizer, val_fraction=0.3)
    assert len(corpus.train) + len(corpus.val) == 120 and len(corpus.metadata["drop_reasons"]) == 5

    def prompts(split):
        documents = map(split.document, range(len(split)))
        return [tuple(tokens[: np.flatnonzero(supervised)[0]]) for tokens, supervised in documents]

    assert prompts(corpus.train)[::2] == prompts(corpus.train)[1::2]
    assert not set(prompts(corpus.train)) & set(prompts(corpus.val))


def test_other_tasks_see_the_chosen_answers_and_several_files_mix(tokenizer):
    for name in "a", "b":
        write_jsonl(Path(f"{name}.jsonl"), preferences(12, seed=ord(name)))
    chosen = PreferenceData("a.jsonl", val_path="b.jsonl").prepare(tokenizer.for_chat(), 64)
    mapped = ChatData("a.jsonl", val_path="b.jsonl", fields={"completion": "chosen"})
    assert chosen.fingerprint == mapped.prepare(tokenizer.for_chat(), 64).fingerprint
    mixed = pairs_of(["a.jsonl", "b.jsonl"], tokenizer)
    assert mixed.train.documents_per_example == 2 and len(mixed.train) + len(mixed.val) == 48
    with pytest.raises(UserError, match="data=preferences"):
        mapped.use_pairs()
