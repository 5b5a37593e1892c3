import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from backports import zstd

from lmexp.checks import UserError
from lmexp.data import ChatData, Turn
from lmexp.data.readers.tables import cells, json_files
from lmexp.data.records import message_of
from tests.samples import conversations, write_jsonl

PAIRS = [
    ("Who is he?", "007"),
    ("N/A", "null"),
    ('Say "a; b, c"\ttwice', "a; b, c\n\na; b, c"),
    (" Où? 🙂", "=1+1 "),
    ("What's 1.50?", "1.50"),
]
SHAPES = {
    "openai": lambda q, a: {
        "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
    },
    "parts": lambda q, a: {
        "Messages": [
            {"Role": "USER", "Content": [{"type": "text", "text": q[:2]}, {"type": "text", "text": q[2:]}]},
            {"Role": "Assistant", "Content": [{"type": "text", "text": a}]},
        ]
    },
    "values": lambda q, a: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "value": q}]},
            {"role": "assistant", "content": [{"type": "text", "value": a}]},
        ]
    },
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "dolly": lambda q, a: {"Instruction": q, "Context": "", "Response": a},
    "completion": lambda q, a: {"id": "1", "prompt": q, "completion": a},
    "qa": lambda q, a: {"ANSWER": a, "Question ": q},
}


def sheet(rows, delimiter=",", above="", gap=None, encoding="utf-8"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values())
        if gap is not None:
            text.write(gap * (len(row) - 1) + "\n")
    whole = above + text.getvalue()
    return (whole if encoding == "utf-8" else whole.replace("\n", "\r\n")).encode(encoding)


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


def arrow(rows, new_writer):
    data, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with new_writer(data, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return data.getvalue()


def workbook(rows):
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes on this file"])
    page = book.create_sheet()
    for line in [["My chats"], [], list(rows[0]), *(row.values() for row in rows)]:
        page.append([cell if isinstance(cell, str) else json.dumps(cell) for cell in line])
    for cell in (cell for line in page.iter_rows() for cell in line if cell.data_type == "f"):
        cell.data_type = "s"
    book.save(data)
    return data.getvalue()


def as_pandas_writes(rows):
    return sheet(
        [{key: cell if isinstance(cell, str) else repr(cell) for key, cell in row.items()} for row in rows]
    )


FILES = {
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "windows.jsonl": lambda rows: "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"),
    "lines.json": lambda rows: "\n".join(map(json.dumps, rows)).encode("utf-16"),
    "a.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "a.jsonl.gz": lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode()),
    "d[1].csv": sheet,
    "a.tsv": lambda rows: sheet(rows, "\t", gap=""),
    "excel.CSV": lambda rows: sheet(rows, ";", "Questions, and answers;;\n;;\n", ";", "utf-8-sig"),
    "unicode.txt": lambda rows: sheet(rows, "\t", encoding="utf-16"),
    "a.csv.gz": lambda rows: gzip.compress(sheet(rows, ";", "sep=;\n")),
    "a.parquet": parquet,
    "a.jsonl.zst": lambda rows: zstd.compress("\n".join(map(json.dumps, rows)).encode()),
    "a.json.bz2": lambda rows: bz2.compress(json.dumps(rows).encode()),
    "a.tsv.xz": lambda rows: lzma.compress(sheet(rows, "\t")),
    "keyed.json": lambda rows: json.dumps(
        {"version": 2, "authors": [{"name": "x"}], "data": rows, "n": 5}
    ).encode(),
    "pretty.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "pandas.csv": as_pandas_writes,
    "a.xlsx": workbook,
    "stream.arrow": lambda rows: arrow(rows, pyarrow.ipc.new_stream),
    "a.feather": lambda rows: arrow(rows, pyarrow.ipc.new_file),
}


def read(*rows, **options):
    return list(ChatData(str(write_jsonl(Path("rows.jsonl"), rows)), **options).records())


