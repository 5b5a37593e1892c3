import copy
import os
import subprocess
import sys

import luminamoon
import pytest
import torch

from lmexp import LuminaV
from lmexp.checks import UserError
from lmexp.kernels.cpu import luminav as luminav_cpu
from lmexp.optim.roles import parameter_groups
from tests.kernel_checks import distance, trajectory
from tests.samples import ROOT, small_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("execution", ["fused", "eager"])
@pytest.mark.parametrize(("cautious", "bound"), [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize("buffer", [1, 2])
def test_agrees_with_the_authors_package(buffer, cautious, bound, execution, device):
    options = {"lr": 3e-3, "buffer": buffer, "cautious": cautious, "bound": bound}
    theirs = trajectory(lambda params: luminamoon.LuminaV(params, **options))
    ours = trajectory(lambda params: LuminaV(params, execution=execution, **options), device=device)
    assert distance(ours, theirs) < 1e-5


@pytest.mark.parametrize("execution", ["fused", "eager"])
def test_non_finite_gradients_count_as_zero(execution):
    clean, dirty = (
        trajectory(lambda p: LuminaV(p, execution=execution), steps=5, dirty=d) for d in (False, True)
    )
    assert torch.equal(clean, dirty)


def test_parts_and_threads_change_nothing(monkeypatch):
    whole = trajectory(LuminaV, steps=5, dtype=torch.bfloat16)
    monkeypatch.setattr(luminav_cpu, "PART", 256)
    assert torch.equal(trajectory(LuminaV, steps=5, dtype=torch.bfloat16), whole)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "execution"), [(torch.bfloat16, "fused"), (torch.bfloat16, "eager"), (torch.float16, "auto")]
)
def test_small_updates_are_not_rounded_away(dtype, execution, device):
    moved = {}
    for each in (torch.float32, dtype):
        param = torch.nn.Parameter(torch.ones(20000, dtype=each, device=device))
        optimizer = LuminaV([param], lr=1e-4, weight_decay=0, execution=execution)
        for _ in range(30):  # a step is a fifth of the gap between fp16 numbers, and a fortieth in bf16
            param.grad = torch.ones_like(param)
            optimizer.step()
        moved[each] = 1 - param.double().mean().item()
    assert moved[dtype] == pytest.approx(moved[torch.float32], rel=0.03)


def test_fused_and_eager_round_with_the_same_noise():
    fused, eager = (
        trajectory(lambda p, e=e: LuminaV(p, execution=e), 3, dtype=torch.bfloat16)
        for e in ("fused", "eager")
    )
    assert (fused == eager).float().mean() > 0.995
    other = trajectory(lambda p: LuminaV(p, seed=1), 3, dtype=torch.bfloat16)
    assert (fused == other).float().mean() < 0.9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dict_continues_exactly(dtype):
    def advance(param, optimizer, steps):
        for step in steps:
            param.grad = torch.randn(300, generator=torch.Generator().manual_seed(step)).to(dtype)
            optimizer.step()

    param = torch.nn.Parameter(torch.randn(300).to(dtype))
    optimizer = LuminaV([param], seed=5)
    advance(param, optimizer, range(4))
    twin = copy.deepcopy(param)
    restored = LuminaV([twin], lr=1.0, seed=9)
    restored.load_state_dict(optimizer.state_dict())
    advance(param, optimizer, range(4, 8))
    advance(twin, restored, range(4, 8))
    assert torch.equal(param, twin)


def test_groups_schedulers_closures_and_loss_scaling():
    moving, frozen, unused = (torch.nn.Parameter(torch.ones(4)) for _ in range(3))
    optimizer = LuminaV([{"params": [moving, unused]}, {"params": [frozen], "lr": 0.0}], lr=1e-2, buffer=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    scaler, seen = torch.amp.GradScaler("cpu"), []
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(factor * (moving + frozen).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(moving[0].item())
    scheduler.step()
    assert optimizer.step(lambda: 7) == 7
    assert seen[0] == 1 and seen[1] < 1 and moving[0] == seen[1]
    assert frozen[0] == unused[0] == 1
    assert "exp_avg_sq" not in optimizer.state[moving]


def test_strided_parameters_take_the_eager_step_unless_fused_is_demanded():
    param = torch.nn.Parameter(torch.ones(3, 5).T)
    param.grad = torch.ones_like(param)
    LuminaV([param]).step()
    assert (param < 1).all()
    with pytest.raises(UserError, match="execution=auto"):
        LuminaV([param], execution="fused").step()


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (1, 0.9)}, {"buffer": 3}, {"tau": 0}, {"execution": "x"}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LuminaV([torch.nn.Parameter(torch.ones(1))], **options)


def test_norms_and_biases_do_not_decay():
    model = small_model("xonelm")
    plain = {
        id(param)
        for group in parameter_groups(model)
        if group.get("weight_decay") == 0
        for param in group["params"]
    }
    for name, param in model.named_parameters():
        assert (id(param) in plain) == ("norm" in name or name.endswith("bias")), name


INTERPRETED = """
import torch
from lmexp.optim import luminav
from lmexp.kernels.cuda import luminav as luminav_cuda
from tests.kernel_checks import distance, trajectory

for dtype, buffer in [(torch.float32, 1), (torch.float32, 2), (torch.float16, 2), (torch.bfloat16, 2)]:
    moved = []
    for kernel in (luminav.eager_updates, luminav_cuda.fused_updates):
        luminav._choose_kernel = lambda *_: kernel
        moved.append(trajectory(lambda p: luminav.LuminaV(p, buffer=buffer, seed=0), 8, dtype=dtype, dirty=True))
    assert distance(*moved) < 1e-5 if dtype == torch.float32 else (moved[0] == moved[1]).float().mean() > 0.98

from lmexp.kernels.cuda.softmax import cross_entropy_
from tests.kernel_checks import check_kernel

check_kernel(cross_entropy_)
"""
COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from lmexp.kernels.cuda.luminav import _update
from lmexp.kernels.cuda.softmax import _row

for capability, weights in [(75, "*fp32"), (80, "*bf16"), (90, "*fp16")]:
    flags = dict(TWO_BUFFERS=True, CAUTIOUS=True, BOUND=True, ROUND=weights != "*fp32", SIZE=2048)
    types = dict.fromkeys(_update.arg_names, "fp32") | dict.fromkeys(flags, "constexpr")
    types |= dict(like=weights, blocks="*i64", tensors="*i64", scalars="*fp32", agreeing="*i64")
    sizes = dict(IDS=49152, SIZE=4096)
    loss_types = dict.fromkeys(_row.arg_names, "fp32") | dict.fromkeys(sizes, "constexpr")
    loss_types |= dict(logits="*fp32", targets="*i64", losses="*fp32", logsumexps="*fp32")
    for kernel in (_update, types, flags), (_row, loss_types, sizes):
        source = triton.compiler.ASTSource(*kernel)
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "interpret"), [(INTERPRETED, "1"), (COMPILED, "0")], ids=["runs", "compiles"]
)
def test_cuda_kernels_without_a_gpu(program, interpret):
    pytest.importorskip("triton")
    subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": interpret},
        check=True,
    )
