import pytest
import torch
from transformers import optimization

from lmexp.training.settings import Settings
from tests.outcomes import losses, weights

ORACLES = {
    "cosine": lambda each: optimization.get_cosine_schedule_with_warmup(each, 10, 100),
    "linear": lambda each: optimization.get_linear_schedule_with_warmup(each, 10, 100),
    "constant": lambda each: optimization.get_constant_schedule_with_warmup(each, 10),
    "wsd": lambda each: optimization.get_wsd_schedule(each, 10, 20, 100, decay_type="1-sqrt"),
}


@pytest.mark.parametrize("schedule", ORACLES)
def test_schedules_are_those_of_transformers(schedule):
    [factor] = ORACLES[schedule](torch.optim.SGD([torch.zeros(1)])).lr_lambdas
    settings = Settings(lr=0.5, min_lr=0, warmup_ratio=0.1, schedule=schedule)
    found = [settings.learning_rate(step, 100) for step in range(1, 101)]
    assert found == pytest.approx([0.5 * factor(step) for step in range(1, 101)])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["schedule=wsd", "optimizer=muon"], "from step 8"),
        (["schedule=wsd", "warmup_ratio=0.3"], "starts over"),
        (["schedule=constant"], "from step 10"),
    ],
)
def test_an_extended_run_equals_a_straight_one(settings, said, script, quick):
    job = [*quick, *settings, "lr=0.01", "dropout=0.1", "log_interval=1"]
    short = script("train", *job, "max_steps=10")
    extended = script("train", f"resume={short.folder}", "max_steps=20", folder=short.folder)
    straight = script("train", *job, "max_steps=20")
    assert said in extended.out + extended.err and not extended.result["schedule_changed"]
    assert losses(extended) == losses(straight)
    assert all(weights(extended.folder, name) == weights(straight.folder, name) for name in ("best", "final"))
