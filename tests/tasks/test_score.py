import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from lmexp import InferenceEngine, load_model, load_tokenizer
from lmexp.evaluation.scorers import json_fields
from tests.samples import write_jsonl
from tests.templates import STYLES


def predictions(outcome):
    return list(map(json.loads, (outcome.folder / "predictions.jsonl").read_text().splitlines()))


def test_a_baseline_answers_the_same_conversations_in_its_own_way(chat_args, trained, script):
    tuning = (
        *chat_args,
        "model=pretrained",
        f"model.path={trained('llama')}",
        "max_steps=4",
        "eval_interval=4",
    )
    Path("other.jinja").write_text(STYLES[next(iter(STYLES))])
    tuned = script("train", *tuning, "data.system=Hm.").folder
    other = script("train", *tuning, "tokenizer.chat_template=other.jinja").folder
    scoring = (
        "task=score",
        f"model.path={tuned}",
        "task.samples=4",
        "task.max_new_tokens=3",
        "scorers=[final_number]",
    )

    for baseline in tuned, other, trained("xonelm"):
        outcome = script("evaluate", *scoring, f"task.baseline={baseline}")
        result, engine = outcome.result, InferenceEngine(load_model(baseline), load_tokenizer(baseline))
        for row in predictions(outcome):
            question = row["prompt"].split("<|user|>\n")[1].split("<|")[0]
            turns = [{"role": "system", "content": "Hm."}, {"role": "user", "content": question}]
            if engine.tokenizer.chat_template:
                assert row["baseline"]["prediction"] == engine.chat(turns, 3, temperature=0)
            else:
                plain = f"Hm.\n\nQuestion: {question}\nAnswer:"
                assert row["baseline"]["prediction"] == engine.generate(plain, 3, temperature=0)
        for name in "rouge_l", "exact_match", "final_number":
            assert result["difference"][name]["mean"] == pytest.approx(
                result[name] - result["baseline"][name]
            )
            assert result["intervals"][name][0] <= result[name] <= result["intervals"][name][1]

    cut = sum(row["finish_reason"] == "length" for row in predictions(outcome))
    assert (
        f"{cut} of the model's 4 answers were cut off at 3 tokens. Raise task.max_new_tokens" in outcome.err
    )


LABELS = ["Amber", "Birch", "Cedar"]


@pytest.fixture
def score(script, trained, chat_args, monkeypatch):
    """score(answers, …) runs task=score with a model whose answer to a prompt with a key is that key's value."""
    model = script("train", *chat_args, "model=llama", "max_steps=1").folder

    def run(answers, *words):
        def complete(engine, requests, label):
            prompts = [engine.tokenizer.decode(request.prompt) for request in requests]
            texts = [next(text for key, text in answers.items() if key in prompt) for prompt in prompts]
            return [SimpleNamespace(text=text, token_ids=[1, 2], finish_reason="stop") for text in texts]

        monkeypatch.setattr(InferenceEngine, "complete", complete)
        return script("evaluate", "task=score", f"model.path={model}", "seq_len=64", *words)

    run.model = model
    return run


def test_labels_get_a_confusion_table_and_the_rows_keep_their_columns(score):
    # The last two rows have the prompt of the first, and the very last has its answer too.
    rows = [[f"T{n}", f"case {n}.", LABELS[n % 3], "mine"] for n in range(9)]
    rows += [["T9", "case 0.", "Birch", "mine"], ["T10", "case 0.", "Amber", "mine"]]
    lines = ["Tickets of May", "", "Ticket;Question;Answer;prediction", *map(";".join, rows)]
    Path("t.csv").write_text("\n".join(lines), encoding="utf-8-sig")
    answers = {f"case {n}.": LABELS[n % 3].lower() for n in range(9)} | {
        "case 1.": "Cedar",
        "case 2.": "[b]?",
    }
    outcome = score(answers, "data.path=t.csv", f"task.baseline={score.model}")

    found = {row["Ticket"]: row for row in predictions(outcome)}
    assert {name: (row["Question"], row["Answer"]) for name, row in found.items()} == {
        name: (question, answer) for name, question, answer, _ in rows
    }
    assert all(row["reference"] == row["Answer"] and row["prediction"] != "mine" for row in found.values())
    counts = {(each["reference"], each["prediction"]): each["count"] for each in outcome.result["confusion"]}
    assert counts == {
        ("Amber", "Amber"): 4, ("Birch", "Birch"): 2, ("Cedar", "Cedar"): 2,
        ("Birch", "Cedar"): 1, ("Birch", "Amber"): 1, ("Cedar", "[b]?"): 1,
    }  # fmt: skip
    shown = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert {"Amber Birch Cedar (no label)", "Birch 1 2 1 0", "Cedar 0 0 2 1"} <= set(shown)
    assert "The 3 worst answer(s)" in outcome.out and shown[shown.index("case 2.") + 2] == "answered [b]?"
    assert outcome.result["baseline_model"] == found["T0"]["baseline"]["model"] == score.model.name
    assert f"baseline: {score.model.name}" in outcome.out


