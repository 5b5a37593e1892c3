"""Each kind of input is changed under each reader of old results. None may give a stale or a mixed one."""

import json
import re
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

import lmexp
from lmexp.data.tokenizer import Tokenizer
from lmexp.tracking import runs
from lmexp.tracking.comparability import HELD_OUT_TEXT, find_obstacle
from lmexp.tracking.inputs import Inputs
from lmexp.tracking.keys import KeyRoles
from tests.plugins import forget_plugins, stop_at_step
from tests.samples import SMALL, conversations, quiz, stories, write_jsonl, write_stories

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
SCORER = "def mine(prediction, reference, prompt):\n    return 0.25\n"
SOURCE = """
from pathlib import Path
from lmexp.data import TextData

class Censored(TextData):
    file_keys = ("words",)

    def __init__(self, words, shortest, **options):
        super().__init__(**options)
        self.words, self.shortest = Path(words).read_text().split(), shortest

    def records(self):
        for record in super().records():
            if len(record.content) >= self.shortest and not any(word in record.content for word in self.words):
                yield record
"""
TEXT = ["data=text", "data.path=stories.txt"]
CHAT = ["task=sft", "data=chat", "data.path=chats.jsonl"]
NEW = ["model=llama"]
OWN_SOURCE = [*NEW, *TEXT, "data._target_=my_data.Censored", "+data.words=words.txt", "+data.shortest=0"]


def replace_in(file, old, new):
    def change(trained):
        assert old in Path(file).read_text()
        Path(file).write_text(Path(file).read_text().replace(old, new))
        forget_plugins()

    return change


def replace_model(trained):
    shutil.rmtree("base")
    shutil.copytree(trained("xonelm") / "best", "base")


def replace_tokenizer(trained):
    Tokenizer.train(stories(30, seed=5), 300).save(Path("words"))


def correct_answers(trained):
    write_jsonl(Path("quiz.jsonl"), [row | {"answer": 0} for row in quiz(6)])


@dataclass
class Case:
    name: str  # as messages have it
    words: list[str]
    change: Callable = lambda trained: None
    more_words: tuple[str, ...] = ()  # typed after the change
    is_comparable: bool = False  # as an experiment beside the earlier one, under a label that names it
    metric: str = "best_val_loss"


