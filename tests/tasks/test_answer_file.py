"""task=generate from a file into a file."""

import json
from pathlib import Path

import jsonschema
import pytest

from lmexp import save_model
from tests.samples import SMALL, TICKET, small_model, write_jsonl

SAMPLED = [
    "task=generate",
    "model.path=model",
    "task.chat=true",
    "task.temperature=5",
    "task.output=out.jsonl",
]
DIGITS = [*SAMPLED, "task.prompts=sums.csv", "task.schema=digit.json", "task.n=6"]


@pytest.fixture(autouse=True)
def files(tokenizer):
    chat = tokenizer.for_chat()
    save_model(small_model("llama", len(chat)), chat, "model")
    rows = [f"{n};What is {n} mod 2?;{n % 2};x{n}" for n in range(5)]
    Path("sums.csv").write_text("\n".join(["Id;Question;Answer;Sample", *rows]), encoding="utf-8-sig")
    Path("digit.json").write_text('{"enum": [0, 1]}')


def written(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def test_rows_keep_their_columns_and_a_scorer_keeps_the_right_answers(script):
    result = script("evaluate", *DIGITS).result
    rows = written()
    assert [(row["Id"], row["sample"]) for row in rows] == [
        (str(n), each) for n in range(5) for each in range(6)
    ]
    columns = {"Id": "0", "Question": "What is 0 mod 2?", "original_Sample": "x0", "reference": "0"}
    assert rows[0] == columns | {"completion": rows[0]["completion"], "sample": 0, "finish_reason": "stop"}
    assert (result["answers"], result["kept"]) == (30, 30)

    script("evaluate", *DIGITS, "task.keep=final_number", "task.output=kept.jsonl")
    right = [row for row in rows if row["completion"].strip() == row["reference"]]
    assert written("kept.jsonl") == right and 0 < len(right) < 30
    shown = script("evaluate", *DIGITS, "task.keep=exact_match", "task.output=null").result["generations"]
    assert [(each["text"], each["sample"]) for each in shown] == [
        (row["completion"], row["sample"]) for row in right
    ]


def test_a_schemas_quoted_label_is_kept_as_the_label(script):
    Path("digit.json").write_text('{"enum": ["0", "1"]}')
    script("evaluate", *DIGITS, "task.keep=exact_match")
    assert written() and all(json.loads(row["completion"]) == str(int(row["Id"]) % 2) for row in written())


@pytest.mark.parametrize("keep", ["null", "final_number"])
def test_a_file_that_was_cut_anywhere_is_continued_to_the_same_bytes(keep, script):
    words, file = [*DIGITS, f"task.keep={keep}"], Path("out.jsonl")
    script("evaluate", *words)
    whole = file.read_bytes()
    for size in 20, whole.index(b"\n", 500) + 1, len(whole) - 1, len(whole):
        file.write_bytes(whole[:size])
        again = script("evaluate", *words)
        assert file.read_bytes() == whole and ("Continuing" in again.out) == (size > 20)


def test_a_file_is_never_mixed_or_replaced(script):
    script("evaluate", *DIGITS)
    write_jsonl(Path("own.jsonl"), [{"prompt": "Mine"}])
    before = [Path(name).read_bytes() for name in ("out.jsonl", "own.jsonl")]
    for words, message in [
        (["seed=1", "task.n=2"], "another task.n, seed"),
        (["task.prompts=own.jsonl"], "line 1: it is no answer to these prompts"),
        (["task.prompts=own.jsonl", "task.output=own.jsonl"], "no such job began it"),
        (
            ["task.prompts=own.jsonl", "task.keep=final_number"],
            "own.jsonl, line 1: task.keep=final_number needs",
        ),
        (["task.output=out.csv"], "ends in .jsonl"),
        (["task.schema=none.json"], "none.json"),
        (["task.stop=[a]"], "stop string"),
    ]:
        refused = script("evaluate", *DIGITS, *words)
        assert refused.code and message in refused.err and "Traceback" not in refused.err
    assert [Path(name).read_bytes() for name in ("out.jsonl", "own.jsonl")] == before


def test_sft_reads_the_file_as_the_conversations_that_the_model_had(script):
    from lmexp.data import ChatData

    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    rows = [
        {"text": "File this.", "context": "It broke.", "reasoning": "Not its own."},
        {"messages": [*turns, {"role": "user", "content": "And?"}, {"role": "assistant", "content": "Mine"}]},
        {"prompt": "Again.", "system": "Be slow.", "completion": "Old"},
    ]
    write_jsonl(Path("rows.jsonl"), rows)
    Path("ticket.json").write_text(json.dumps(TICKET))
    words = [
        "task.prompts=rows.jsonl",
        "task.schema=ticket.json",
        "task.max_new_tokens=400",
        "task.system=Be brief.",
    ]
    assert script("evaluate", *SAMPLED, *words, "task.n=4").code == 0
    answers = written()[::4]
    assert [row.get("reference") for row in answers] == [None, "Mine", "Old"]
    expected = [
        ["Be brief.", "File this.\n\nIt broke."],
        ["Be brief.", "Hi", "Ho", "And?"],
        ["Be slow.", "Again."],
    ]
    for row, asked in zip(answers, expected, strict=True):
        jsonschema.validate(json.loads(row["completion"]), TICKET)
        assert [turn.content for turn in ChatData("out.jsonl").content_of(row)] == [*asked, row["completion"]]
    trained = script(
        "train", *SMALL, "task=sft", "data=chat", "data.path=out.jsonl", "max_steps=1", "seq_len=256"
    )
    assert trained.code == 0 and "finish_reason" not in trained.err


def test_task_score_answers_under_a_schema(script, chat_file):
    words = [
        "task=score",
        "model.path=model",
        f"data.path={chat_file}",
        "task.samples=3",
        "task.schema=digit.json",
    ]
    scored = script("evaluate", *words, "seq_len=128")
    assert [row["prediction"].strip() in "01" for row in written(scored.folder / "predictions.jsonl")] == [
        True
    ] * 3


def test_a_row_reaches_the_model_and_then_sft_with_all_that_it_holds(script):
    from lmexp.data import ChatData

    tool = {"type": "function", "function": {"name": "probe", "parameters": {}}}
    rows = [
        {
            "instruction": "One",
            "question": "Two",
            "label": False,
            "completion": [{"role": "assistant", "content": "1"}],
        },
        {"prompt": "And?", "history": [["Hi", "Ho"]], "tools": [tool]},
    ]
    write_jsonl(Path("rows.jsonl"), rows)
    words = [*DIGITS, "task.prompts=rows.jsonl", "task.n=1"]
    script("evaluate", *words)
    assert [row.get("reference") for row in written()] == ["1", None] and written()[0]["label"] is False
    first, second = ChatData("out.jsonl").records()
    assert first.content[0].content == "One" and [turn.content for turn in second.content[:3]] == [
        "Hi",
        "Ho",
        "And?",
    ]
    assert second.template_args == {"tools": [tool]}
    write_jsonl(Path("rows.jsonl"), [rows[1] | {"tools": [tool] * 100}])
    assert script("evaluate", *words, "task.output=null").refused("rows.jsonl, line 1", "Shorten it")


def test_close_choices_do_not_all_fall_the_same_way(script):
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"Toss {n}"} for n in range(60)])
    script("evaluate", *SAMPLED, "task.prompts=rows.jsonl", "task.schema=digit.json", "task.temperature=1000")
    assert 15 < sum(row["completion"].strip() == "1" for row in written()) < 45


def test_a_row_without_a_prompt_is_named(script):
    Path("sums.csv").write_text("Question,Answer\nWhat is 1?,1\n,0\n")
    outcome = script("evaluate", *DIGITS)
    assert "Left out 1 row(s), first sums.csv, line 3: empty prompt." in outcome.out and len(written()) == 6
