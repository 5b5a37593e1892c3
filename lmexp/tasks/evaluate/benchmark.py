"""`task=benchmark`: how many questions a model answers right, and whether that is more than another does."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lmexp.checks import Count, UserError, Whole, listed
from lmexp.data.mixture import build_data
from lmexp.data.readers.prompts import check_system
from lmexp.evaluation.benchmarks.contamination import found_in
from lmexp.evaluation.benchmarks.examinee import Examinee
from lmexp.evaluation.benchmarks.load import load_suites
from lmexp.evaluation.benchmarks.scores import Answers, benchmark_result, benchmark_table, show_benchmarks
from lmexp.evaluation.benchmarks.suite import Suite
from lmexp.inference.engine import InferenceEngine
from lmexp.models.formats.folder import load_tokenizer
from lmexp.models.sources import Pretrained
from lmexp.runtime.files import digest, to_json, write_text
from lmexp.tasks.history import own_filter_modules, saved_data, trainings_behind
from lmexp.tasks.job import Job
from lmexp.tasks.task import Task
from lmexp.tracking import console, runs
from lmexp.tracking.commands import short_path
from lmexp.tracking.comparability import QUESTIONS
from lmexp.tracking.metric import Metric
from lmexp.tracking.run import Run


@dataclass(frozen=True)
class Benchmark(Task):
    benchmarks: list[str] | str | None
    baseline: str | None = None
    shots: Whole | None = None
    samples: Count | None = None
    chat: bool = False
    system: str | None = None

    headline = Metric("mean_accuracy", higher_is_better=True)
    reads_data = None
    location_keys = ("baseline",)
    measuring_keys = ("samples",)

    def settle(self, config: dict[str, Any], unset: Collection[str]) -> dict[str, Any]:
        """A file in data.path is one more benchmark."""
        paths = [
            each if "://" in each else str(Path(each).expanduser().absolute())
            for each in map(str, listed(config["data"].get("path") or None))
        ]
        return {
            "task": config["task"] | {"benchmarks": listed(self.benchmarks or None) + paths},
            "data": config["data"] | {"path": None},
        }

    def run(self, job: Job) -> dict[str, Any]:
        if not self.benchmarks:
            raise UserError(
                "task=benchmark needs task.benchmarks=[arc_easy,…], or your questions in data.path=<file>."
            )
        check_system(self.system, self.chat)
        if self.chat and not job.tokenizer.chat_template:
            raise UserError(
                f"{job.model.path} has no chat template. Drop task.chat, or fine-tune it with task=sft."
            )
        baseline = Pretrained(self.baseline) if self.baseline else None
        suites = load_suites(listed(self.benchmarks), self.shots, self.samples, job.config["data"])
        fingerprints = {"model": job.model.fingerprint, "data": note_questions(job.run, suites)}
        fingerprints["chat template"] = digest(job.tokenizer.chat_template)
        if baseline:
            fingerprints["baseline"] = baseline.fingerprint
        job.run.start(fingerprints)

        answers = _answer_all(suites, self._examinee(job.engine()))
        theirs = None
        if baseline:
            theirs = _answer_all(suites, self._examinee(job.engine_of(baseline)), " with the baseline")
        return _record(job.run, answers, theirs, _seen_in_training(job, job.model, answers))

    def report(self, job: Job, result: dict[str, Any]) -> None:
        show_benchmarks(result)
        if self.baseline:
            console.say(f"\nThe baseline is {short_path(Path(self.baseline))}.")
        if job.tokenizer.chat_template and not self.chat:
            console.say(
                "\nThis chat model was asked in plain text. task.chat=true asks through its template."
            )

    def _examinee(self, engine: InferenceEngine) -> Examinee:
        if self.chat and not engine.tokenizer.chat_template:
            console.say("The baseline has no chat template, so it is asked in plain text.")
            return Examinee(engine)
        return Examinee(engine, self.chat, self.system)


def note_questions(run: Run, suites: Sequence[Suite]) -> str:
    """Record them for comparisons. Gives the fingerprint of all together."""
    run.inputs.measured_on |= {f"{QUESTIONS} of {suite.name}": suite.fingerprint for suite in suites}
    run.inputs.measured_on[QUESTIONS] = digest([suite.fingerprint for suite in suites])
    return run.inputs.measured_on[QUESTIONS]


def benchmark_best(job: Job) -> dict[str, Any]:
    """For the end of a training run, whose result a faulty benchmark must not cost."""
    best = Pretrained(str(job.run.folder / "best"))
    try:
        chat = bool(job.settings.benchmarks_chat)
        system = job.config["data"].get("system") if chat else None
        answers = _answer_all(job.benchmarks, Examinee(job.engine_of(best), chat, system))
    except UserError as error:
        console.warn(f"The benchmarks failed: {error} Run them with evaluate.py task=benchmark.")
        return {}
    return _record(job.run, answers, None, _seen_in_training(job, best, answers))


def _answer_all(suites: Sequence[Suite], examinee: Examinee, note: str = "") -> Answers:
    answers = {}
    for suite in suites:
        console.say(f"Running {suite.name}{note}")
        answers[suite.name] = suite.answers(examinee)
    return answers


def _record(run: Run, answers: Answers, baseline: Answers | None, seen: set[str] | None) -> dict[str, Any]:
    """Saves benchmark_answers.jsonl, and gives the keys for result.json."""
    lines = []
    for name, own in answers.items():
        for index, answer in enumerate(own):
            in_training = None if seen is None else answer.question in seen
            row = {"benchmark": name, **asdict(answer), "in_training": in_training}
            if baseline:
                row["baseline_correct"] = baseline[name][index].correct
            lines.append(to_json(row))
    write_text(run.folder / "benchmark_answers.jsonl", "\n".join(lines) + "\n")
    result = benchmark_result(answers, baseline, seen)
    columns, rows = benchmark_table(result)
    run.wandb.table("previews/benchmarks", columns, [list(map(console.cell, row)) for row in rows], step=None)
    return result


def _seen_in_training(job: Job, model: Pretrained, answers: Answers) -> set[str] | None:
    """None if there is no training data to search."""
    questions, seen = [answer.question for own in answers.values() for answer in own], None
    try:
        for run in trainings_behind(str(model.folder)):
            config = runs.read_config(run)
            trained = Pretrained(str(run))
            trusted = [*listed(job.config.get("plugins")), *own_filter_modules(job.config["data"])]
            if unknown := sorted(set(own_filter_modules(config["data"])) - set(trusted)):
                raise UserError(f"it went through a filter of your own. Add plugins=[{unknown[0]}].")
            data = build_data(saved_data(config, trusted))
            tokenizer = load_tokenizer(trained.folder)
            if runs.read_record(run).get("data_source") not in (None, data.fingerprint):
                raise UserError(f"the data of {short_path(run)} has changed since.")
            corpus = data.prepare(tokenizer, config.get("seq_len") or trained.default_seq_len)
            seen = (seen or set()) | found_in(questions, corpus.train, tokenizer)
    except (UserError, OSError) as error:  # the scores are good all the same
        console.warn(f"Not all of the training data could be searched for the questions: {error}")
    return seen
