"""task=benchmark, against lm-eval with its own model for transformers."""

import json
from pathlib import Path

import pytest
import yaml

from lmexp import load_tokenizer, save_model
from lmexp.data import TextData
from lmexp.evaluation.benchmarks import contamination
from lmexp.evaluation.benchmarks.examinee import Examinee
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from tests.samples import quiz, small_model, stories, write_jsonl, write_stories
from tests.servers import reciting

ACCURACIES = [
    {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "{{choices}}", "metric_list": ACCURACIES}


def task_file(name, rows, **keys):
    """A task for lm-eval that needs no network."""
    data = {
        "data_files": {"test": str(write_jsonl(Path(f"{name}.jsonl").absolute(), rows))},
        "cache_dir": "cache",
    }
    common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    prompts = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "answer"}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(common | prompts | (keys or CHOICE)))
    return f"{name}.yaml"


def by_lm_eval(model, file, shots, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    found = simple_evaluate(
        model, tasks=[file], num_fewshot=shots, task_manager=manager, bootstrap_iters=10, **options
    )
    return found["results"][Path(file).stem], found["samples"][Path(file).stem]


def answers_of(outcome):
    return list(map(json.loads, (outcome.folder / "benchmark_answers.jsonl").read_text().splitlines()))


@pytest.fixture(autouse=True)
def quick_lm_eval(monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it lists every package
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def peer(trained):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(trained("llama") / "best"), device="cpu", dtype="float32", batch_size=32)


@pytest.mark.parametrize("shots", [0, 2])  # two are more than the model's context takes
def test_the_scores_are_those_of_lm_evals_own_model(shots, peer, trained, script):
    file = task_file("places", quiz(40))
    expected, samples = by_lm_eval(peer, file, shots)
    entries = [file] if shots else [file, str(write_jsonl(Path("own.jsonl"), quiz(40)))]
    outcome = script(
        "evaluate", "task=benchmark", f"model.path={trained('llama')}", f"task.benchmarks=[{','.join(entries)}]",
        f"task.shots={shots}",
    )  # fmt: skip
    assert list(outcome.result["benchmarks"]) == ["places", "own"][: len(entries)]
    for scores in outcome.result["benchmarks"].values():
        assert (scores["accuracy"], scores["accuracy_norm"]) == (
            expected["acc,none"],
            expected["acc_norm,none"],
        )
        assert scores["stderr"] == pytest.approx(expected["acc_stderr,none"]) and scores["questions"] == 40
        assert scores["chance"] == pytest.approx(sum(1 / len(row["choices"]) for row in quiz(40)) / 40)
    assert [each["correct"] for each in answers_of(outcome)] == [each["acc"] for each in samples] * len(
        entries
    )
    assert answers_of(outcome)[0]["question"] == quiz(1)[0]["question"]
    assert ("longer than the model's context" in outcome.err) == bool(shots)


def test_a_generated_answer_is_that_of_lm_evals_own_model(peer, trained, script):
    generating = {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    rows = [{"question": row["question"], "answer": ""} for row in quiz(4)]
    said = [
        each["filtered_resps"][0] for each in by_lm_eval(peer, task_file("open", rows, **generating), 0)[1]
    ]
    rows = [row | {"answer": answer} for row, answer in zip(rows, [*said[:3], "never"], strict=True)]
    file = task_file("known", rows, **generating)
    result = script(
        "evaluate", "task=benchmark", f"model.path={trained('llama')}", f"task.benchmarks={file}"
    ).result
    scores = result["benchmarks"]["known"]
    assert (scores["accuracy"], scores["accuracy_norm"], scores["chance"]) == (0.75, None, None)


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_reasoning_is_no_part_of_an_answer_and_no_stop_string_ends_it(opening, tokenizer, capsys):
    from lmexp.evaluation.benchmarks.harness import _answers

    engine = reciting(small_model("llama", len(tokenizer)), tokenizer, f"{opening}5. No.</think>6. More")
    prompt = engine.encode("3 + 3?" if opening else "3 + 3?<think>")
    assert _answers(engine, [Request(prompt, length, Sampling(0), 0, ["."]) for length in (60, 12)]) == [
        "6",
        "",
    ]
    assert "1 of 2 answers ended within the model's reasoning" in capsys.readouterr().err


def test_a_baseline_is_compared_question_by_question(trained, script):
    file = task_file("places", quiz(40))
    asked = "task=benchmark", "data.path=places.jsonl", "task.shots=1", "task.samples=30"
    alone = script("evaluate", *asked, f"model.path={trained('llama')}")
    both = script("evaluate", *asked, f"model.path={trained('xonelm')}", f"task.baseline={trained('llama')}")
    scores = both.result["benchmarks"]["places"]
    assert [row["baseline_correct"] for row in answers_of(both)] == [
        row["correct"] for row in answers_of(alone)
    ]
    assert scores["baseline"]["accuracy"] == alone.result["mean_accuracy"] and scores["questions"] == 30
    assert scores["difference"]["mean"] == pytest.approx(scores["accuracy"] - alone.result["mean_accuracy"])
    assert both.result["headline"] == {"name": "mean_accuracy", "higher_is_better": True}

    models = (f"{key}={trained('llama')}" for key in ("model.path", "task.baseline"))
    itself = script("evaluate", "task=benchmark", f"task.benchmarks={file}", "task.shots=1", *models)
    difference = itself.result["benchmarks"]["places"]["difference"]
    assert (
        difference["mean"] == 0 and -0.05 < difference["interval"][0] < 0 < difference["interval"][1] < 0.05
    )
    assert "show no difference" in itself.out


def test_training_ends_with_its_benchmarks_and_leaked_questions_are_named(quick, script):
    rows = quiz(10)
    write_jsonl(Path("quiz.jsonl"), rows)
    write_stories(
        Path("leaky.txt"),
        [*stories(60), *(f"They asked: {row['question']} Nobody knew." for row in rows[:3])],
    )
    write_stories(Path("val.txt"), [*stories(5, seed=1), rows[5]["question"]])
    data = "data.path=leaky.txt", "data.val_path=val.txt"
    sweep = script("train", "-m", *quick, *data, "benchmarks=[quiz.jsonl]", "lr=1e-3,1e-2")
    assert sweep.err.count("3 of the 10 questions of quiz occur in the training data") == 1
    results = {file.parent: json.loads(file.read_text()) for file in sweep.folder.glob("*/result.json")}
    compared = script("evaluate", "task=compare", f"task.runs={sweep.folder}", "task.metric=mean_accuracy")
    assert "mean_accuracy (higher is better)" in compared.out

    run, result = results.popitem()
    smaller = script("quantize", "quant=fp16", f'model.path="{run}"')
    later = script("evaluate", "task=benchmark", "data.path=quiz.jsonl", f"model.path={smaller.folder}")
    assert later.result["benchmarks"] == result["benchmarks"] and "3 of the 10 questions" in later.err
    assert [row["in_training"] for row in answers_of(later)] == [True] * 3 + [False] * 7

    further = *quick, "model=pretrained", f'model.path="{run}"'
    assert (
        script("train", *further, "benchmarks=[quiz.jsonl]").result["benchmarks"]["quiz"]["in_training"] == 3
    )
    write_jsonl(Path("long.jsonl"), [{"question": "Which?", "choices": ["7 " * 3000, "no"], "answer": 1}])
    faulty = script("train", *further, "benchmarks=[long.jsonl]")
    assert faulty.result["status"] == "finished" and "The benchmarks failed" in faulty.err

    Path("leaky.txt").unlink()
    blind = script("evaluate", "task=benchmark", "data.path=quiz.jsonl", f'model.path="{run}"')
    assert blind.result["benchmarks"]["quiz"]["in_training"] is None and "could be searched" in blind.err


def test_the_search_finds_what_a_search_of_the_text_finds(trained, monkeypatch):
    monkeypatch.setattr(contamination, "BLOCK", 97)
    tokenizer = load_tokenizer(trained("llama"))
    data = TextData(
        str(write_stories(Path("all.txt"), stories(60))), val_path=str(write_stories(Path("v.txt"), ["v"]))
    )
    sentences = {
        each.strip() + "." for story in stories(60) + stories(40, seed=1) for each in story.split(".")[1:-1]
    }
    expected = {each for each in sentences if each in Path("all.txt").read_text(encoding="utf-8")}
    assert (
        contamination.found_in([*sentences, "", "The"], data.prepare(tokenizer, 64).train, tokenizer)
        == expected
    )
    assert 0 < len(expected) < len(sentences)


def test_what_cannot_be_run_is_refused_before_any_work(quick, trained, script, monkeypatch):
    def benchmark(*arguments):
        return script("evaluate", "task=benchmark", f"model.path={trained('llama')}", *arguments)

    write_jsonl(Path("quiz.jsonl"), quiz(3))
    rolling = task_file("text", quiz(3), output_type="loglikelihood_rolling", doc_to_target="question")
    assert benchmark().refused("task.benchmarks", "data.path")
    assert benchmark("data.path=quiz.jsonl", "task.shots=3").refused("more than the 3 questions")
    assert benchmark("data.path=quiz.jsonl", "task.benchmarks=[quiz.jsonl]").refused("two are named quiz")
    assert benchmark(f"task.benchmarks={rolling}").refused("no accuracy", "task=loss")
    assert benchmark(f"task.benchmarks={task_file('few', quiz(3))}", "task.shots=9").refused("task.shots")
    assert benchmark("task.benchmarks=gone.yaml").refused("no file gone.yaml")
    monkeypatch.setattr("lmexp.checks.find_spec", lambda name: None)
    assert benchmark("data.path=quiz.jsonl").code == 0
    training = script("train", *quick, "benchmarks=[arc_easy]")
    assert (
        training.refused("needs lm_eval", "lmexp[benchmarks]") and not (training.folder / "run.json").exists()
    )


@pytest.mark.parametrize("shots", [0, 1])
def test_through_the_chat_template_the_scores_are_lm_evals_too(shots, chat_args, script, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    file = task_file("places", quiz(12), doc_to_text="{{question}}", **CHOICE)
    asked = "benchmarks=[places.jsonl]", "benchmarks_chat=true", "data.system=Be brief."
    tuned = script("train", *chat_args, "model=llama", "seq_len=256", "max_steps=20", *asked)
    peer = HFLM(str(tuned.folder / "best"), device="cpu", dtype="float32", batch_size=32)
    options = {"apply_chat_template": True, "fewshot_as_multiturn": True, "system_instruction": "Be brief."}
    expected, samples = by_lm_eval(peer, file, shots, **options)

    scored, score = [], Examinee.log_likelihood
    monkeypatch.setattr(Examinee, "log_likelihood", lambda *given: scored.append(score(*given)) or scored[-1])
    job = "evaluate", "task=benchmark", f"model.path={tuned.folder}", f"task.benchmarks=[{file},own.jsonl]"
    write_jsonl(Path("own.jsonl"), quiz(12))
    assert script(*job, "task.chat=true", f"task.shots={shots}").code == 0
    theirs = [float(each[0]) for sample in samples for each in sample["filtered_resps"]]
    for ours in scored[: 1 if shots else 2]:  # a file of one's own draws other shots
        assert [each.log_prob for each in ours] == pytest.approx(theirs, abs=1e-3)
    assert shots or tuned.result["mean_accuracy"] == expected["acc,none"]
    assert "task.chat=true asks through its template" in script(*job).out


def test_a_chat_needs_a_template_but_its_baseline_does_not(chat_args, quick, trained, script):
    write_jsonl(Path("quiz.jsonl"), quiz(6))
    job, base = ("evaluate", "task=benchmark", "data.path=quiz.jsonl"), trained("llama")
    tuned = script("train", *chat_args, "max_steps=2")
    both = script(*job, "task.chat=true", f"model.path={tuned.folder}", f"task.baseline={base}")
    alone = script(*job, f"model.path={base}")
    assert [row["baseline_correct"] for row in answers_of(both)] == [
        row["correct"] for row in answers_of(alone)
    ]
    assert "asked in plain text" in both.out and "asked in plain text" not in alone.out
    assert script(*job, "task.chat=true", f"model.path={base}").refused("no chat template", "Drop task.chat")
    assert script(*job, "task.system=Hi", f"model.path={base}").refused("task.chat=true")
    assert script("train", *quick, "benchmarks=[quiz.jsonl]", "benchmarks_chat=true").refused(
        "no chat template"
    )


def test_a_chat_is_asked_as_the_template_would_write_it(tokenizer, script, monkeypatch):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    save_model(small_model("llama", len(tokenizer)), tokenizer.with_template(template), "strict")
    save_model(small_model("llama", len(tokenizer.for_chat())), tokenizer.for_chat(), "usual")
    write_jsonl(Path("quiz.jsonl"), [{"question": "Who?", "choices": ["the fox", "the owl"], "answer": 1}])
    asked, score = [], Examinee.log_likelihood
    monkeypatch.setattr(
        Examinee, "log_likelihood", lambda self, pairs: asked.append(pairs[0]) or score(self, pairs)
    )
    models = "model.path=usual", "task.baseline=strict"
    outcome = script(
        "evaluate", "task=benchmark", *models, "data.path=quiz.jsonl", "task.chat=true", "data.system=Hush"
    )
    assert "Hush" in asked[0][0] and asked[1] == ("user: Who?<|endoftext|>assistant:", " the fox")
    assert outcome.code == 0 and outcome.err.count("takes no system text") == 1
