"""data.dedup, data.filters and data.exclude."""

import gzip
import json
import random
import sys
from pathlib import Path

import pytest

from lmexp.data.cleaning import filters
from lmexp.data.cleaning.excluded import ExcludedTexts
from lmexp.data.mixture import build_data, text_sources
from lmexp.data.records import Record, Turn
from tests.plugins import forget_plugins
from tests.samples import SMALL, conversations, preferences, stories, write_jsonl, write_stories

SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
OWN = """
def no_owls(text):
    return "owl" not in text

def redact(text):
    return text.replace("cat", "[pet]")

def forgetful(text):
    pass

def broken(text):
    return 1 / 0
"""


def made_up_words(pick, count):
    return ["".join(pick.choices(SYLLABLES, k=3)) for _ in range(count)]


def texts(name, documents):
    write_jsonl(Path(name), [{"text": text} for text in documents])
    return name


def kept(target="TextData", **settings):
    """The texts of each split, after cleaning."""
    splits = {"train": [], "val": []}
    for source in text_sources(build_data({"_target_": f"lmexp.data.{target}", **settings})):
        for split, record in source._cleaned(None, {}):
            splits[split].append(record.whole_text())
    return splits


def similarity(first, second):
    ours, theirs = ({tuple(words[at : at + 5]) for at in range(len(words) - 4)} for words in (first, second))
    return len(ours & theirs) / len(ours | theirs)


@pytest.mark.parametrize("joint", [" ", ""], ids=["words", "Chinese"])
@pytest.mark.parametrize(("changes", "wanted", "least", "most"), [(2, 0.9, 0.99, 1), (18, 0.4, 0, 0.02)])
def test_near_finds_planted_copies_by_their_similarity(changes, wanted, least, most, joint):
    pick, documents, count = random.Random(0), [], 1500

    def words(length):
        return (
            made_up_words(pick, length)
            if joint
            else [chr(pick.randint(0x4E00, 0x9000)) for _ in range(length)]
        )

    for _ in range(count):
        original = words(194 if changes == 2 else 214)
        copy = list(original)
        for place in range(changes):
            copy[10 + 10 * place] = words(1)[0]
        assert similarity(original, copy) == pytest.approx(wanted, abs=0.03)
        documents += [joint.join(original), joint.join(copy)]
    left = kept(path=texts("a.jsonl", documents), val_path=texts("v.jsonl", ["other"]), dedup="near")["train"]
    assert least <= (len(documents) - len(left)) / count <= most


def test_the_same_documents_stay_in_any_order_and_the_split_is_that_of_the_raw_data():
    pick, documents = random.Random(1), []
    for _ in range(60):
        words = made_up_words(pick, 150)
        documents += [" ".join(words), "  ".join(words), *(" ".join([*words, extra]) for extra in ("x", "y"))]
    raw = kept(path=texts("raw.jsonl", documents))
    results = []
    for seed in range(3):
        random.Random(seed).shuffle(documents)
        Path(f"parts{seed}").mkdir()
        for part in range(2):
            texts(f"parts{seed}/{part}.jsonl", documents[part::2])
        for file in Path(f"parts{seed}").iterdir():
            write_jsonl(
                file, [json.loads(line) | {"domain": "web"} for line in file.read_text().splitlines()]
            )
        results.append(
            {split: sorted(each) for split, each in kept(path=f"parts{seed}", dedup="near").items()}
        )
    assert results[0] == results[1] == results[2] and results[0]["val"] == sorted(raw["val"])
    held_out = {text.split()[0] + text.split()[1] for text in raw["val"]}
    trained = [text.split()[0] + text.split()[1] for text in results[0]["train"]]
    assert len(trained) == len(set(trained)) == 60 - len(held_out) and not held_out & set(trained)


def test_exact_ignores_white_space_only_and_removes_copies_of_validation():
    documents = ["a b c", "a  b\nc", "a b C", "held out", "last"]
    left = kept(path=texts("a.jsonl", documents), val_path=texts("v.jsonl", ["held   out"]), dedup="exact")
    assert sorted(" ".join(text.split()) for text in left["train"]) == ["a b C", "a b c", "last"]


