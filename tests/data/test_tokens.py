from pathlib import Path

import numpy as np
import pytest

from lmexp.checks import UserError
from lmexp.data import TokenData
from lmexp.data.tokenizer import Tokenizer
from tests.samples import stories

ARRAYS = {
    "tokens": [1, 2, 3, 4, 5, 6, 7, 8, 9],
    "labels": [-100, -100, 3, 4, -100, -100, -100, -100, 9],
    "offsets": [0, 4, 9],
    "domains": [1, 0],
}


def store(dtype=np.int64, suffix="", **changes):
    Path("store").mkdir()
    for split in ("train", "val"):
        for name, values in (ARRAYS | changes).items():
            if values is not None:
                np.save(f"store/{split}_{name}{suffix}.npy", np.array(values).astype(dtype))
    Path("store/metadata.json").write_text('{"domain_names": {"0": "maths", "1": "code"}}')
    return "store"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": np.uint16},
        {"dtype": np.uint64},
        {"dtype": ">i4"},
        {"suffix": "_v26", "domains": None, "domain_ids": [1, 0]},
    ],
)
def test_stores_that_people_made(options, tokenizer):
    corpus = TokenData(store(**options)).prepare(tokenizer, 16)
    assert corpus.kind == "chat"
    assert (
        corpus.train.labels.tolist() == ARRAYS["labels"]
        and corpus.train.offsets.tolist() == ARRAYS["offsets"]
    )
    assert [corpus.domain_name(index) for index in corpus.val.domains] == ["code", "maths"]


def test_without_domains_or_labels_it_is_text_read_in_place(tokenizer):
    corpus = TokenData(store(domains=None, labels=None), max_documents=1).prepare(tokenizer, 2)
    assert (corpus.kind, corpus.folder, len(corpus.train), len(corpus.val)) == ("text", Path("store"), 1, 2)


def test_conversations_are_held_to_seq_len(tokenizer):
    corpus = TokenData(store()).prepare(tokenizer, 3)
    assert corpus.metadata["counts"]["train"] == {"supervised_tokens": 1, "dropped": 1, "truncated": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": [*range(1, 9), 320]}, "id 320, outside the vocabulary of 320"),
        ({"labels": [2, 3, 4, -100, 6, 7, 8, 9, -100]}, "lmexp does the shifting"),
        ({"labels": [-100] * 9}, "no supervised token"),
        ({"labels": [1]}, "1 entries for 9 tokens"),
        ({"offsets": [0, 4]}, "offsets should rise from 0"),
        ({"offsets": None}, "no train_offsets.npy"),
        ({"domains": [0]}, "1 entries for 2 documents"),
        ({"dtype": float}, "flat array of integers"),
        ({"dtype": object}, "not a whole NumPy array"),
        ({"tokens_v2": [1]}, "Keep one version"),
    ],
)
def test_bad_stores(changes, message, tokenizer):
    with pytest.raises(UserError, match=message):
        TokenData(store(**changes)).prepare(tokenizer, 16)


def test_store_of_another_tokenizer(tokenizer):
    Tokenizer.train(stories(5, seed=9), 300).save(Path(store()))
    with pytest.raises(UserError, match="another tokenizer"):
        TokenData("store").prepare(tokenizer, 16)
