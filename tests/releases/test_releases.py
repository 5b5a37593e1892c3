"""The two promises: what a release stored still opens, and what was written against it still works."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from lmexp.data.store.corpus import Corpus
from lmexp.quant.journal import Journal
from lmexp.tasks.evaluate.scaling import _keys_of_ladder
from lmexp.tracking.keys import RUNTIME_SECTIONS
from lmexp.tracking.older_runs import ADDED_KEYS
from lmexp.training.trainer import Trainer
from tests.releases import interface
from tests.releases.record import PATH_FILES, PLACEHOLDER

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/expected.json"))
# Their values depend on the machine or the moment. Their keys must still be there.
UNSTEADY = ("second", "memory", "versions", "git_commit", "speed", "store", "winner", "run", "cost", "bytes")
TIMED_VERDICTS = ("predictions", "recommended", "draft_length", "best_draft_length")


def entries(file, section):
    return [
        pytest.param(release, entry, id=f"{release.name} {name}")
        for release in RELEASES
        for name, entry in json.loads((release / file).read_text()).get(section, {}).items()
    ]


@pytest.fixture
def unpack(tmp_path):
    def into_the_working_folder(release):
        with tarfile.open(release / "stored.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        for file in tmp_path.rglob("*"):
            if file.name in PATH_FILES:
                file.write_text(file.read_text().replace(PLACEHOLDER, tmp_path.as_posix()))

    return into_the_working_folder


def assert_holds(now, released, tolerance, place=""):
    """Every released key is there, with its value. More keys are welcome."""
    if isinstance(released, dict):
        assert released.keys() <= now.keys(), f"{place} lacks {released.keys() - now.keys()}"
        for key, value in released.items():
            if key not in TIMED_VERDICTS and not any(word in key for word in UNSTEADY):
                assert_holds(now[key], value, tolerance, f"{place}.{key}")
    elif isinstance(released, list):
        assert len(now) == len(released), place
        for index, pair in enumerate(zip(now, released, strict=True)):
            assert_holds(*pair, tolerance, f"{place}[{index}]")
    elif isinstance(released, float):
        assert now == pytest.approx(released, rel=tolerance, abs=tolerance / 10), place
    elif not isinstance(released, str) or "/" not in released:
        assert now == released, place


def assert_same_training(outcome, training):
    # Stochastic rounding to bf16 turns another processor's last bit into a visible one.
    tolerance = 2e-2 if "hardware.precision=pure_bf16" in training["arguments"] else 1e-3
    assert_holds(outcome.result, training["result"], tolerance)
    assert_holds(outcome.metrics, training["metrics"], tolerance)


@pytest.mark.parametrize(("release", "training"), entries("expected.json", "trainings"))
def test_a_training_has_its_released_curve(release, training, unpack, script):
    unpack(release)
    assert_same_training(script("train", *training["arguments"]), training)


@pytest.mark.parametrize(("release", "training"), entries("expected.json", "trainings"))
@pytest.mark.parametrize("way", ["resume", "the same command"])
def test_a_stopped_run_continues_on_that_curve(release, training, way, unpack, script, request):
    unpack(release)
    folder = f"stopped/{request.node.callspec.id.rpartition(' ')[2]}"
    arguments = [f"resume={folder}"] if way == "resume" else training["arguments"]
    outcome = script("train", *arguments, folder=folder)
    assert "Continuing from step 4" in outcome.out, outcome.err
    assert_same_training(outcome, training)


@pytest.mark.parametrize(("release", "training"), entries("expected.json", "trainings"))
def test_a_saved_config_repeats_that_curve(release, training, unpack, script, request):
    unpack(release)
    folder = Path("stopped", request.node.callspec.id.rpartition(" ")[2]).absolute()
    assert_same_training(script("train", f"--config-path={folder}", "--config-name=config"), training)


@pytest.mark.parametrize(("release", "job"), entries("expected.json", "jobs"))
def test_a_job_on_stored_things_has_its_released_result(release, job, unpack, script):
    unpack(release)
    # Another processor's rounding can move a quantized weight or input to the next level.
    quantized = any("int4" in word or "int8" in word for word in job["arguments"])
    assert_holds(script(*job["arguments"]).result, job["result"], 5e-2 if quantized else 1e-3)


@pytest.mark.parametrize(("release", "job"), entries("expected.json", "quantizations"))
def test_a_stopped_quantization_continues_from_its_journal(release, job, unpack, script, monkeypatch):
    unpack(release)
    kept, read, used = {file.stem for file in Path("stopped/int4/journal").iterdir()}, Journal.read, set()
    monkeypatch.setattr(
        Journal, "read", lambda self, part, device: used.add(part) or read(self, part, device)
    )
    assert_holds(script("quantize", *job["arguments"], folder="stopped/int4").result, job["result"], 5e-2)
    assert used == kept


@pytest.mark.parametrize(("release", "arguments"), entries("expected.json", "contests"))
def test_a_contest_gives_its_verdict_again_without_training(release, arguments, unpack, script, monkeypatch):
    unpack(release)
    verdict = Path("contest/verdict.json")
    released = json.loads(verdict.read_text())
    verdict.unlink()
    monkeypatch.setattr(Trainer, "step", None)
    assert script("train", *arguments, folder="contest").code == 0
    assert_holds(json.loads(verdict.read_text()), released, 1e-6)


@pytest.mark.parametrize(("release", "arguments"), entries("expected.json", "ladders"))
def test_a_ladder_gives_its_laws_again_without_training(release, arguments, unpack, script, monkeypatch):
    unpack(release)
    laws = Path("ladder/scaling.json")
    released = json.loads(laws.read_text())
    assert released["multipliers"] and released["predictions"]
    assert _keys_of_ladder(Path("ladder")) == ["model.qk_norm"]
    refitted = script("evaluate", "task=scaling", "task.runs=ladder").result
    assert_holds(refitted["laws"], released["laws"], 1e-2)
    laws.unlink()
    monkeypatch.setattr(Trainer, "step", None)
    assert script("train", *arguments, folder="ladder").code == 0
    assert_holds(json.loads(laws.read_text()), released, 1e-2)


@pytest.mark.parametrize(("release", "arguments"), entries("expected.json", "answers"))
def test_a_cut_file_of_answers_is_continued(release, arguments, unpack, script):
    unpack(release)
    file = Path("NAME.jsonl")
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    assert "Continuing" in script("evaluate", *arguments).out and file.read_bytes() == whole


@pytest.mark.parametrize(("release", "arguments"), entries("expected.json", "stores"))
def test_a_store_of_pairs_opens_as_what_its_files_give_now(release, arguments, unpack, script):
    unpack(release)
    stored = Corpus.open(Path("store"), "chat")
    fresh = Corpus.open(Path(script("train", *arguments).result["store"]), "chat")
    for ours, theirs in (stored.train, fresh.train), (stored.val, fresh.val):
        assert ours.documents_per_example == 2
        for array in "tokens", "labels", "offsets":
            assert getattr(ours, array).tolist() == getattr(theirs, array).tolist()


def test_a_sweep_is_finished_and_takes_more_jobs(unpack, script):
    unpack(RELEASES[0])
    arguments = json.loads((RELEASES[0] / "expected.json").read_text())["sweep"]
    before = {file: file.read_bytes() for file in Path("sweep").glob("*/result.json")}
    outcome = script("train", *arguments, "seed=0,1", folder="sweep")
    assert outcome.code == 0 and outcome.out.count("has finished this experiment already") == len(before) == 2
    assert "4 finished, 0 failed" in outcome.out
    assert all(file.read_bytes() == content for file, content in before.items())
    shutil.copy("stories.txt", "other.txt")
    assert script("evaluate", "model.path=sweep", "data.path=other.txt").result["loss"] < 6


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_call_still_binds(release):
    now = interface.signatures()
    for name, released in json.loads((release / "interface.json").read_text())["signatures"].items():
        assert name in now, f"{name} is gone"
        kept, added = now[name][: len(released)], now[name][len(released) :]
        assert kept == released, name
        assert all(default is not None or kind.startswith("VAR_") for _, kind, default in added), name


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_key_keeps_its_default(release):
    for command, released in json.loads((release / "interface.json").read_text())["configs"].items():
        now = interface.config_values(command)
        # "auto" stands for a value that is settled when the job starts, which the jobs above hold.
        changed = {key for key, value in released.items() if now.get(key, "gone") not in (value, "auto")}
        assert not changed, command


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_key_that_was_added_since_changes_no_released_experiment(release):
    """Or a released run would be refused as another experiment. ADDED_KEYS has such keys' defaults."""
    for command, released in json.loads((release / "interface.json").read_text())["configs"].items():
        now = interface.config_values(command)
        added = {
            key: now[key] for key in now.keys() - released.keys() if key.split(".")[0] not in RUNTIME_SECTIONS
        }
        assert added == {key: ADDED_KEYS.get(key) for key in added}, command
