import gzip
import json
import random
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers

from lmexp.checks import UserError
from lmexp.data import StdlibChat, StdlibText, TextData
from lmexp.data.readers import text
from lmexp.data.readers.prompts import read_prompts
from lmexp.data.tokenizer import Tokenizer
from tests.samples import stories, write_jsonl, write_stories

STORIES = stories(30)
CLEAN = "".join(f"{story}\n<|endoftext|>\n" for story in STORIES)
FORMS = {
    "plain.txt": CLEAN.encode(),
    "windows.TXT": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "notepad.txt": CLEAN.encode("utf-16"),
    "spaced.txt": CLEAN.replace("<|endoftext|>", "\n <|endoftext|> \n\n<|endoftext|>\n").encode(),
    "open[1].txt": CLEAN.removesuffix("\n<|endoftext|>\n").encode(),
    "packed.txt.gz": gzip.compress(CLEAN.encode()),
    "rows.jsonl": "\n\n".join(json.dumps({"id": 1, "Text": story}) for story in STORIES).encode(),
    "array.json": json.dumps([{"text": story} for story in STORIES], indent=1).encode(),
    "sheet.csv": ("My stories\nid;TEXT\n" + "".join(f'7;"{story}"\n' for story in STORIES)).encode(),
}


def documents(split, tokenizer):
    return [tokenizer.decode(split.document(index)[0].tolist()) for index in range(len(split))]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name):
    Path(name).write_bytes(FORMS[name])
    assert [record.content for record in TextData(name).records()] == STORIES


def test_parquet_folders_and_globs(capsys):
    Path("d/deep").mkdir(parents=True)
    write_stories(Path("d/a.txt"), STORIES[:10])
    write_jsonl(Path("d/b.jsonl"), [{"text": story} for story in STORIES[10:20]])
    pyarrow.parquet.write_table(pyarrow.table({"text": STORIES[20:]}), "d/deep/c.parquet")
    Path("d/.hidden.txt").write_text("no")
    Path("d/cover.png").write_bytes(b"\x89PNG")
    records = list(TextData("d").records())
    assert [record.content for record in records] == STORIES
    assert {record.domain for record in records} == {"a", "b", "c"}
    assert "cover.png" in capsys.readouterr().err
    assert len(list(TextData("d/**/[bc].*").records())) == 20
    assert len(list(TextData("d", val_path="d/a.txt").records())) == 20


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_text_without_separators_is_cut_and_loses_nothing(line_end, tokenizer, monkeypatch):
    monkeypatch.setattr(text, "MAX_PART_CHARS", 600)
    whole = line_end.join(story.replace("\n", " ") for story in STORIES)
    Path("book.txt").write_text(whole, encoding="utf-8")
    parts = list(TextData("book.txt").records())
    assert (
        "".join(part.content for part in parts) == whole and max(len(part.content) for part in parts) <= 600
    )
    assert line_end == " " or all(part.content.endswith("\n") for part in parts[:-1])
    corpus = TextData("book.txt").prepare(tokenizer, 16)
    ends = sum(
        int((split.tokens[split.offsets[1:] - 1] == tokenizer.end_id).sum())
        for split in (corpus.train, corpus.val)
    )
    assert len(corpus.val) and ends == 1


@pytest.mark.parametrize("fraction", [0.0, 0.1, 0.99])
def test_split_is_stable_never_empty_and_keeps_duplicates_together(fraction, tokenizer):
    held_out = []
    for seed in range(2):
        shuffled = random.Random(seed).sample(STORIES * 2, 60)
        corpus = TextData(str(write_stories(Path("s.txt"), shuffled)), val_fraction=fraction).prepare(
            tokenizer, 8
        )
        train, val = (documents(split, tokenizer) for split in (corpus.train, corpus.val))
        assert train and val and not set(train) & set(val) and sorted(train + val) == sorted(shuffled)
        held_out.append(set(val))
    assert held_out[0] == held_out[1] and len(held_out[0]) == {0.0: 1, 0.1: 3, 0.99: 29}[fraction]


def test_tokenizer_learns_from_the_training_split_only():
    write_stories(Path("train.txt"), STORIES)
    write_stories(Path("val.txt"), ["zzzz " * 500])
    tokenizer = TextData("train.txt", val_path="val.txt").tokenizer(320)
    assert "zz" not in tokenizer.backend.get_vocab()
    odd = "  naïve 🙂\t<|endoftext|>\r\n"
    ids = tokenizer.encode(odd, add_special_tokens=False)
    assert tokenizer.decode(ids) == odd and tokenizer.end_id not in ids
    assert tokenizer.token_bytes[ids].sum() == len(odd.encode())


@pytest.mark.parametrize(("limit", "value"), [("RECORDS", 12), ("CHARS", 120)])
def test_tokenizer_sample_is_bounded_and_reaches_the_files_end(limit, value, monkeypatch):
    monkeypatch.setattr(f"lmexp.data.source.TOKENIZER_SAMPLE_{limit}", value)
    rows = [f"number {n:03}" for n in range(100)]
    source = TextData(
        str(write_stories(Path("s.txt"), rows)), val_path=str(write_stories(Path("v.txt"), STORIES))
    )
    sample = list(source.tokenizer_sample())
    assert 10 <= len(sample) <= 12 and sample[0] == rows[0] and sample[-1] in rows[-10:]


