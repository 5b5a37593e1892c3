import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from lmexp.kernels.packed import pack_nibbles, unpack_nibbles
from lmexp.models.grids import Fp8Grid, Int4Grid, Int8Grid, QuantizedWeight

INT4_GRIDS = [Int4Grid(32, symmetric, double) for symmetric in (True, False) for double in (False, True)]
GRIDS = [*INT4_GRIDS, Int8Grid(), Fp8Grid()]


@pytest.mark.parametrize("seed", range(20))
def test_packing_round_trips_and_is_that_of_compressed_tensors(seed):
    torch.manual_seed(seed)
    rows, words = torch.randint(1, 40, (2,)).tolist()
    values = torch.randint(-8, 8, (rows, 8 * words), dtype=torch.int8)
    packed = pack_nibbles(values)
    assert torch.equal(unpack_nibbles(packed), values)
    assert torch.equal(packed.view(torch.int32), pack_to_int32(values, 4))


@pytest.mark.parametrize("grid", INT4_GRIDS, ids=str)
def test_int4_takes_the_nearest_of_its_sixteen_values(grid):
    weight = torch.randn(16, 64)
    rounded = grid.nearest(weight)
    zeros = 0 if grid.symmetric else rounded.zeros.repeat_interleave(32, 1)[..., None]
    levels = (torch.arange(-8, 8) - zeros) * rounded.scales.repeat_interleave(32, 1)[..., None]
    least = (levels - weight[..., None]).abs().amin(2)
    torch.testing.assert_close((rounded.dequantize() - weight).abs(), least)
    assert least.square().mean().sqrt() < 0.1  # a range of about ±2.4 in 15 steps gives 0.09


def test_zero_points_serve_groups_that_lie_off_centre():
    weight = torch.rand(16, 64)
    symmetric, shifted = (
        (Int4Grid(32, each).nearest(weight).dequantize() - weight).norm() for each in (True, False)
    )
    assert shifted < 0.6 * symmetric


@pytest.mark.parametrize("grid", INT4_GRIDS, ids=str)
def test_clipping_never_raises_a_groups_weighted_error(grid):
    weight, importance = torch.randn(3000, 64), torch.rand(64) ** 4
    plain, clipped = (
        ((grid.nearest(weight, each).dequantize() - weight) ** 2 * importance).view(-1, 32).sum(1)
        for each in (None, importance)
    )
    assert (clipped <= plain * 1.0001).all() and clipped.sum() < 0.9 * plain.sum()


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_scales_are_exact_in_both_16_bit_types(grid):
    rounded = grid.nearest(torch.randn(64, 64) * torch.logspace(-9, 2, 64)[:, None])
    offsets = rounded.scales * (1 if rounded.zeros is None else rounded.zeros)
    for dtype in torch.float16, torch.bfloat16:
        assert torch.equal(rounded.scales.to(dtype).float(), rounded.scales)
        assert torch.equal(offsets.to(dtype).float(), offsets)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_a_group_of_zeros_gives_zeros(grid):
    weight = torch.randn(4, 64)
    weight[1] = weight[2, :32] = 0
    assert torch.equal(grid.nearest(weight).dequantize()[weight == 0], torch.zeros(96))
    assert not grid.nearest(torch.zeros(4, 64)).dequantize().any()


def test_fp8_does_not_overflow():
    weight = torch.randn(5, 64) * torch.tensor([1, 449, 1e5, 1e12, 1e30])[:, None]
    error = (Fp8Grid().nearest(weight).dequantize() - weight).abs().amax(1)
    assert (error <= weight.abs().amax(1) / 16).all()


def test_every_fp8_byte_decodes_as_in_torch():
    codes = torch.arange(-128, 128).to(torch.int8)
    codes = codes[~codes.view(torch.float8_e4m3fn).float().isnan()][None]
    decoded = QuantizedWeight(Fp8Grid(), codes, torch.ones(1, 1)).dequantize()
    assert torch.equal(decoded, codes.view(torch.float8_e4m3fn).float())


def test_int8_is_within_half_a_step():
    weight = torch.randn(32, 100)
    rounded = Int8Grid().nearest(weight)
    assert ((rounded.dequantize() - weight).abs() <= 0.5001 * rounded.scales).all()
    assert (rounded.values.abs().amax(1) >= 126).all()
