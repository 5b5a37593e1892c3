import copy
from pathlib import Path

import pytest
import torch

from lmexp import Muon, load_model
from lmexp.optim.muon import orthogonalize
from lmexp.optim.roles import build_optimizer, parameter_roles
from lmexp.runtime.hardware import Hardware
from lmexp.training.objectives.base import NextToken
from lmexp.training.settings import Settings
from lmexp.training.state import load_state, save_state
from lmexp.training.trainer import Trainer
from tests.other_architectures import checkpoint
from tests.samples import small_model
from tests.trainers import Fixed

SHAPES = [(32, 32), (48, 16), (16, 48), (48, 16), (8, 64)]


def change_after_steps(params, optimizer, steps=5):
    before = [param.detach().clone() for param in params]
    random = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=random)
        optimizer.step()
    return [param.detach() - start for param, start in zip(params, before, strict=True)]


def test_matrices_follow_torchs_muon():
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    theirs = copy.deepcopy(ours)
    oracle = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    found = change_after_steps(ours, Muon(ours, lr=0.02, weight_decay=0.1))
    for change, expected in zip(found, change_after_steps(theirs, oracle), strict=True):
        assert (change - expected).norm() < 0.03 * expected.norm()  # torch iterates in bf16


def test_the_iteration_is_its_polynomial_on_the_singular_values():
    matrix = torch.randn(12, 40)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    found = orthogonalize(torch.stack([matrix, 100 * matrix, 0 * matrix]))
    expected = (left * values @ right).float()
    torch.testing.assert_close(found, torch.stack([expected, expected, 0 * expected]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_all_but_the_matrices_follow_adamw(name):
    model = small_model(name, **({"tie_embeddings": False} if name == "llama" else {}))
    twin, roles = copy.deepcopy(model), list(parameter_roles(model).values())
    groups = [
        {"params": [param], "weight_decay": 0.0 if role == "vector" else 0.1}
        for param, role in zip(twin.parameters(), roles, strict=True)
    ]
    found = change_after_steps(list(model.parameters()), build_optimizer(Muon, model))
    expected = change_after_steps(list(twin.parameters()), torch.optim.AdamW(groups, betas=(0.9, 0.95)))
    assert {"embedding", "vector", "matrix"} <= set(roles) and (name != "llama" or "head" in roles)
    for role, change, adamw in zip(roles, found, expected, strict=True):
        assert torch.allclose(change, adamw, atol=1e-6) == (role != "matrix" or change.ndim != 2), role


def test_torchs_muon_as_a_plugin_trains_as_ours_does(script, quick, tmp_path):
    (tmp_path / "own/optimizer").mkdir(parents=True)
    (tmp_path / "own/optimizer/torch_muon.yaml").write_text(
        "{_target_: torch.optim.Muon, _partial_: true, lr: '${lr}', adjust_lr_fn: match_rms_adamw}"
    )
    job = [*quick, "max_steps=10", "eval_interval=10", "lr=0.01"]
    theirs = script("train", *job, "optimizer=torch_muon", "--config-dir=own")
    ours = script("train", *job, "optimizer=muon")
    assert theirs.result["val_loss"] == pytest.approx(ours.result["val_loss"], abs=5e-3)
    assert abs(ours.result["val_loss"] - script("train", *job).result["val_loss"]) > 0.02


@pytest.mark.parametrize("shape", [(3, 16, 48), (4, 48, 16), (2, 8, 8), (64, 6, 5)])
def test_stacked_matrices_move_as_they_would_apart(shape):
    stacks = [torch.nn.Parameter(torch.randn(shape)), torch.nn.Parameter(torch.randn(shape).mT.contiguous())]
    apart = [torch.nn.Parameter(matrix.detach().clone()) for stack in stacks for matrix in stack]
    optimizers = Muon(stacks, lr=0.02), Muon(apart, lr=0.02)
    for _ in range(3):
        for stack in stacks:
            stack.grad = torch.randn_like(stack) * torch.rand(len(stack), 1, 1)
        for matrix, grad in zip(apart, [*stacks[0].grad, *stacks[1].grad], strict=True):
            matrix.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([*stacks[0], *stacks[1]], apart)


def test_a_convolution_is_no_stack_of_matrices():
    conv = torch.nn.Conv1d(8, 8, 4, bias=False)
    twin = copy.deepcopy(conv)
    found = change_after_steps([conv.weight], build_optimizer(Muon, conv))
    adamw = torch.optim.AdamW([twin.weight], betas=(0.9, 0.95), weight_decay=0.1)
    torch.testing.assert_close(found, change_after_steps([twin.weight], adamw))


def test_a_checkpoint_whose_stacks_had_adamw_continues_with_it(tokenizer):
    checkpoint("qwen3_moe", tokenizer)
    source = Fixed()

    def trainer_of(is_stack):
        model = load_model("theirs")
        for param in model.parameters():
            param.is_stack = is_stack  # False gives the optimizer of 0.2.0
        return Trainer(model, Muon, NextToken(0.0), source, Settings(compile=False), Hardware("cpu"))

    earlier, continued = trainer_of(False), trainer_of(True)
    earlier.step(1, 0.01)
    save_state(earlier, Path("state"))
    load_state(continued, Path("state"))
    for trainer in earlier, continued:
        trainer.step(2, 0.01)
    torch.testing.assert_close(continued.model.state_dict(), earlier.model.state_dict())