@pytest.fixture(scope="module")
def chat_tokenizer(tokenizer):
    return tokenizer.for_chat()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_and_file_type_gives_the_same_tokens(shape, name, chat_tokenizer):
    Path(name).write_bytes(FILES[name]([SHAPES[shape](*pair) for pair in PAIRS]))
    split = ChatData(name, val_fraction=1).prepare(chat_tokenizer, 128).val
    texts = [
        chat_tokenizer.decode(split.document(n)[0].tolist(), skip_special_tokens=False)
        for n in range(len(split))
    ]
    assert texts == [
        f"<|endoftext|><|user|>\n{q}<|endofturn|>\n<|assistant|>\n{a}<|endofturn|>\n" for q, a in PAIRS
    ]


def test_system_context_history_and_numbers():
    [record] = read(
        {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": 3, "history": [["a", "b"]]}
    )
    assert record.content == [
        Turn("system", "Be brief."), Turn("user", "a"), Turn("assistant", "b"),
        Turn("user", "Add.\n\n1 2"), Turn("assistant", "3"),
    ]  # fmt: skip


def test_tool_turns_and_weights(chat_tokenizer):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": "Guess", "weight": 0},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two"},
    ]
    read({"messages": messages})
    tokens, supervised = ChatData("rows.jsonl", val_fraction=1).prepare(chat_tokenizer, 256).val.document(0)
    learned = chat_tokenizer.decode(tokens[supervised].tolist(), skip_special_tokens=False)
    assert (
        learned
        == '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|endofturn|>Two<|endofturn|>'
    )


def test_mapped_names():
    expected = [Turn("user", "q"), Turn("assistant", "a")]
    assert (
        read({"Frage": "q", "Antwort": "a", "output": "x"}, fields={"prompt": "frage", "answer": "Antwort"})[
            0
        ].content
        == expected
    )
    turns = [{"who": "client", "says": "q"}, {"who": "agent", "says": "a"}]
    fields = {"messages": "log", "role": "who", "content": "says", "user": "client", "assistant": "agent"}
    assert read({"log": turns}, fields=fields)[0].content == expected


def test_domain_is_the_named_field_else_a_known_one_else_the_file():
    row = {"question": "q", "answer": "a", "topic": "t"}
    assert [r.domain for r in read(row | {"Source": "s"}, row | {"source": "s", "category": "c"}, row)] == [
        "s",
        "c",
        "rows",
    ]
    assert read(row | {"domain": "d"}, domain_field="Topic")[0].domain == "t"


