"""The README's commands, as they stand on the page, at a small size; and the links between the pages."""

import csv
import re
from pathlib import Path

import pytest

from tests.pages import commands_of
from tests.samples import ROOT, SMALL, stories

README = ROOT / "README.md"


def test_the_commands_lead_from_a_folder_of_text_to_a_quantized_answer(script):
    Path("texts").mkdir()
    for number, story in enumerate(stories(40)):
        Path(f"texts/{number}.txt").write_text(story)
    with Path("chats.csv").open("w", newline="") as file:
        rows = [(f"What is {n} doubled?", f"It is {2 * n}.") for n in range(40)]
        csv.writer(file).writerows([("question", "answer"), *rows])

    for _, file, *arguments in commands_of(README):
        smaller = [*SMALL, "size.dim=64", "max_steps=4"] if file == "train.py" else []
        outcome = script(file.removesuffix(".py"), *arguments, *smaller, folder=False)
        assert outcome.code == 0, outcome.err
    assert "lr=0.003" in Path("outputs/sweep/report.html").read_text()
    assert "quantization_config" in Path("outputs/int4/model/config.json").read_text()
    assert "Who are you?" in outcome.out


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_a_page_and_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
