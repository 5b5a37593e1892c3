"""Stored curves, which a silent numerical change would leave.

After a change that is meant to alter them, run this file with LMEXP_WRITE_CURVES=1 and say why in the commit.
"""

import json
import os
from pathlib import Path

import pytest

CURVES = Path(__file__).with_name("loss_curves.json")


@pytest.mark.parametrize("optimizer", ["luminav", "adamw"])
@pytest.mark.parametrize("model", ["xonelm", "llama"])
def test_curve(model, optimizer, script, text_args):
    outcome = script(
        "train",
        *text_args,
        f"model={model}",
        f"optimizer={optimizer}",
        "lr=3e-3",
        "max_steps=24",
        "log_interval=2",
        "eval_interval=24",
    )
    curve = [round(row["train_loss"], 5) for row in outcome.metrics[1:]] + [
        round(outcome.result["val_loss"], 5)
    ]
    stored = json.loads(CURVES.read_text())
    if os.environ.get("LMEXP_WRITE_CURVES"):
        CURVES.write_text(json.dumps(stored | {f"{model} {optimizer}": curve}, indent=1) + "\n")
        pytest.skip("rewritten")
    assert curve == pytest.approx(stored[f"{model} {optimizer}"], abs=3e-4)