def test_the_sources_of_a_mixture_are_searched_together_and_keep_their_own_settings():
    validation = {name: texts(f"v{name}.jsonl", [f"held out by {name}"]) for name in "abc"}
    contents = {
        "a": ["shared", "only a", "held out by c"],
        "b": ["shared", "only b"],
        "c": ["only a", "only a"],
    }
    sources = {
        name: {"path": texts(f"{name}.jsonl", contents[name]), "val_path": validation[name]} for name in "abc"
    }
    sources["c"]["dedup"] = "none"
    left = kept("Mixture", sources=sources, dedup="exact")["train"]
    assert sorted(left) == ["only a", "only a", "only a", "only b", "shared"]


def test_a_shared_system_text_makes_no_duplicates_and_a_pair_counts_with_its_rejected_answer():
    system = " ".join(made_up_words(random.Random(0), 400))
    rows = [row | {"system": system} for row in conversations(30)]
    chats = kept("ChatData", path=str(write_jsonl(Path("c.jsonl"), rows + rows[:10])), dedup="near")
    assert len(chats["train"]) + len(set(chats["val"])) == 30
    pairs = preferences(20)
    pairs += [pairs[0] | {"rejected": "something else"}, pairs[1]]
    left = kept("PreferenceData", path=str(write_jsonl(Path("p.jsonl"), pairs)), dedup="exact")
    assert len(left["train"]) + len(set(left["val"])) == 21


PROSE = " ".join(made_up_words(random.Random(2), 60)) + "."


