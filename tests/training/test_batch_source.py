"""A user's batch source, which writes its own batches with the current weights."""

import json
import random
from pathlib import Path

import pytest
import torch

from lmexp import Batch
from lmexp.data.micro_batches import cut_batch
from lmexp.training.trainer import Trainer
from tests.plugins import stop_at_step

SELF_PLAY = """
import torch
import torch.nn.functional as F
from lmexp import Batch, BatchSource, Objective
from lmexp.tasks import TrainingTask

class Samples(BatchSource):
    \"\"\"Rewards even tokens, against a running baseline.\"\"\"

    def __init__(self, sampler):
        self.sampler, self.baseline = sampler, 0.0

    def batch(self, step, model):
        rows = self.sampler.batch(step).tokens[:24].view(8, 3)
        for _ in range(4):
            rows = torch.cat([rows, torch.multinomial(model(rows).logits[:, -1].softmax(-1), 1)], dim=1)
        rewards = (rows[:, 3:] % 2 == 0).float().mean(1)
        advantages = rewards - self.baseline
        self.baseline += 0.5 * advantages.mean().item()
        return Batch.from_sequences(
            rows.tolist(),
            prompt_lengths=[3] * 8,
            token_values={"advantage": advantages.repeat_interleave(6)},
            document_values={"reward": rewards},
        )

    def state_dict(self):
        return {"baseline": self.baseline}

    def load_state_dict(self, state):
        self.baseline = state["baseline"]

class Counting(BatchSource):
    reads_ahead, made = True, 0

    def __init__(self, sampler):
        self.sampler = sampler

    def batch(self, step, model):
        self.made += 1
        batch = self.sampler.batch(self.made)
        batch.token_values["advantage"] = torch.ones(len(batch.tokens))
        batch.document_values["reward"] = torch.ones(len(batch.lengths))
        return batch

    def state_dict(self):
        return {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]

class Broken(Samples):
    def batch(self, step, model):
        return Batch.from_sequences([[1, 2, 3]], document_values={"reward": torch.ones(2)})

class Reinforce(Objective):
    def count(self, batch):
        return len(batch.lengths)

    def loss(self, model, hidden, batch):
        losses = F.cross_entropy(model.head_logits(hidden[batch.supervised]), batch.targets, reduction="none")
        advantages = batch.token_values["advantage"][batch.supervised]
        return {"objective": (advantages * losses).sum(), "train_reward": batch.document_values["reward"].sum()}

class SelfPlay(TrainingTask):
    def __init__(self, source, default_tokens):
        self.source = globals()[source]

    def batches(self, job, data, sampler):
        return self.source(sampler)

    def objective(self, job, data):
        return Reinforce()
"""


@pytest.fixture
def play(script, quick):
    Path("my_play.py").write_text(SELF_PLAY)
    words = [*quick, "task._target_=my_play.SelfPlay", "log_interval=1", "eval_interval=100", "lr=0.02"]
    return lambda source, *more, folder: script(
        "train", *words, f"+task.source={source}", *more, folder=folder
    )


def weights(outcome):
    assert outcome.code == 0, outcome.err
    return (outcome.folder / "final/model.safetensors").read_bytes()


def test_it_learns_from_its_own_samples(play):
    rewards = [row["train_reward"] for row in play("Samples", "max_steps=40", folder="run").metrics[1:]]
    assert sum(rewards[:4]) / 4 < 0.7 and sum(rewards[-4:]) / 4 > 0.9


@pytest.mark.parametrize("source", ["Samples", "Counting"])
def test_it_resumes_exactly(source, play):
    straight = play(source, "max_steps=8", folder="straight")
    with stop_at_step(3):
        assert play(source, "max_steps=8", folder="stopped").code == 143
    assert "batch_source.pt" in json.loads(Path("stopped/checkpoints/step-3/state.json").read_text())["files"]
    assert weights(play(source, "max_steps=8", folder="stopped")) == weights(straight)


def test_running_out_of_memory_does_not_ask_for_the_batch_again(play, monkeypatch):
    straight = play("Samples", "max_steps=3", folder="straight")
    forward = Trainer._forward

    def cramped(self, data, batch):
        if len(batch.tokens) > 20:
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, data, batch)

    monkeypatch.setattr(Trainer, "_forward", cramped)
    halved = play("Samples", "max_steps=3", folder="halved")
    assert "Out of memory" in halved.err
    assert halved.result["train_loss"] == pytest.approx(straight.result["train_loss"], abs=1e-4)


def test_values_of_the_wrong_length_are_refused(play):
    assert play("Broken", folder="run").refused("Broken.batch", "'reward'", "length 1")


@pytest.mark.parametrize("seed", range(20))
def test_targets_and_values_follow_their_tokens_into_micro_batches(seed):
    pick = random.Random(seed)
    lengths = [pick.randint(2, 12) for _ in range(pick.randint(1, 9))]
    sequences = [[100 * index + place for place in range(length)] for index, length in enumerate(lengths)]
    prompts = [pick.randint(0, length) for length in lengths]
    numbers = tuple(range(len(lengths)))
    whole = Batch.from_sequences(
        sequences, prompts, domains=numbers, origins=numbers, examples=tuple(index // 2 for index in numbers)
    )
    whole.token_values["own"], whole.document_values["own"] = whole.tokens.float(), torch.tensor(numbers)
    parts = list(cut_batch(whole, pick.randint(1, 40), shards=pick.randint(1, 2)))
    for part in parts:
        assert torch.equal(part.tokens[part.supervised] + 1, part.targets)
        assert torch.equal(part.token_values["own"].long(), part.tokens)
        firsts = [int(document[0]) // 100 for document in part.tokens.split(part.lengths)]
        assert part.document_values["own"].tolist() == firsts == list(part.origins)
        assert all(
            index ^ 1 in firsts or index ^ 1 == len(lengths) for index in firsts
        )  # pairs stay together
    wanted = [
        token
        for sequence, prompt in zip(sequences, prompts, strict=True)
        for token in sequence[prompt or 1 :]
    ]
    assert sorted(torch.cat([part.targets for part in parts]).tolist()) == wanted
