import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from lmexp.data import Mixture
from lmexp.data.sampler import training_sampler
from tests.samples import SMALL, conversations, stories, write_jsonl, write_stories


@pytest.fixture
def files():
    write_stories(Path("us.txt"), stories(12))
    write_stories(Path("them.txt"), [f"Other {story}" for story in stories(70, seed=1)])
    write_jsonl(Path("us.jsonl"), conversations(12))
    write_jsonl(Path("them.jsonl"), conversations(70, seed=1))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_sources_are_drawn_by_weight_and_each_in_whole_epochs(suffix, seed, files, tokenizer):
    pick = random.Random(seed)
    weights, batch_size, seq_len = (
        [1, 3] if not seed else [pick.random(), pick.random()],
        pick.randint(1, 9),
        48,
    )
    sources = {
        name: {"path": f"{name}.{suffix}", "weight": weight}
        for name, weight in zip(["us", "them"], weights, strict=True)
    }
    corpus = Mixture(sources).prepare(tokenizer.for_chat(), seq_len)
    sampler, fresh = (training_sampler(corpus, corpus.kind, batch_size, seq_len, seed) for _ in range(2))
    steps = [sampler.spans(step) for step in range(1, 151)]
    assert list(fresh.spans(97)) == list(steps[96])

    is_text, drawn = suffix == "txt", Counter()
    for number, spans in enumerate(steps, start=1):
        assert (
            spans.num_tokens == batch_size * seq_len
            if is_text
            else len(spans.example_lengths()) == batch_size
        )
        assert spans.lengths.max() <= seq_len
        for span in spans:
            drawn[span.domain] += span.length / seq_len if is_text else 1
        assert abs(drawn[0] - number * batch_size * weights[0] / sum(weights)) <= 0.501

    seen = np.bincount(
        np.concatenate([spans.positions() for spans in steps]), minlength=len(corpus.train.tokens)
    )
    inputs = np.delete(np.arange(len(seen)), corpus.train.offsets[1:] - 1)
    owners = corpus.train.domains.repeat(np.diff(corpus.train.offsets))[inputs]
    for domain, passes in enumerate(sampler.passes(150)):
        assert set(seen[inputs[owners == domain]]) <= {int(passes), int(passes) + 1}


MIX = "data.sources={us: {path: us.jsonl, weight: 1}, maths: {path: them.jsonl, weight: 3, system: Count.}}"


def test_a_mixture_reports_each_source_and_is_evaluated_as_it_was_trained(script, files):
    run = script("train", *SMALL, "task=sft", "data=mix", MIX, "max_steps=11")
    assert run.result["domain_loss"].keys() == {"us", "maths"}
    assert ["us", "1", "1.00"] in [line.split() for line in run.out.splitlines()]
    again = script("evaluate", f"model.path={run.folder}/final")
    assert again.result["domain_loss"] == pytest.approx(run.result["domain_loss"])
    assert (
        script("quantize", f"model.path={run.folder}", "quant=int8_static", "calibration.samples=2").code == 0
    )


def test_a_list_of_paths_is_a_mixture_in_its_own_proportions(script, files):
    Path("more").mkdir()
    write_stories(Path("more/us.txt"), stories(5, seed=2))
    run = script("train", *SMALL, "data=text", "data.path=[us.txt,them.txt,more/us.txt]", "epochs=1")
    assert run.result["domain_loss"].keys() == {f"{Path.cwd().name}/us.txt", "them", "more/us.txt"}
    assert script("evaluate", f"model.path={run.folder}", "data.path=[us.txt,them.txt]").result[
        "domain_loss"
    ].keys() == {"us", "them"}
    one = script(
        "train", *SMALL, "task=prepare", "data=text", "data.path=[us.txt,them.txt]", "data.val_path=more"
    )
    assert (one.result["documents"], one.result["validation"]["documents"]) == (82, 5)


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        ("null", ["data.sources={"]),
        ("{a: {path: us.jsonl, weight: -1}}", ["data.sources.a.weight"]),
        ("{a: {path: us.jsonl, weight: 1}, b: {path: them.jsonl}}", ["data.sources.b.weight"]),
        ("{a: {path: us.jsonl, wieght: 1}}", ["data.sources.a.wieght"]),
        ("{a: {weight: 1}}", ["data.sources.a needs a path"]),
        ("{a: {path: us.jsonl}, b: {path: us.txt}}", ["us.txt is text"]),
    ],
)
def test_a_wrong_mixture_is_refused(sources, words, script, files):
    assert script("train", *SMALL, "task=sft", "data=mix", f"data.sources={sources}").refused(*words)