@pytest.mark.parametrize(
    ("name", "text", "stays"),
    [
        ("length", "word " * 49 + "! ? .", False),
        ("length", "word " * 50, True),
        ("length", "word " * 100_001, False),
        ("length", "字" * 50, True),
        ("repetition", "\n".join([*PROSE.split()[:28], *PROSE.split()[:12]]), True),
        ("repetition", "\n".join([*PROSE.split()[:27], *PROSE.split()[:13]]), False),
        ("repetition", PROSE + " buy now" * 14, True),
        ("repetition", PROSE + " buy now" * 16, False),
        ("repetition", "Good morning", True),
        ("prose", PROSE, True),
        ("prose", "a b c d e " * 20, False),
        ("prose", "incomprehensibilities " * 20, False),
        ("prose", PROSE + " 1234" * 13, True),
        ("prose", PROSE + " 1234" * 15, False),
        ("prose", "?!", False),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_the_built_in_filters_at_their_thresholds(name, text, stays):
    assert filters.load_filter(name, "data.filters")(text) is stays


def test_exclude_finds_accents_that_are_saved_apart_from_their_letters():
    Path("q.txt").write_text("Who runs the cafe\u0301?", encoding="utf-8")
    excluded = ExcludedTexts([Path("q.txt")])
    assert excluded.occur_in("So who runs the café?") and not excluded.occur_in("So who runs the cafe?")


def test_exclude_takes_twelve_words_in_a_row_or_a_whole_shorter_question():
    long = PROSE.split()[:30]
    rows = [
        {"question": " ".join(long), "answer": "the river bank"},
        {"question": "Who wrote the map?", "answer": ""},
    ]
    write_jsonl(Path("q.jsonl"), rows)
    Path("q.csv").write_text(
        "My quiz\nQuestion;Answer\n\n" + "".join(f"{r['question']};{r['answer']}\n" for r in rows)
    )
    Path("q.txt").write_text("".join(f"{row['question']}\n\n" for row in rows), encoding="utf-8-sig")
    write_jsonl(
        Path("turns.jsonl"), [{"messages": [{"role": "user", "content": row["question"]}]} for row in rows]
    )
    gone = ["So, " + ", ".join(long[5:17]).upper(), "Quiz: who wrote\nthe map? Nobody."]
    stay = [" ".join(long[5:16]), "Who wrote the maps?", "On the river bank."]
    for name in "q.jsonl", "q.csv", "q.txt", "turns.jsonl":
        left = kept(path=texts("a.jsonl", gone + stay), val_path=texts("v.jsonl", gone), exclude=[name])
        assert left == {"train": stay, "val": gone}, name


@pytest.fixture
def prepare(script):
    Path("my_filters.py").write_text(OWN)
    documents = stories(60)
    write_stories(
        Path("web.txt"), documents + documents[:20] + [f"{text} " * 4 + "End." for text in documents[:1]]
    )
    return lambda *words: script("train", *SMALL, "task=prepare", "data=text", "data.path=web.txt", *words)


def test_prepare_shows_each_step_and_writes_what_is_kept(prepare, script):
    raw = prepare()
    assert raw.result["removed"] == {} and raw.result["duplicates"]["exact"] >= 17
    assert "of the training documents are duplicates" in raw.out
    write_jsonl(Path("quiz.jsonl"), [{"question": stories(60)[30]}])
    steps = (
        "data.filters=[my_filters.no_owls,my_filters.redact]",
        "data.dedup=near",
        "data.exclude=quiz.jsonl",
    )
    cleaned = prepare(*steps, "task.output=out/kept.jsonl")
    removed, tokens = cleaned.result["removed"], cleaned.result["removed_tokens"]
    assert list(removed) == ["my_filters.no_owls", "my_filters.redact", "exclude", "exact", "near"]
    assert cleaned.result["documents"] == raw.result["documents"] - sum(removed.values())
    assert (
        cleaned.result["validation"] == raw.result["validation"]
        and tokens["exact"] > 10 * removed["exact"] > 0
    )
    assert "Removed by my_filters.no_owls" in cleaned.out and "It copies this" in cleaned.out

    written = [json.loads(line)["text"] for line in Path("out/kept.jsonl").read_text().splitlines()]
    assert len(written) == cleaned.result["documents"] and "[pet]" in "".join(written)
    assert not any("owl" in text or "cat" in text for text in written)
    again = prepare("data.path=out/kept.jsonl", "data.val_path=out/kept.validation.jsonl")
    stores = (json.loads(Path(each.result["store"], "metadata.json").read_text()) for each in (raw, again))
    assert len({store["held_out_hash"] for store in stores}) == 1
    assert prepare("data.path=out/kept.jsonl", "task.output=out/kept.jsonl").refused("would replace")


@pytest.mark.parametrize(("kind", "rows"), [("chat", conversations), ("preferences", preferences)])
def test_conversations_are_rewritten_turn_by_turn_and_read_back(kind, rows, prepare):
    write_jsonl(Path("rows.jsonl"), rows(60))
    first = prepare(
        f"data={kind}", "data.path=rows.jsonl", "data.filters=my_filters.redact", "task.output=kept.jsonl"
    )
    assert "[pet]" in Path("kept.jsonl").read_text() and " cat " not in Path("kept.jsonl").read_text()
    again = prepare(
        f"data={kind}",
        "data.path=kept.jsonl",
        "data.val_path=kept.validation.jsonl",
        f"tokenizer.path={first.result['store']}",
    )
    assert [again.result[key] for key in ("tokens", "supervised_tokens")] == [
        first.result[key] for key in ("tokens", "supervised_tokens")
    ]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.dedup=fuzzy", ["data.dedup=fuzzy", "'near'"]),
        ("data.filters=[lenght]", ["data.filters", "Did you mean length"]),
        ("data.filters=[my_filters.gone]", ["my_filters.gone", "cannot be imported"]),
        ("data.filters=[my_filters.forgetful]", ["web.txt", "my_filters.forgetful gave NoneType"]),
        ("data.filters=[my_filters.broken]", ["web.txt", "ZeroDivisionError"]),
        (
            "data.filters=[length] data.max_documents=2",
            ["removed by length"],
        ),
        ("data.exclude=nowhere.jsonl", ["data.exclude", "nowhere.jsonl"]),
        ("data.exclude=odd.csv", ["odd.csv", "needs a column named question"]),
        ("task.output=kept.csv", ["task.output", ".jsonl"]),
    ],
)
def test_bad_settings_are_refused(word, message, prepare):
    Path("odd.csv").write_text("frage,antwort\nWer?,Ich\n")
    assert prepare(*word.split()).refused(*message)