@pytest.mark.parametrize("column", ["text", "ticket"])
def test_a_test_file_is_read_with_the_fields_of_training_unless_it_has_known_ones(column, script, chat_args):
    for name in "train", "test":
        write_jsonl(Path(f"{name}.jsonl"), [{column: f"{name} {n}", "team": LABELS[n % 3]} for n in range(6)])
    write_jsonl(Path("known.jsonl"), [{"question": "Who?", "answer": "Dune"}])
    fields = f"data.fields={{prompt: {column}, completion: team}}"
    tuned = script("train", *chat_args, "data.path=train.jsonl", fields, "max_steps=1").folder
    words = "evaluate", "task=score", f"model.path={tuned}", "task.max_new_tokens=1"
    rows = predictions(script(*words, "data.path=test.jsonl"))
    assert len(rows) == 6 and all(
        row["reference"] == row["team"] and row[column] in row["prompt"] for row in rows
    )
    assert [row["reference"] for row in predictions(script(*words, "data.path=known.jsonl"))] == ["Dune"]


def test_a_labels_quotes_are_dropped_only_under_a_schema(score):
    Path("labels.json").write_text(json.dumps({"enum": LABELS}))
    write_jsonl(Path("t.jsonl"), [{"prompt": f"c{n}.", "answer": LABELS[n % 2]} for n in range(4)])
    words = "data.path=t.jsonl", "scorers=[json_fields]"
    free = score({"c": '"Amber"'}, *words).result
    assert free["exact_match"] == free["json_fields"] == 0
    bound = score({"c": '"Amber"'}, *words, "task.schema=labels.json").result
    assert bound["exact_match"] == bound["json_fields"] == 0.5
    assert {each["prediction"] for each in bound["confusion"]} == {"Amber"}


def test_many_labels_show_their_commonest_confusions_and_free_text_shows_none(score):
    write_jsonl(Path("t.jsonl"), [{"prompt": f"case {n}.", "answer": f"kind {n % 12}"} for n in range(36)])
    outcome = score({"case": "kind 3"}, "data.path=t.jsonl")
    assert "The commonest confusions" in outcome.out and len(outcome.result["confusion"]) == 12
    assert "confusion" not in score({"case": "kind 3"}, "data.path=t.jsonl", "task.samples=12").result


def test_a_completion_that_is_an_object_is_json_and_is_scored_by_field(score):
    answers = [{"to": "Zoë", "n": {"a": n}} for n in range(4)] + [{"from": "bob", "text": "hi"}]
    write_jsonl(Path("t.jsonl"), [{"prompt": f"c{n}.", "completion": each} for n, each in enumerate(answers)])
    outcome = score({"c": '{"n": {"a": 1.0}, "to": "zoë"}'}, "data.path=t.jsonl", "scorers=[json_fields]")
    references = [row["reference"] for row in predictions(outcome)]
    assert sorted(references) == sorted(json.dumps(each, ensure_ascii=False) for each in answers)
    assert outcome.result["field_scores"] == {"to": 1, "n.a": 0.25, "from": 0, "text": 0}
    assert outcome.result["json_fields"] == pytest.approx((0.5 * 3 + 1) / 5)


def test_a_completion_that_is_the_assistants_turn_is_its_text(score):
    write_jsonl(Path("t.jsonl"), [{"prompt": "c", "completion": {"role": "assistant", "content": "Hi"}}])
    assert score({"c": "Hi"}, "data.path=t.jsonl").result["exact_match"] == 1


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ('Sure:\n```json\n{"a": 1, "b": 2, "more": 3}\n```', '{"b": 2, "a": 1}', 1),
        ('<think>{"a": 2}</think>{"a": 1}', '{"a": 1}', 1),
        ('{"a": true, "b": "1"}', '{"a": 1, "b": 1}', 0),
        ('{"a": [1, {"c": "X"}], "b": [2, 1]}', '{"a": [1, {"c": "x"}], "b": [1, 2]}', 0.5),
        ('{"b": null}', '{"a": null, "b": null}', 0.5),
        ('{"a": 1', '{"a": 1}', 0),
        ('{"a":' * 100_000, '{"a": 1}', 0),
        ("yes", "Yes", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_fields(prediction, reference, expected):
    assert json_fields(prediction, reference) == expected
