import os
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

from lmexp import Int4Linear
from lmexp.checks import UserError
from lmexp.kernels import packed
from lmexp.models import quantized
from lmexp.models.grids import Fp8Grid, Int4Grid, Int8Grid
from lmexp.models.quantized import QuantizedEmbedding, build_layer
from tests.samples import ROOT

KINDS = {
    "int4": (Int4Grid(32), {}),
    "int4 asymmetric": (Int4Grid(64, symmetric=False), {}),
    "int4 double": (Int4Grid(32, double_quant=True), {}),
    "int8 weights": (Int8Grid(), {}),
    "int8 dynamic": (Int8Grid(), {"dynamic": True}),
    "int8 static": (Int8Grid(), {"input_scale": torch.tensor(0.02)}),
    "fp8": (Fp8Grid(), {}),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make(kind, rows=200, compute_dtype=None):
    """A layer, and the function that it should compute, in float64."""
    grid, options = KINDS[kind]
    weight, bias = grid.nearest(torch.randn(rows, 128)), torch.randn(rows)

    def expected(x):
        step = x.abs().amax(-1, keepdim=True) / 127.5 if "dynamic" in options else options.get("input_scale")
        x = x if step is None else (x / step).round().clamp(-128, 127) * step
        return x.double() @ weight.dequantize().double().T + bias

    return build_layer(weight, bias, compute_dtype, **options), weight, expected


def error(found, expected):
    return ((found.cpu() - expected).norm() / expected.norm()).item()


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(packed, "int4_layout", lambda device: packed.Nibbles())
    monkeypatch.setattr(packed, "int8_matmul", lambda weight: None)
    monkeypatch.setattr(packed, "has_int8_weight_kernel", lambda weight: False)
    monkeypatch.setitem(quantized.SLICE_WEIGHTS, "cpu", 64 * 128)  # several slices


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_kernels_compute_the_stored_grid(kind, device):
    layer, _, expected = make(kind)
    layer.to(device)
    old_gpu = device != "cpu" and torch.cuda.get_device_capability() < (8, 0)
    assert old_gpu or (device != "cpu" and "int4" not in kind) or layer.has_kernel == (kind != "fp8")
    for tokens in 1, 5, 16, 17, 64, 65, 300:
        x = torch.randn(tokens, 128)
        assert error(layer(x.to(device)), expected(x)) < 5e-3  # bf16 rounds at 4e-3
    assert device != "cpu" or error(layer(x), expected(x)) < 1e-6  # many tokens stay in fp32


@pytest.mark.parametrize("kind", KINDS)
def test_the_portable_path_gives_the_same_numbers(kind, no_kernels):
    layer, _, expected = make(kind)
    assert not layer.has_kernel
    for shape in (1, 128), (2, 50, 128):
        x = torch.randn(shape)
        assert error(layer(x), expected(x)) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_fp32_compute_is_exact_for_one_token_too(kind):
    layer, _, expected = make(kind, compute_dtype=torch.float32)
    x = torch.randn(1, 128)
    assert error(layer(x), expected(x)) < 1e-6


def test_full_range_int8_does_not_saturate():
    layer = build_layer(Int8Grid().nearest(torch.ones(64, 512)), None, None, dynamic=True)
    for tokens in 1, 64:
        torch.testing.assert_close(
            layer(torch.ones(tokens, 512)), torch.full((tokens, 64), 512.0), rtol=0.01, atol=0
        )


def test_a_token_of_zeros_gives_the_bias():
    layer, _, _ = make("int8 dynamic")
    assert torch.equal(layer(torch.zeros(1, 128))[0], layer.bias)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_gives_back_its_weight_and_any_rows_of_it(kind, device, monkeypatch):
    monkeypatch.setitem(quantized.SLICE_WEIGHTS, "cpu", 64 * 128)
    layer, weight, expected = make(kind, rows=523)
    table, ids = QuantizedEmbedding(layer, torch.empty(0)).to(device), torch.randperm(523).view(1, -1)
    assert torch.equal(layer.unpack().dequantize().cpu(), weight.dequantize())
    assert torch.equal(table(ids.to(device)).cpu(), weight.dequantize()[ids])
    x = torch.randn(70, 128)
    assert error(layer.cpu()(x), expected(x)) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_casting_keeps_the_grid_and_no_float_copy_is_held(kind):
    layer, weight, _ = make(kind, rows=256)
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        assert layer.to(dtype)(torch.randn(3, 128, dtype=dtype)).dtype == dtype
        assert torch.equal(layer.unpack().dequantize(), weight.dequantize())
    held = [*layer.buffers(), *(each for each in vars(layer).values() if isinstance(each, torch.Tensor))]
    assert sum(each.nbytes for each in held) <= 256 * 128 * (0.63 if "int4" in kind else 1.04)


def test_from_float():
    source, x = nn.Linear(576, 70), torch.randn(2, 3, 576)
    layer = Int4Linear.from_float(source)
    assert layer.grid.group_size == 64 and 0.02 < error(layer(x), source(x)) < 0.08
    with pytest.raises(UserError, match="width that 32 divides"):
        Int4Linear.from_float(nn.Linear(50, 64))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_older_processors_compute_the_same_grid(capability):
    """torch packs int4 otherwise there, and oneDNN's int8 sums saturate."""
    limits = {"ATEN_CPU_CAPABILITY": capability, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-m", "not slow"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | limits, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
