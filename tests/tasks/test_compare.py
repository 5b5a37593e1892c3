import itertools
import re
import statistics
from pathlib import Path

import pytest

from lmexp.comparison.comparison import compare_runs
from tests.made_up_runs import falling, made_up, save
from tests.reports import Report

NOISE = (0.0, 0.02, -0.02)


@pytest.fixture
def compare(script):
    return lambda *words: script("evaluate", "task=compare", "task.runs=sweep", *words)


def test_groups_by_seed_and_compares_each_value_at_its_best(compare):
    losses = {"fast": {0.1: 2.6, 0.2: 2.0, 0.4: 2.3}, "slow": {0.1: 2.9, 0.2: 2.8, 0.4: 2.5}}
    for name, seed in itertools.product(losses, range(3)):
        for lr, loss in losses[name].items():
            loss += NOISE[seed] * (1 if name == "fast" else 2)
            run = made_up(
                loss,
                {"optimizer": name, "lr": lr, "seed": seed},
                defaults={"weight_decay": 0.08 if name == "fast" else 0.1},
                result={"domain_loss": {"code": loss, "prose": 9 - loss}, "tokens_per_second": 100.0},
            )
            save(run, falling(4, loss, seconds=30 if name == "fast" else 10))
    outcome = compare("task.by=optimizer")
    groups, by = outcome.result["groups"], outcome.result["by"]
    assert [group["mean"] for group in groups] == pytest.approx([2.0, 2.3, 2.5, 2.6, 2.8, 2.9])
    assert groups[0]["overrides"] == ["optimizer=fast", "lr=0.2"] and len(groups[0]["runs"]) == 3
    assert groups[0]["std"] == pytest.approx(0.02)
    assert outcome.result["winner"].endswith("optimizer=fast,lr=0.2,seed=2")

    fast, slow = by["values"]
    assert slow["overrides"] == ["optimizer=slow", "lr=0.4"] and slow["behind"]["distinguishable"]
    assert slow["behind"]["interval"] == pytest.approx([0.5 - 0.04968, 0.5 + 0.04968], abs=1e-4)
    assert by["target"]["val_loss"] == pytest.approx(2.54) and by["other_defaults"] == {
        "weight_decay": [0.08, 0.1]
    }
    share = statistics.fmean((4 - 2.54) / (2 - noise) for noise in NOISE)
    assert (fast["tokens_to_target"], fast["seconds_to_target"]) == pytest.approx((1000 * share, 30 * share))
    assert fast["tokens_to_target"] < slow["tokens_to_target"] and slow["seconds_to_target"] < 10
    assert "optimizer=fast is better than optimizer=slow by 0.5000" in outcome.out
    [warning] = outcome.result["warnings"]
    assert "lr for optimizer=slow, 0.4, is at the edge" in warning and warning in outcome.err

    report = Report(outcome.folder)
    assert report.charts.keys() == {"curves", "keys", "heat_map", "domains", "speed"}
    assert {"2.0000", "2.9000", "lr", "optimizer"} <= report.charts["heat_map"]
    assert {"code", "prose"} <= report.charts["domains"] and warning in report.text
    assert all(source.startswith("data:") for source in report.sources)


def test_the_metric_and_its_direction_can_be_chosen():
    runs = [
        made_up(loss, {"lr": lr}, result={"domain_loss": {"code": 5 - loss}, "tokens_per_second": loss})
        for lr, loss in [(1, 2.0), (2, 3.0)]
    ]

    def best(*metric, **options):
        return compare_runs(runs, *metric, **options).winner.config["lr"]

    assert (best(), best("domain_loss.code"), best("tokens_per_second")) == (1, 2, 2)
    assert best("tokens_per_second", higher_is_better=False) == 1


def test_a_close_lead_asks_for_more_seeds(compare):
    for lr, losses in {1: (2.00, 2.10, 2.05), 2: (2.08, 2.08, 2.11)}.items():
        for seed, loss in enumerate(losses):
            save(made_up(loss, {"lr": lr, "seed": seed}))
    outcome = compare()
    assert not outcome.result["lead"]["distinguishable"]
    assert f"about {outcome.result['lead']['seeds_needed']} fresh seeds and judge those alone" in outcome.out


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ({1: 1.0, 2: 2.0, 3: 3.0}, "Try lower"),
        ({1: 3.0, 2: 2.0, 3: 1.0}, "Try higher"),
        ({1: 2.0, 2: 1.0, 3: 3.0}, None),
        ({0: 1.0, 5: 2.0}, None),  # nothing lies below "off"
    ],
)
def test_a_best_value_at_the_edge_is_pointed_out(losses, words):
    warnings = compare_runs([made_up(loss, {"neftune_alpha": a}) for a, loss in losses.items()]).warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_other_data_is_not_comparable():
    runs = [made_up(2.0, {"model": "a"}), made_up(3.0, {"model": "b"}, fingerprints={"data": "other"})]
    [warning] = compare_runs(runs).warnings
    assert "different data" in warning


def test_other_tokenizers_are_ranked_by_bits_per_byte():
    other = {"tokenizer": "other", "data": "other"}
    runs = [
        made_up(2.0, {"model": "a"}, result={"best_val_bits_per_byte": 1.5}),
        made_up(3.0, {"model": "b"}, result={"best_val_bits_per_byte": 1.2}, fingerprints=other),
    ]
    found = compare_runs(runs)
    assert found.winner is runs[1] and ["bits per byte" in warning for warning in found.warnings] == [True]
    assert "not comparable" in compare_runs(runs, "best_val_loss").warnings[0]
    runs[0].record["data_source"], runs[1].record["data_source"] = "one", "another"
    assert "different data" in compare_runs(runs).warnings[0]