GOOD = '{"question": "q", "answer": "a"}\n'
BROKEN = [
    ("a.jsonl", GOOD + '\n{"question": "q", \n', "a.jsonl, line 3: not valid JSON"),
    ("a.jsonl", GOOD + '{"frage": "q", "antwort": "a"}', "line 2.*'frage', 'antwort'.*data.fields"),
    ("a.jsonl", GOOD + '{"question": "q", "answer": "a", "output": "b"}', "line 2: output and answer"),
    ("a.jsonl", GOOD + '{"question": {"text": "q"}, "answer": "a"}', "line 2.*should be text"),
    ("a.jsonl", GOOD + '{"messages": [{"role": "elf", "content": "a"}]}', "line 2: unknown role 'elf'"),
    (
        "a.jsonl",
        GOOD + '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
        "line 2.*image_url",
    ),
    ("a.jsonl", GOOD + "[" * 100_000, "line 2.*nested deeper"),
    ("a.jsonl", GOOD + '{"a":' * 70 + "1" + "}" * 70, "line 2.*nested deeper"),
    ("a.json", f'[{GOOD},{{"question": "q", "answer": "\\ud83d"}}]', "a.json, line 2.*surrogate"),
    ("a.json", f"[\n{GOOD},\n7]", "a.json, line 4.*JSON object"),
    ("a.csv", 'question,answer\n"two\nlines",a\nq,a,b\n', "a.csv, line 4: 3 cells under a header of 2"),
]
FATAL = [
    ("a.csv", 'question,answer\nq,a\n"open,a\nq,a\n', "line 3: a quote"),
    ("a.csv", "frage;antwort\nq;a\n", "no header.*'frage', 'antwort'"),
    ("a.csv", "question,answer,Answer\nq,a,b\n", "two columns are named 'answer'"),
    ("a.json", f"[\n{GOOD}", "cut off"),
    ("a.xlsx", "PK", "cannot be read as a workbook"),
    ("a.xls", "old", "Save it as .xlsx"),
    ("a.json", f'{{"train": [{GOOD}], "test": [{GOOD}]}}', "both 'train' and 'test'"),
    ("a.json", f'[\n{GOOD},\n{{"question": q}}]', "line 4: not valid JSON"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_broken_row_stops_the_run_unless_skipped(name, content, message, chat_tokenizer):
    Path(name).write_text(content)
    corpus = ChatData(name, val_fraction=1, skip_bad_rows=True).prepare(chat_tokenizer, 64)
    assert len(corpus.val) == 1 and corpus.metadata["drop_reasons"]["broken row"]["rows"] == 1
    with pytest.raises(UserError, match=message):
        ChatData(name, val_fraction=1).prepare(chat_tokenizer, 64)


@pytest.mark.parametrize(("name", "content", "message"), FATAL, ids=range(len(FATAL)))
def test_broken_file_cannot_be_skipped_over(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        list(ChatData(name, skip_bad_rows=True).records())


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.tsv", "a.parquet"])
def test_size_limit(name, monkeypatch):
    monkeypatch.setattr(cells, "MAX_RECORD_CHARS", 1000)
    Path(name).write_bytes(FILES[name]([{"question": "q", "answer": "a\n" * 1000}]))
    with pytest.raises(UserError, match="longer than the limit"):
        list(ChatData(name).records())


def test_truncation_is_counted_and_never_cached_stale(chat_tokenizer):
    rows = [("q", "a"), ("q", "long " * 40), ("long " * 40, "a"), ("q", " ")]
    read(*({"question": q, "answer": a} for q, a in rows))
    source = ChatData("rows.jsonl", val_fraction=1)
    short, long = (source.prepare(chat_tokenizer, seq_len) for seq_len in (32, 512))
    assert short.metadata["counts"]["val"] == {"supervised_tokens": 2 + 24, "dropped": 2, "truncated": 1}
    assert short.metadata["drop_reasons"]["no answer within seq_len=32"]["first"].endswith("line 3")
    assert (len(short.val), len(long.val)) == (2, 3)

    other = type(chat_tokenizer)(
        chat_tokenizer.backend, chat_tokenizer.named_tokens, "Hi" + chat_tokenizer.chat_template
    )
    assert source.prepare(other, 32).fingerprint != short.fingerprint


@pytest.mark.parametrize("number", ["1.50", "1e-05", "9" * 30])
@pytest.mark.parametrize(("name", "around"), [("a.jsonl", "%s"), ("a.json", "[%s,\n]")])
def test_json_numbers_keep_their_spelling_and_nan_is_an_empty_cell(name, around, number):
    Path(name).write_text(around % f'{{"instruction": "Price?", "input": NaN, "output": {number}}}')
    [record] = ChatData(name).records()
    assert record.content == [Turn("user", "Price?"), Turn("assistant", number)]


def test_a_conversation_whose_user_says_nothing_is_dropped():
    [row] = ChatData(str(write_jsonl(Path("a.jsonl"), [SHAPES["openai"](" ", "Yes.")]))).records()
    assert (row.reason, row.broken) == ("empty prompt", False)


def test_json_is_read_alike_wherever_its_chunks_end(monkeypatch):
    rows = [{"question": q, "answer": a, "n": 10**9, "ok": None} for q, a in PAIRS * 3]
    Path("a.json").write_text(json.dumps({"count": 1.25e-9, "rows": rows}, indent=1))
    expected = [(record.content, record.where) for record in ChatData("a.json").records()]
    assert len(expected) == 15 and expected[1][1] == "a.json, line 10"
    for size in range(1, 80):
        monkeypatch.setattr(json_files, "CHUNK_CHARS", size)
        assert [(record.content, record.where) for record in ChatData("a.json").records()] == expected


@pytest.mark.parametrize(
    "spell",
    [
        lambda turns: json.dumps(turns, indent=2),
        lambda turns: json.dumps({"tools": [], "messages": turns}, indent=2),
        lambda turns: json.dumps({"messages": turns}),
        lambda turns: json.dumps([turns]),
        lambda turns: "\n".join(map(json.dumps, turns)),
    ],
)
def test_one_conversation_in_each_file(spell):
    for number, pair in enumerate(PAIRS):
        Path(f"{number}.json").write_text(spell(SHAPES["openai"](*pair)["messages"]))
    expected = [[Turn("user", q), Turn("assistant", a)] for q, a in PAIRS]
    assert [record.content for record in ChatData(".").records()] == expected


def test_turns_of_several_conversations_are_not_taken_for_one():
    [row] = read(
        *({"conversation_id": n // 2, "role": ("user", "assistant")[n % 2], "content": "a"} for n in range(4))
    )
    assert "several conversations" in row.reason


@pytest.mark.parametrize("as_json", [False, True])
def test_parquet_gives_turns_back_as_they_were_written(as_json):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
        ]

    rows = [{"messages": calling(a=1)}, {"messages": calling(b="x")}]
    table = pyarrow.Table.from_pylist(rows)
    if as_json:
        texts = pyarrow.array([json.dumps(turn) for row in rows for turn in row["messages"]], pyarrow.json_())
        table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2, 4], texts)})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert [list(map(message_of, record.content)) for record in ChatData("a.parquet").records()] == [
        row["messages"] for row in rows
    ]