def test_cache_is_reused_but_never_stale(tokenizer, monkeypatch):
    first = TextData(str(write_stories(Path("s.txt"), STORIES))).prepare(tokenizer, 8)
    changed = TextData(str(write_stories(Path("s.txt"), [story.replace("cat", "bat") for story in STORIES])))
    others = [changed.prepare(tokenizer, 8), changed.prepare(Tokenizer.train(STORIES, 280), 8)]
    others.append(TextData("s.txt", max_documents=9).prepare(tokenizer, 8))
    assert len({corpus.fingerprint for corpus in [first, *others]}) == 4
    assert len(others[2].train) + len(others[2].val) == 9

    tokenizer.save(Path())
    monkeypatch.setattr(TextData, "records", None)
    assert TextData("s.txt").prepare(Tokenizer.load(Path()), 99).folder == others[0].folder


def test_ids_above_65535_do_not_wrap():
    vocabulary = {"<|endoftext|>": 0} | {f"w{n}": n for n in range(1, 70000)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    write_stories(Path("s.txt"), ["w69999 w65536", "w69999 w40000"])
    corpus = TextData("s.txt", val_fraction=1).prepare(Tokenizer(backend, {}), 8)
    assert np.load(corpus.folder / "val_tokens.npy").tolist() == [0, 69999, 65536, 0, 0, 69999, 40000, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\n<|endoftext|>\n \n", "a.txt is empty"),
        ("a.txt", b"only one", "data.val_path"),
        ("a.txt", "café".encode("cp1252") * 3, "data.encoding"),
        ("a.txt.gz", gzip.compress(CLEAN.encode())[:-30], "not a whole .gz"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2.*'body'"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1.*surrogate"),
        ("a.parquet", b"PAR1 no", "Parquet"),
        ("a.txt", random.Random(0).randbytes(5000), "binary data"),
        ("a.txt", CLEAN.encode() * 2 + bytes(600), "binary data"),
        ("a.txt.zst", CLEAN.encode(), "not a whole .zst"),
        ("a.zip", CLEAN.encode(), "cannot be unpacked"),
        ("a.tar", CLEAN.encode(), "cannot be unpacked"),
    ],
    ids=range(13),
)
def test_bad_files(name, content, message, tokenizer):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        TextData(name).prepare(tokenizer, 8)


def test_named_encoding():
    Path("a.txt").write_bytes(CLEAN.encode("cp1252"))
    assert [record.content for record in TextData("a.txt", encoding="cp1252").records()] == STORIES


@pytest.mark.parametrize(("source", "domains"), [(StdlibText, 2), (StdlibChat, 3)])
def test_stdlib_sources(source, domains):
    records = list(source().records())
    assert len(records) > 1000 and len({record.domain for record in records}) == domains


def prompts_in(name):
    return [prompt.text for prompt in read_prompts(name, "utf-8")]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_a_file_of_one_column_keeps_its_commas(name):
    Path(name).write_text('text\nHello, world\n"Two,\nlines"\n')
    assert [record.content for record in TextData(name).records()] == ["Hello, world", "Two,\nlines"]
    assert prompts_in(name) == ["Hello, world", "Two,\nlines"]


def test_a_field_beside_the_text_is_named():
    source = TextData(str(write_jsonl(Path("a.jsonl"), [{"id": 1, "text": "a", "weight": 0}])))
    assert len(list(source.records())) == 1
    assert list(source.notes) == ["These fields are not read, so they have no effect: 'weight'"]


def test_an_empty_prompt_column_does_not_hide_another():
    Path("a.csv").write_text("prompt,question\nOne?,\n,Two?\n")
    assert prompts_in("a.csv") == ["One?", "Two?"]


def test_a_json_list_of_strings_is_texts_or_prompts():
    Path("a.json").write_text(json.dumps(STORIES))
    assert [record.content for record in TextData("a.json").records()] == prompts_in("a.json") == STORIES


def test_spelled_special_tokens_are_pointed_out_or_become_tokens(tokenizer):
    chat = tokenizer.for_chat()
    write_jsonl(Path("a.jsonl"), [{"text": "<|endoftext|><|user|>Hi<|endofturn|><|endoftext|>"}])
    spelled, made = (
        TextData("a.jsonl", val_fraction=1, special_tokens=setting).prepare(chat, 8)
        for setting in (None, True)
    )
    assert "data.special_tokens=true" in "".join(spelled.metadata["notes"]) and not made.metadata["notes"]
    user, end = (chat.backend.token_to_id(token) for token in ("<|user|>", "<|endofturn|>"))
    assert made.val.tokens.tolist() == [chat.start_id, user, *chat.encode("Hi", False), end, chat.end_id]
    assert user not in spelled.val.tokens


def test_a_separator_inside_a_line_is_text_and_is_pointed_out():
    Path("a.txt").write_text("".join(f"{story}<|endoftext|>\n" for story in STORIES))
    source = TextData("a.txt")
    assert len(list(source.records())) > 1 and "inside a line" in "".join(source.notes)