def test_a_users_source_is_cleaned_and_keeps_an_argument_of_the_same_name():
    Path("my_source.py").write_text(
        "from lmexp.data import DataSource, Record\n\nclass Mine(DataSource):\n"
        "    def __init__(self, exclude):\n        super().__init__()\n        self.left_out = exclude\n\n"
        "    def records(self):\n        return [Record(str(n % 40)) for n in range(80) if n not in self.left_out]\n"
    )
    sys.path.append(str(Path.cwd()))
    source = build_data({"_target_": "my_source.Mine", "exclude": [1, 41], "dedup": "exact"})
    assert len([split for split, _ in source._cleaned(None, {}) if split == "train"]) == 37


def test_a_saved_run_cannot_make_an_evaluation_call_its_filter(prepare, script, quick):
    trained = script("train", *quick, "data.filters=[my_filters.no_owls]")
    Path("my_filters.py").write_text("raise SystemExit('imported')")
    forget_plugins()
    loss = script("evaluate", f"model.path={trained.folder}").result["loss"]
    assert loss == pytest.approx(trained.result["best_val_loss"], abs=1e-5)


def test_a_folder_of_pages_is_one_domain(script, quick):
    Path("pages").mkdir()
    for number, text in enumerate(stories(230)):
        Path(f"pages/page{number}.txt").write_text(text)
    trained = script("train", *quick, "data.path=pages")
    assert trained.result["domain_loss"] == {"all": pytest.approx(trained.result["val_loss"])}
    prepared = script("train", *SMALL, "task=prepare", "data=text", "data.path=pages")
    assert list(prepared.result["domains"]) == ["all"] and len(prepared.out.splitlines()) < 70


def test_a_filter_that_returns_its_text_changes_nothing():
    record = Record("same")
    assert filters.apply_filter("strip", str.strip, record) is record
    assert filters.apply_filter("blank", lambda text: " ", record) is None


QUESTION = "Where do the frogs of Málaga live?"
SYSTEM = "You are a patient teacher who answers each question of a child in one short and simple sentence."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("arc.jsonl", {"question": QUESTION, "choices": {"text": ["in the water", "on a hill"]}}),
        ("nested.jsonl", {"question": {"stem": QUESTION, "choices": [{"text": "in the water"}]}}),
        ("own_names.jsonl", {"ctx": QUESTION, "endings": ["in the water"]}),
        (
            "chat.jsonl",
            {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]},
        ),
        ("json.txt", {"question": QUESTION, "answer": "in the water"}),
        ("numbered.txt", f"1. {QUESTION}\n2) What is a newt called?\n"),
        ("titled.csv", f"My quiz\n\nQuestions;Answer\n{QUESTION};in the water\n"),
    ],
)
def test_exclude_finds_the_question_and_neither_its_choices_nor_a_system_text(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    innocent = ["Fish live in the water.", f"{SYSTEM} What is rain?"]
    rows = (json.dumps({"text": text}, ensure_ascii=False) for text in [*innocent, f"She asked: {QUESTION}"])
    Path("corpus.jsonl").write_text("\n".join(rows), encoding="cp1252")
    found = kept(
        path="corpus.jsonl", val_path=texts("val.jsonl", ["Held out."]), encoding="cp1252", exclude=name
    )
    assert found["train"] == innocent


def test_a_conversation_goes_if_a_filter_empties_a_turn():
    record = Record([Turn("user", "Hi"), Turn("assistant", "ad")], "all", "here")
    assert filters.apply_filter("no ads", lambda text: text.replace("ad", ""), record) is None


def test_datatroves_output_is_read_as_it_is_and_never_written_into(script):
    Path("trove").mkdir()
    for shard in 0, 1:
        rows = (
            {"text": text, "id": "a/0", "metadata": {"file_path": "a"}} for text in stories(20, seed=shard)
        )
        Path(f"trove/0000{shard}.jsonl.gz").write_bytes(
            gzip.compress("\n".join(map(json.dumps, rows)).encode())
        )
    words = ["task=prepare", "data=text", "data.path=trove", "tokenizer.vocab_size=280"]
    prepared = script("train", *words)
    assert prepared.code == 0 and "not read" not in prepared.err
    assert script("train", *words, "task.output=trove/kept.jsonl").refused("next run")
    quiz = texts("quiz.jsonl", [QUESTION])
    assert script("train", *words, f"data.exclude={quiz}", f"task.output={quiz}").refused("would replace")