def test_every_field_of_a_turn_and_the_rows_tools_are_kept():
    turns = [{"role": "user", "content": "q", "name": "Al"}, {"role": "assistant", "content": "a", "Mood": 3}]
    [record] = read(
        {"messages": turns, "tools": '[{"name": "f"}]', "chat_template_kwargs": {"effort": "low"}}
    )
    assert list(map(message_of, record.content)) == turns
    assert record.template_args == {"tools": [{"name": "f"}], "effort": "low"}
    role, content, supervised = record.content[1]
    assert (role, content, supervised) == ("assistant", "a", True)


OFF = {"loss": False, "Train": "false", "weight": 0.0, "label": False, "loss_weight": 0, "lossWeight": "0"}


@pytest.mark.parametrize("flag", [{name: value} for name, value in OFF.items()], ids=OFF)
def test_a_flagged_turn_is_context_only(flag):
    first, second = (SHAPES["openai"]("q", answer)["messages"] for answer in "ab")
    [record] = read({"messages": [first[0], first[1] | flag, *second]})
    assert [turn.supervised for turn in record.content[1::2]] == [False, True]


def notes_of(tokenizer, *rows, **options):
    read(*rows, **options)
    return ChatData("rows.jsonl", val_fraction=1, **options).prepare(tokenizer, 64).metadata["notes"]


def with_fields(asked=(), answered=()):
    user, assistant = SHAPES["openai"]("q", "a")["messages"]
    return {"messages": [user | dict(asked), assistant | dict(answered)]}


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (with_fields(answered={"loss_weight": 0.5}), "'loss_weight' of assistant turns"),
        (with_fields(answered={"masked": True}), "'masked' of assistant turns"),
        (with_fields(answered={"Lernen": "nein"}), "'Lernen' of assistant turns"),
        (with_fields(answered={"label": 0}), "'label' of assistant turns"),
        (
            with_fields(answered={"content": [{"type": "text", "text": "a", "train": False}]}),
            "'content.train'",
        ),
        (with_fields(asked={"train": True}), "'train' of user turns"),
        (with_fields() | {"Sample Weight": 0}, "'sample weight'"),
        (with_fields() | {"loss_mask": [0, 1]}, "'loss_mask'"),
        (with_fields() | {"label": "bad"}, "'label'"),
        (with_fields() | {"prompt": "Another question"}, "'prompt'"),
        (with_fields(asked={"role": "system"}) | {"system": "Another rule"}, "'system'"),
        (with_fields() | {"documents": "A text"}, "'documents'"),
        (with_fields() | {"chat_template_kwargs": {"effort": "low"}}, "'effort'"),
    ],
)
def test_a_field_that_has_no_effect_is_named_once(row, named, chat_tokenizer):
    [(note, where)] = notes_of(chat_tokenizer, with_fields(), row, row).items()
    assert named in note and where == "rows.jsonl, line 2"


