import csv
from xml.etree import ElementTree

from tests.made_up_runs import falling, made_up, save

NAMES = ["=1+1", r"50%_a&b\input{x}$y^$", "<b>"]


def test_plots_and_tables_keep_names_as_text(script):
    for loss, name in enumerate(NAMES, start=1):
        for seed in range(2):
            save(made_up(loss + seed / 10, {"note": name, "seed": seed}), falling(5, loss))
    paper = script("evaluate", "task=compare", "task.runs=sweep").folder / "paper"

    rows = list(csv.DictReader((paper / "ranking.csv").read_text("utf-8").splitlines()))
    assert [float(row["mean"]) for row in rows] == [1.05, 2.05, 3.05]
    assert "=1+1" in rows[0]["note"] and not rows[0]["note"].startswith("=")
    latex = (paper / "ranking.tex").read_text("utf-8")
    assert r"50\%\_a\&b\textbackslash{}" in latex and r"\input" not in latex and "<" not in latex
    assert {line.replace(r"\&", "").count("&") for line in latex.splitlines() if line.endswith(r"\\")} == {5}
    labels = " ".join(ElementTree.parse(paper / "curves.svg").getroot().itertext())
    assert "$y^$" in labels and "<b>" in labels
    assert (paper / "curves.pdf").read_bytes().startswith(b"%PDF")