CASES = {
    "key": Case("weight_decay", [*NEW, *TEXT], more_words=("weight_decay=0.5",), is_comparable=True),
    "precision": Case(
        "precision", [*NEW, *TEXT], more_words=("hardware.precision=bf16",), is_comparable=True
    ),
    "data": Case("data", [*NEW, *TEXT], replace_in("stories.txt", "cat", "bat")),
    "tokenizer": Case("data", [*NEW, *TEXT, "tokenizer.path=words"], replace_tokenizer),
    "template": Case(
        "tokenizer.chat_template",
        [*NEW, *CHAT, "tokenizer.chat_template=chat.jinja"],
        replace_in("chat.jinja", "}}: {{", "}}:  {{"),
    ),
    "base": Case("source model", [*TEXT, "model=pretrained", "model.path=base"], replace_model),
    "teacher": Case(
        "target model", [*NEW, *TEXT, "task=distill", "task.target=base"], replace_model, metric="best_val_kl"
    ),
    "questions": Case(
        "benchmark", [*NEW, *TEXT, "benchmarks=[quiz.jsonl]"], correct_answers, metric="mean_accuracy"
    ),
    "scorer": Case(
        "my_scorer.py",
        [*NEW, *CHAT, "score_samples=1", "task.max_new_tokens=2", "scorers=[my_scorer.mine]"],
        replace_in("my_scorer.py", "0.25", "0.75"),
        metric="mine",
    ),
    "plugin": Case("my_data.py", OWN_SOURCE, replace_in("my_data.py", ">= self.shortest", ">= 90")),
    "filter": Case(
        "my_filter.py",
        [*NEW, *TEXT, "data.filters=[my_filter.keep]"],
        replace_in("my_filter.py", "yak", "owl"),
        is_comparable=True,
    ),
    "excluded": Case(
        "data", [*NEW, *TEXT, "data.exclude=banned.txt"], replace_in("banned.txt", "yak", "owl")
    ),
    "plugin's setting": Case("data.shortest", OWN_SOURCE, more_words=("++data.shortest=90",)),
    "plugin's file": Case("data.words", OWN_SOURCE, replace_in("words.txt", "yak", "owl")),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture
def train(script, trained, tokenizer):
    write_stories(Path("stories.txt"), stories(60))
    write_jsonl(Path("chats.jsonl"), conversations(40))
    write_jsonl(Path("quiz.jsonl"), quiz(6))
    shutil.copytree(trained("llama") / "best", "base")
    Path("words").mkdir()
    tokenizer.save(Path("words"))
    files = {"chat.jinja": TEMPLATE, "my_scorer.py": SCORER, "my_data.py": SOURCE, "words.txt": "yak"}
    files |= {"my_filter.py": "def keep(text):\n    return 'yak' not in text\n", "banned.txt": "The yak went"}
    for name, content in files.items():
        Path(name).write_text(content)
    common = [*SMALL, "size.num_layers=1", "optimizer=adamw", "max_steps=2", "eval_interval=2"]
    return lambda *words, folder: script("train", *common, *words, folder=folder)


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("lmexp.comparison.report._image", lambda figure: "")
    monkeypatch.setattr("lmexp.comparison.report.write_paper", lambda folder, *_: folder.mkdir(exist_ok=True))


@each_case
def test_a_run_is_not_repeated_or_continued_and_a_comparison_does_not_mix(
    case, train, script, trained, no_charts
):
    finished = train(*case.words, "lr=1e-3", folder="old").result
    with stop_at_step(1):
        train(*case.words, folder="stopped")
    case.change(trained)
    words = [*case.words, *case.more_words]
    assert train(*words, "lr=1e-3", folder="old").refused(case.name)
    assert json.loads(Path("old/result.json").read_text()) == finished
    continued = train(*words, folder="stopped")
    if case.name == "precision":
        assert "hardware.precision was fp32 so far, and is bf16 from here on" in continued.err
    else:
        assert continued.refused(case.name)

    assert train(*words, "lr=2e-3", folder="new").code == 0
    compared = script("evaluate", "task=compare", "task.runs=[old,new]", f"task.metric={case.metric}")
    if case.is_comparable:
        assert all(case.name in " ".join(group["overrides"]) for group in compared.result["groups"])
    else:
        assert compared.result["winner"] is None and "not comparable" in compared.err
    assert (compared.folder / "paper").exists() == case.is_comparable


@each_case
def test_a_sweep_ranks_no_earlier_job_beside_a_new_one(case, train, trained, no_charts):
    assert train("-m", *case.words, "lr=1e-2", folder="sweep").code == 0
    case.change(trained)
    words = ["-m", *case.words, *case.more_words]
    grown = train(*words, "lr=1e-9", folder="sweep")
    if case.is_comparable and case.more_words:
        assert case.name in grown.out.partition("Ranked by")[2].partition("\n\n")[0]
    elif case.more_words:
        assert "there is no winner" in grown.out
        with pytest.raises(lmexp.UserError, match="has no best model"):
            lmexp.load_tokenizer("sweep")
    else:
        assert "stale: it ran an earlier version of" in grown.out and "1 finished" in grown.out
        assert runs.read_config(runs.best_run(Path("sweep")))["lr"] == 1e-9
    again = train(*words, "lr=1e-2", folder="sweep")
    assert "has finished this experiment already" not in again.out


@each_case
def test_a_contest_takes_no_earlier_run_for_a_new_entrant(case, train, trained, no_charts):
    contest = ["-m", "search=contest", "search.tune=[]", f"search.metric={case.metric}", *case.words]
    assert train(*contest, "lr=1e-3,2e-3", "search.max_runs=2", folder="contest").code == 0
    verdict = Path("contest/verdict.json").read_text()
    unchanged = train(*contest, "lr=1e-3,2e-3", "search.max_runs=2", folder="contest")
    assert unchanged.code == 0 and "starts a round" not in unchanged.out
    case.change(trained)
    grown = train(*contest, *case.more_words, "lr=1e-3,2e-3,3e-3", "search.max_runs=3", folder="contest")
    if case.more_words or case.name.endswith(".py"):
        assert grown.code == 0 and "starts a round of 3" in grown.out
    else:
        assert grown.refused(case.name, "has changed") and "starts a round" not in grown.out
        assert Path("contest/verdict.json").read_text() == verdict


@pytest.mark.parametrize(
    "name",
    ["data", "tokenizer", "template", "filter", "excluded", "plugin", "plugin's setting", "plugin's file"],
)
def test_the_token_cache_gives_what_an_empty_one_would(name, train, trained, monkeypatch):
    def store(*words):
        folder = Path(train(*words, "task=prepare", folder=None).result["store"])
        return (folder / "train_tokens.npy").read_bytes()

    case = CASES[name]
    before = store(*case.words)
    case.change(trained)
    cached = store(*case.words, *case.more_words)
    monkeypatch.setenv("LMEXP_CACHE", "empty")
    assert before != cached == store(*case.words, *case.more_words)


def test_a_plugins_file_may_move_and_its_runtime_key_may_change(train):
    Path("my_data.py").write_text(SOURCE + '\n    runtime_keys = ("encoding",)\n')
    assert train(*OWN_SOURCE, folder="run").code == 0
    Path("words.txt").rename("moved.txt")
    again = train(*OWN_SOURCE, "++data.words=moved.txt", "data.encoding=utf8", folder="run")
    assert "has finished this experiment already" in again.out
    assert train(*OWN_SOURCE, folder="other").refused("data.words", "no file")


def test_other_training_data_is_comparable_on_one_held_out_file_only(train, script, no_charts):
    write_stories(Path("few.txt"), stories(12, seed=1))
    write_stories(Path("held_out.txt"), stories(10, seed=2))
    sweep = ["-m", *NEW, "data=text", "data.path=stories.txt,few.txt", "tokenizer.path=words"]
    shared = train(*sweep, "data.val_path=held_out.txt", folder="shared")
    assert "winner" in shared.out and "not comparable" not in shared.err

    apart = train(*sweep, folder="apart")
    assert apart.code == 0 and "there is no winner" in apart.out and "try the winner" not in apart.out
    _, *advised = shlex.split(apart.err.rpartition("as in: ")[2].splitlines()[0])
    settled = script("evaluate", *advised[advised.index("task=compare") :])
    [file] = [word for word in advised if word.startswith("data.path=")]
    alone = ["task=loss", "data=text", file, "data.val_fraction=1", "eval_max_tokens=null"]
    bits = {
        run.name: script("evaluate", *alone, f'model.path="{run}"').result["bits_per_byte"]
        for run in Path("apart").glob("data.path=*")
    }
    assert settled.result["metric"] == "bits_per_byte"
    assert len(bits) == 2 and Path(settled.result["winner"]).name == min(bits, key=bits.get)

    contest = train(*sweep, "search=contest", "search.tune=[]", folder="contest")
    verdict = json.loads(Path("contest/verdict.json").read_text())
    assert "after 6 runs" in contest.out and "different data" in verdict["open"][0]
    assert not verdict["verdicts"] and not verdict["finished"] and not Path("contest/paper").exists()


@pytest.mark.parametrize(
    ("words", "key"),
    [
        (["+objective._target_=my_loss.Plain", "z_loss_weight=0.1"], "z_loss_weight"),
        (["decay_ratio=0.5"], "decay_ratio"),
        (["schedule=constant", "min_lr=1e-5"], "min_lr"),
        (["dropout=0.1", "model.dropout=0"], "dropout"),
        (["weight_decay=0.3", "optimizer.weight_decay=0"], "weight_decay"),
        (["z_loss_weight=0.1", "dropout=0.1", "weight_decay=0.3", "schedule=wsd", "decay_ratio=0.5"], None),
    ],
)
def test_a_typed_key_without_effect_is_named(words, key, train):
    Path("my_loss.py").write_text(
        "import lmexp\n\nclass Plain(lmexp.Objective):\n    def loss(self, model, hidden, batch):\n"
        "        return {'objective': model.summed_loss(hidden, batch)[0]}\n"
    )
    outcome = train(*NEW, *TEXT, *words, folder="run")
    assert outcome.code == 0
    assert re.findall(r"Warning: (\w+) is not used", outcome.err) == ([key] if key else [])


def test_a_domain_that_is_named_like_a_count_is_still_a_loss():
    found = [Inputs({}, KeyRoles(), measured_on={HELD_OUT_TEXT: text}) for text in ("a", "b")]
    assert find_obstacle(found, "domain_loss.documents") and not find_obstacle(found, "tokens")


def test_a_float_that_is_written_as_an_integer_is_tuned_as_a_float(train, no_charts):
    words = [
        "-m",
        "search=contest",
        "search.tune=[grad_clip]",
        "grad_clip=1",
        "lr=1e-3,2e-3",
        "search.max_runs=1",
    ]
    assert train(*words, folder="contest").code == 0
    assert list(Path("contest").glob("*grad_clip=0.5*"))
