"""Folders, archives and published data sets, and the cache behind them."""

import gzip
import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pytest

from lmexp.checks import UserError
from lmexp.data import TextData
from lmexp.data.readers import files
from lmexp.data.store.overlap import WINDOW, validation_overlap
from tests.samples import SMALL, stories, write_stories

STORIES = stories(30)


def make(*names):
    for name in names:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(name)


def contents(records):
    return [record.content for record in records]


@pytest.mark.parametrize(
    ("train", "validation", "unused"),
    [
        (["train.txt"], ["valid.txt"], ["test.txt", "README.md", "LICENSE.txt"]),
        (["data/train-00000-of-00002.txt", "data/train-00001-of-00002.txt"],
         ["data/validation-00000-of-00001.txt"], ["data/test-00000-of-00001.txt"]),
        (["Train/blood_test.txt"], ["Dev/a.txt"], ["Test/train.txt"]),
        (["extra.txt", "wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
        (["a driving test.txt", "contest.txt", "evaluation.txt", "licensed to sing.txt"], [], []),
        (["stories.txt"], [], ["test.txt"]),
        (["test-0.txt", "test-1.txt"], [], ["readme.txt"]),
    ],
)  # fmt: skip
@pytest.mark.parametrize("path", ["d", "d/**/*", "d.zip"])
def test_each_file_of_a_data_set_is_used_for_what_its_name_says(train, validation, unused, path):
    make(*train, *validation, *unused)
    shutil.make_archive("d", "zip", base_dir="d")
    source = TextData(path)
    assert (contents(source.records()), contents(source.validation_records())) == (train, validation)
    assert sum(map(len, source.layout().values())) == len(train + validation + unused)
    assert sorted(contents(TextData(path, splits=False).records())) == sorted(train + validation + unused)


def test_a_file_that_is_named_is_used_and_val_path_outranks_the_folders_own():
    make("train.txt", "valid.txt", "test.txt")
    assert contents(TextData("d/test.txt").records()) == ["d/test.txt"[2:]]
    source = TextData("d", val_path="d/test.txt")
    assert (contents(source.records()), contents(source.validation_records())) == (
        ["train.txt"],
        ["test.txt"],
    )


def test_a_folder_that_save_to_disk_wrote():
    for split, texts in {"train": STORIES[:20], "validation": STORIES[20:25], "test": STORIES[25:]}.items():
        Path("d", split).mkdir(parents=True)
        table = pyarrow.table({"text": texts})
        for name in "data-00000-of-00001.arrow", "cache-1a2b.arrow":
            with pyarrow.ipc.new_stream(f"d/{split}/{name}", table.schema) as writer:
                writer.write_table(table)
        for name in "state.json", "dataset_info.json", "../dataset_dict.json":
            Path("d", split, name).write_text("{}")
    source = TextData("d")
    assert (contents(source.records()), contents(source.validation_records())) == (
        STORIES[:20],
        STORIES[20:25],
    )


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_gives_the_tokens_of_its_folder(kind, tokenizer):
    Path("d/notes").mkdir(parents=True)
    for number in range(3):
        write_stories(Path(f"d/notes/{number}.txt"), STORIES[number::3])
    expected = TextData("d").prepare(tokenizer, 8).fingerprint
    Path("d/__MACOSX/notes").mkdir(parents=True)
    for name in "__MACOSX/notes/._0.txt", "__MACOSX/notes/0.txt", "notes/._1.txt", "cover.png":
        Path("d", name).write_bytes(b"\0\5\26\7" * 40)
    archive = shutil.make_archive("download/corpus", kind, "d")
    for path in archive, "download", "download/*":
        assert TextData(path).prepare(tokenizer, 8).fingerprint == expected


def test_an_archive_writes_nothing_outside_its_folder(tmp_path):
    with tarfile.open("a.tar", "w") as archive:
        for name in "../../up.txt", f"{tmp_path}/absolute.txt":
            entry = tarfile.TarInfo(name)
            entry.size = 2
            archive.addfile(entry, io.BytesIO(b"hi"))
        link = tarfile.TarInfo("link.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "a.tar")
        archive.addfile(link)
    found = TextData("a.tar").files
    assert len(found) == 2 and all(file.resolve().is_relative_to(os.environ["LMEXP_CACHE"]) for file in found)


@pytest.mark.parametrize("name", ["a.txt.gz", "a.zip", "a.tar.gz", "a.xlsx"])
def test_what_unpacks_without_end_is_refused(name, monkeypatch):
    monkeypatch.setattr(files, "FREE_BYTES", 100_000)
    Path("a.txt").write_bytes(b"a\n" * 2_000_000)
    Path("a.txt.gz").write_bytes(gzip.compress(Path("a.txt").read_bytes()))
    shutil.make_archive("a", "gztar", base_dir="a.txt")
    for zipped in "a.zip", "a.xlsx":
        with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write("a.txt")
    with pytest.raises(UserError, match="200 times its size"):
        list(TextData(name).records())


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege there")
@pytest.mark.parametrize("path", ["d", "d/**/*.txt"])
def test_linked_folders_are_read_once(path):
    make("a.txt")
    Path("elsewhere").mkdir()
    Path("elsewhere/b.txt").write_text("b")
    Path("d/more").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../d")
    assert contents(TextData(path).records()) == ["a.txt", "b"]


def test_a_change_that_keeps_size_and_date_is_noticed(tokenizer):
    file = write_stories(Path("s.txt"), STORIES)
    before, stat = TextData("s.txt").prepare(tokenizer, 8), file.stat()
    write_stories(file, [story.replace("cat", "bat") for story in STORIES])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert TextData("s.txt").prepare(tokenizer, 8).fingerprint != before.fingerprint


def test_a_file_that_changes_while_it_is_read_enters_no_cache(tokenizer):
    class Changing(TextData):
        def records(self):
            yield from super().records()
            write_stories(Path("s.txt"), STORIES[:9])

    write_stories(Path("s.txt"), STORIES[:11])
    with pytest.raises(UserError, match="s.txt changed while it was read"):
        Changing("s.txt").prepare(tokenizer, 8)
    Changing.records = TextData.records
    write_stories(Path("s.txt"), STORIES[:11])
    corpus = Changing("s.txt").prepare(tokenizer, 8)
    assert len(corpus.train) + len(corpus.val) == 11


@pytest.mark.parametrize("name", ["train_tokens.npy", "val_offsets.npy", "metadata.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-4] + b"\1" + data[-3:], lambda data: data[:-9], None])
def test_a_damaged_store_is_built_again(name, damage, tokenizer, capsys):
    write_stories(Path("s.txt"), STORIES[:7])
    file = TextData("s.txt").prepare(tokenizer, 8).folder / name
    sound = file.read_bytes()
    file.write_bytes(damage(sound)) if damage else file.unlink()
    TextData("s.txt").prepare(tokenizer, 8)
    assert file.read_bytes() == sound and "is damaged" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_names_its_setting(script, quick, monkeypatch):
    Path("home").write_text("a file, where even root can make no folder")
    monkeypatch.setenv("LMEXP_CACHE", "home/cache")
    assert script("train", *quick).refused("LMEXP_CACHE")


@pytest.mark.parametrize("block", [50, 1 << 17])
def test_overlap_is_that_of_a_plain_search(block, tokenizer, monkeypatch, tmp_path):
    monkeypatch.setattr("lmexp.data.store.overlap.BLOCK", block)
    monkeypatch.setenv("LMEXP_CACHE", str(tmp_path))
    write_stories(Path("t.txt"), [*STORIES[:20], "Short."])
    write_stories(Path("v.txt"), [*STORIES[17:], "Before. " + STORIES[1] + STORIES[2], "Short.", "Other."])
    corpus = TextData("t.txt", val_path="v.txt").prepare(tokenizer, 8)

    def windows(split):
        documents = (split.document(index)[0].tolist() for index in range(len(split)))
        return [
            tuple(each[max(n - WINDOW + 1, 0) :][:WINDOW]) for each in documents for n in range(len(each))
        ]

    seen, held_out = set(windows(corpus.train)), windows(corpus.val)
    expected = sum(window in seen for window in held_out) / len(held_out)
    assert 0.1 < expected < 0.9 and validation_overlap(corpus) == pytest.approx(expected)


def test_the_run_says_which_file_became_what_and_what_leaked(script):
    Path("d").mkdir()
    for name in "train.txt", "valid.txt", "test.txt":
        write_stories(Path("d", name), STORIES)
    for _ in "from the files", "from the cache":
        outcome = script("train", *SMALL, "task=prepare", "data=text", "data.path=d")
        assert outcome.result["documents"] == 30 and outcome.result["validation_overlap"] == 1
        assert "left out: test  test.txt" in outcome.out and "100% of the validation text" in outcome.err


def test_a_run_of_the_first_release_goes_on_with_every_file_of_its_folder(script):
    Path("d").mkdir()
    write_stories(Path("d/train.txt"), STORIES[:20])
    write_stories(Path("d/test.txt"), STORIES[20:])
    first = script("train", *SMALL, "data=text", "data.path=d", "data.splits=false", "max_steps=2")
    config = first.folder / "config.yaml"
    config.write_text(config.read_text().replace("  splits: false\n", ""))
    evaluated = script("evaluate", f"model.path={first.folder}")
    assert evaluated.result["loss"] == pytest.approx(first.result["best_val_loss"]) and not evaluated.err
    assert script("train", f"resume={first.folder}", "max_steps=3", folder=False).code == 0
    assert json.loads((first.folder / "result.json").read_text())["step"] == 3