def test_ids_empty_fields_and_what_has_an_effect_are_not_named(chat_tokenizer):
    row = with_fields({"weight": 0, "name": "Al"}, {"loss_weight": 1, "mood": "glad", "turn_id": 2})
    template = chat_tokenizer.chat_template + "{{ messages[-1].mood }}"
    row |= {"id": 7, "comment": "", "category": "c", "label": True}
    assert notes_of(chat_tokenizer.with_template(template), row) == {}


def test_the_users_own_flag_is_honoured_and_a_fraction_is_refused():
    messages = with_fields(answered={"keep": 0})["messages"] + with_fields(answered={"keep": 1})["messages"]
    fractions = with_fields(answered={"keep": 0.5}), with_fields(answered={"weight": 0.5})
    record, *refused = read({"messages": messages}, *fractions, fields={"weight": "keep"})
    assert [turn.supervised for turn in record.content[1::2]] == [False, True]
    assert [row.reason for row in refused] == [
        f"a turn's {name} should be 0 or 1, not 0.5" for name in ("keep", "weight")
    ]


def test_bad_answers_are_left_out_and_other_ratings_are_pointed_out(chat_tokenizer):
    row = {"question": "q", "answer": "a"}
    good, bad, spelled = read(row | {"label": True}, row | {"label": False}, row | {"kto_tag": "FALSE"})
    assert good.content and not bad.broken and "bad answer" in bad.reason and "kto_tag" in spelled.reason
    assert read(row | {"label": False}, fields={"label": None})[0].content
    assert [
        hasattr(each, "content") for each in read(row | {"ok": 0}, row | {"ok": 1}, fields={"label": "ok"})
    ] == [False, True]
    read(row | {"rating": 1})
    [note] = ChatData("rows.jsonl", val_fraction=1).prepare(chat_tokenizer, 64).metadata["notes"]
    assert "'rating'" in note
    [note] = notes_of(chat_tokenizer, row | {"ok": 0.5}, fields={"label": "ok"})
    assert "'ok' is neither true nor false" in note
    assert "preference pairs" in read({"prompt": "q", "chosen": "a", "rejected": "b"})[0].reason


def test_a_tsv_file_without_quoting_keeps_its_quotes():
    for pairs in [("q1", '"To be'), ("q2", "a2"), ("q3", 'it is 5"')], [('"Hello" in French?', '"Bonjour"')]:
        Path("a.tsv").write_text("question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in pairs))
        assert [tuple(turn.content for turn in each.content) for each in ChatData("a.tsv").records()] == pairs


def test_a_quote_that_swallows_rows_of_a_csv_file_is_pointed_out():
    Path("a.csv").write_text('question,answer\nq1,"To be\nq2,a2\nq3,it is 5"\n')
    source = ChatData("a.csv")
    assert len(list(source.records())) == 1 and list(source.notes.values()) == ["a.csv, line 2"]


def test_system_text_is_for_conversations_without_one_and_leaves_the_split_alone(chat_tokenizer):
    read(*conversations(40), {"system": "Own.", "question": "q", "answer": "a"})
    plain, ruled = (
        ChatData("rows.jsonl", system=system).prepare(chat_tokenizer, 128) for system in (None, "Rule.")
    )
    texts = [chat_tokenizer.decode(split.tokens.tolist()) for split in (plain.val, ruled.val, ruled.train)]
    assert texts[1].replace("\nRule.\n", "") == texts[0]
    assert ("".join(texts[1:]).count("Rule."), "".join(texts[1:]).count("Own.")) == (40, 1)