def test_200_runs_and_damaged_ones(compare):
    for lr, alpha, seed in itertools.product(range(1, 11), range(5), range(4)):
        loss = 2 + abs(lr - 4) + abs(alpha - 2) / 10 + seed / 100
        save(made_up(loss, {"lr": lr, "neftune_alpha": alpha, "seed": seed}), falling(9, loss))
    (save(made_up(0.0, {"lr": 11})).folder / "result.json").write_text("{")
    (save(made_up(0.0, {"lr": 12})).folder / "result.json").unlink()
    save(made_up(None, {"lr": 13}))
    outcome = compare()
    groups = outcome.result["groups"]
    assert len(groups) == 50 and groups[0]["overrides"] == ["lr=4", "neftune_alpha=2"]
    reasons = [each["reason"].split(":")[0] for each in outcome.result["left_out"]]
    assert reasons == ["unreadable", "unfinished", "its result has no best_val_loss"]
    assert {"lr", "neftune_alpha", "2.0150"} <= Report(outcome.folder).charts["heat_map"]


def test_users_text_stays_text(compare):
    script, markup, code = "<script>alert(1)</script>", "[bold red]x[/bold red] $x^$", "\x1b[2J"
    previews = [{"step": 1, "label": script, "prompt": markup, "text": script + code}]
    for loss, name in enumerate(["<script>", "[red]$x^$"], start=1):
        run = made_up(loss, {"note": name}, result={"domain_loss": {script: 1.0, markup + code: 2.0}})
        save(run, falling(3, loss), previews)
    save(made_up(None, {"note": "bad"}, result={"status": "failed", "error": script + markup + code}))
    outcome = compare()
    report = Report(outcome.folder)
    assert "script" not in report.tags and script in report.charts["domains"]
    assert f"{script}: {markup}▸{script}\\x1b[2J" in report.text
    assert f"{script}{markup}\\x1b[2J" in outcome.out and "note=[red]$x^$" in outcome.out
    assert "\x1b" not in outcome.out + outcome.err + report.text


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("task.runs=nowhere", ["task.runs", "no folder nowhere"]),
        ("task.runs=empty", ["task.runs", "holds no run"]),
        ("task.runs=null", ["holds no sweep"]),
        ("task.metric=best_val_los", ["task.metric", "Choose from: best_val_loss"]),
        ("task.by=lrr", ["task.by", "Those that vary: lr"]),
        ("task.by=optimizer", ["task.by", "nothing to compare"]),
        ("task.confidence=95", ["task.confidence=95"]),
    ],
)
def test_bad_questions_are_refused(override, words, compare):
    Path("empty").mkdir()
    for lr in (1, 2):
        save(made_up(2.0, {"lr": lr, "optimizer": "a"}))
    assert compare(override).refused(*words)


def test_a_sweep_of_quantize_shows_quality_against_size(script, trained):
    options = [f"model.path={trained('llama')}", "hardware=cpu", "quant.group_size=32", "quant=int4_rtn"]
    sweep = script("quantize", "-m", *options, "quant.embeddings=false,true")
    assert sweep.code == 0 and re.search(r"winner +\S+/model\n", sweep.out), sweep.err
    assert {"float", "quant.embeddings=true", "perplexity"} <= Report(sweep.folder).charts["size"]


@pytest.mark.parametrize(
    ("metric", "higher", "is_known"),
    [
        ("glossary", True, True),
        ("domain_scores.loss.glossary", True, True),
        ("domain_loss.accuracy", False, True),
        ("val_mine", False, True),
        ("terror", True, False),
    ],
)
def test_a_metrics_direction_is_declared_not_guessed(metric, higher, is_known):
    def run(value):
        result = dict.fromkeys(["glossary", "val_mine", "best_val_mine", "terror"], value)
        result |= {"domain_scores": {"loss": {"glossary": value}}, "domain_loss": {"accuracy": value}}
        result["headline"] = {"name": "best_val_mine", "higher_is_better": False}
        return made_up(1.0, {"lr": value}, result=result, defaults={"scorers": ["mine.glossary"]})

    comparison = compare_runs([run(1.0), run(2.0)], metric)
    assert comparison.winner.config["lr"] == (2.0 if higher else 1.0)
    assert any("task.higher_is_better" in each for each in comparison.warnings) != is_known


def test_no_winner_leads_by_a_negative_amount(compare):
    """lr=1 has the better mean only by a lucky seed, which lr=2 lacks."""
    for lr, losses in {1: (2.05, 2.15, 1.0), 2: (2.0, 2.1)}.items():
        for seed, loss in enumerate(losses):
            save(made_up(loss, {"lr": lr, "seed": seed}))
    for words in (), ("task.by=lr",):
        outcome = compare(*words)
        assert "lr=2" in outcome.result["winner"] and "by -" not in outcome.out


def test_a_lead_within_the_margin_is_called_equal(compare):
    for lr, seed in itertools.product((1, 2), range(3)):
        save(made_up(2 + seed + NOISE[seed] * lr / 100, {"lr": lr, "seed": seed}))
    assert "are equal within 0.01" in compare().out and "undecided" in compare("task.margin=1e-5").out


def test_a_setting_that_diverged_with_one_seed_is_not_ranked_by_the_others():
    runs = [made_up(3.0 - lr, {"lr": lr, "seed": seed}) for lr in (1, 2) for seed in range(3)]
    runs[-1].result |= {"status": "failed", "diverged": True}
    runs[-1].problem = "diverged"
    comparison = compare_runs(runs)
    assert comparison.winner.config["lr"] == 1 and len(comparison.groups) == 1
    assert sum("diverged with seed 2" in each.reason for each in comparison.left_out) == 2
