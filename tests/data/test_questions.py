import csv
import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from lmexp import UserError
from lmexp.data.readers.questions import Question, read_questions
from lmexp.evaluation.benchmarks.examinee import Examinee
from lmexp.evaluation.benchmarks.own_questions import OwnQuestions
from lmexp.inference.likelihood import Likelihood
from tests.samples import quiz, write_jsonl

ROWS = quiz(6)
OPTIONS = [f"Option {n}" for n in range(1, 5)]


def read(rows, **options):
    return read_questions(write_jsonl(Path("quiz.jsonl"), rows), **options)


def read_csv(rows, delimiter=",", title=""):
    with Path("quiz.csv").open("w", encoding="utf-8-sig", newline="") as file:
        file.write(title)
        writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return read_questions(Path("quiz.csv"))


def as_columns(row, names):
    return {
        "Question": row["question"],
        "Answer": "ABCD"[row["answer"]],
        **dict(zip(names, row["choices"], strict=False)),
    }


SHAPES = {
    "index": lambda row: row,
    "letter": lambda row: row | {"answer": "(abcd)"[1 + row["answer"]]},
    "text": lambda row: row | {"answer": row["choices"][row["answer"]].upper()},
    "each its own": lambda row: row | {"answer": [0, "B", row["choices"][2], "3"][row["answer"]]},
    "JSON in a cell": lambda row: row | {"choices": json.dumps(row["choices"])},
    "columns": lambda row: as_columns(row, "ABCD"),
    "numbered columns": lambda row: as_columns(row, OPTIONS),
    "their own numbers": lambda row: as_columns(row, OPTIONS) | {"Answer": row["answer"] + 1},
    "ARC": lambda row: {
        "question": row["question"],
        "choices": {"text": row["choices"], "label": list("1234")[: len(row["choices"])]},
        "answerKey": str(row["answer"] + 1),
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_questions(shape):
    rows, expected = list(map(SHAPES[shape], ROWS)), [Question(*row.values()) for row in ROWS]
    assert read(rows) == read_csv(rows) == read_csv(rows, ";", "My quiz\n\n") == expected


def test_an_answer_that_is_a_number_is_read_as_the_whole_file_allows():
    sums = [{"question": "1+1?", "choices": ["1", "2", "3"], "answer": 2}]
    assert read([sums[0] | {"answer": "2"}])[0].answer == 1
    for reader in read, read_csv:
        with pytest.raises(UserError, match="the answer '2' names one choice as index and another as text"):
            reader(sums)
    sums.append({"question": "4+5?", "choices": ["9", "8"], "answer": 9})
    assert [each.answer for each in read(sums)] == [each.answer for each in read_csv(sums)] == [1, 0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"answer": 4}, "line 2: the answer '4' is none of the"),
        ({"answer": None}, "none of the"),
        ({"choices": "['a' 'b']"}, "a list of two or more"),
        ({"choices": {"text": ["a", "b"], "label": 1}}, "a list of two or more"),
        ({"choices": "a, b"}, "a list of two or more"),
        ({"choices": ["a", " "]}, "a choice is empty"),
        ({"question": ""}, "the question is empty"),
    ],
)
def test_a_bad_row_is_named(change, words):
    with pytest.raises(UserError, match=words):
        read([ROWS[0], ROWS[1] | change])


def test_other_names_can_be_mapped_and_counting_from_one_is_noticed(capsys):
    rows = [{"Frage": "Wo?", "choices": ["a1", "b1", "c1"], "answer": 1}] * 20
    with pytest.raises(UserError, match="data.fields"):
        read(rows)
    assert len(read(rows, mapped={"question": "Frage"})) == 20
    assert "no answer is 0" in capsys.readouterr().err


def test_numbers_under_lettered_columns_need_a_zero_to_show_where_they_start():
    rows = [{"question": f"Size {n}?", "A": "s", "B": "m", "C": "l", "answer": n} for n in (2, 1, 0)]
    assert [each.answer for each in read_csv(rows)] == [2, 1, 0]
    with pytest.raises(UserError, match="line 2: the answer '2' is ambiguous.*as a letter"):
        read_csv(rows[:2])


@pytest.mark.parametrize(
    "last", ["Option\u00a0C", "Option  C", "option-c", "C (if any)", "Option D", "Third"]
)
def test_a_column_of_choices_is_read_or_named(last, capsys):
    [question] = read_csv([{"id": 1, "question": "Size?", "A": "s", "B": "m", last: "l", "answer": "A"}])
    warning = capsys.readouterr().err
    if last.lower().endswith("c"):
        assert question.choices == ["s", "m", "l"] and not warning
    else:
        assert question.choices == ["s", "m"] and f"not read: {last.lower()!r}." in warning


def test_an_empty_field_does_not_hide_another_name_for_the_same_part():
    row = {"context": " ", "passage": "A hat.", "question": "", "query": "What?", "choices": "", "A": "x"}
    assert read_csv([row | {"B": "y", "answer": "", "gold": "B"}]) == [
        Question("What?", ["x", "y"], 1, "A hat.")
    ]


def test_a_passage_goes_before_its_question():
    engine = Mock(log_likelihood=Mock(return_value=[Likelihood(-1, False)] * 2))
    questions = read(
        [{"Passage": "A red hat.", "question": "Colour?", "choices": ["red", "tan"], "answer": 0}]
    )
    OwnQuestions("hats", questions, 0, None).answers(Examinee(engine))
    assert engine.log_likelihood.call_args[0][0][1] == ("A red hat.\nQuestion: Colour?\nAnswer:", " tan")
