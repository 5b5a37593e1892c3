import json
import re

import pytest
import wandb

from lmexp.tracking.services.wandb_run import sectioned
from tests.stand_ins import serving

KEY = "k" * 40


@pytest.fixture
def views(monkeypatch):
    """What a stand-in for wandb's server was asked to save. It knows only the project lmexp."""
    saved = []

    def answer(method, path, headers, body):
        request = json.loads(body)
        if "upsertView" not in request["query"]:
            return 200, {"data": {"viewer": {"id": "1", "entity": "me", "username": "me"}}}
        if request["variables"]["projectName"] != "lmexp":
            return 200, {"errors": [{"message": "no such project"}]}
        saved.append(request["variables"])
        return 200, {"data": {"upsertView": {"view": {"id": "1", "name": saved[-1]["name"]}}}}

    with serving(answer) as address:
        monkeypatch.setenv("WANDB_BASE_URL", address)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.delenv("WANDB_MODE")
        wandb.teardown()
        yield saved
        wandb.teardown()


def test_the_saved_workspace_shows_what_training_logs(views, script, trained):
    outcome = script("evaluate", "task=dashboard", "wandb.mode=disabled")
    assert "/me/lmexp?nw=" in outcome.result["url"]
    [view] = views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    names = [each["name"] for each in sections]
    assert names == ["train", "validation", "domains", "layers", "speed", "rewards", "scaling", "previews"]
    logged = sectioned(json.loads((trained("llama") / "metrics.jsonl").read_text().splitlines()[-1]))
    plots = [panel["config"] for each in (*sections[:3], sections[4]) for panel in each["panels"]]
    shown = {name for plot in plots for name in (plot["xAxis"], *plot.get("metrics", []))}
    assert len(shown) > 10 and shown <= logged.keys()
    [pattern] = [plot["metricRegex"] for plot in plots if plot.get("metricRegex")]
    assert any(re.match(pattern, name) for name in logged)
    assert not any(KEY in file.read_text() for file in outcome.folder.iterdir())

    refused = script("evaluate", "task=dashboard", "wandb.mode=disabled", "wandb.project=other")
    assert refused.refused("no such project", "wandb.project")


def test_without_a_key_it_says_what_to_do(views, script, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    assert script("evaluate", "task=dashboard").refused("wandb login") and not views
