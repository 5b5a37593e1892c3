import json
from pathlib import Path

import pytest

from lmexp import InferenceEngine, load_model, load_tokenizer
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
