import pytest
import torch
from torch import nn

from lmexp.models.folds import Fold
from lmexp.models.grids import Int4Grid
from lmexp.quant.calibration import InputStatistics
from lmexp.quant.scaling import awq_scales, smoothing_scales
from tests.samples import small_model

PLAIN = Fold(nn.Identity(), (), torch.arange(64))


def statistics(x):
    inputs = InputStatistics(x.shape[1], x.device, with_hessian=True)
    for part in x.chunk(3):
        inputs.add(part)
    return inputs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"num_kv_heads": 4}),
        ("llama", {"num_kv_heads": 2, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_kv_heads": 1, "family": "qwen2"}),
        ("llama", {"num_kv_heads": 2, "family": "qwen3", "head_dim": 16}),
        ("xonelm", {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_folding_leaves_the_logits_alone_also_under_grouped_queries(name, options):
    model, ids = small_model(name, **options), torch.randint(64, (2, 30))
    before = model(ids).logits
    for fold in (fold for block in model.blocks for fold in model.architecture.folds(block)):
        old = fold.readers[0].weight.clone()
        scales = fold.shared(torch.randn(len(fold.rows)).exp(), "mean")
        fold.apply(scales)
        assert scales.std() > 0.1 and torch.equal(fold.readers[0].weight, old * scales)
    torch.testing.assert_close(model(ids).logits, before, atol=1e-4, rtol=1e-4)


def test_awq_takes_the_exponent_with_the_least_error_on_the_tokens_themselves():
    weight, x, grid = torch.randn(96, 64), torch.randn(500, 64) * torch.randn(64).exp(), Int4Grid(32)

    def error(scales):
        return ((x / scales) @ grid.nearest(weight * scales).dequantize().T - x @ weight.T).norm().item()

    errors = [error(x.abs().mean(0) ** (step / 10)) for step in range(11)]
    found = error(awq_scales(weight, statistics(x), PLAIN, grid))
    assert found == pytest.approx(min(errors), rel=0.02) and found < 0.9 * errors[0]


def test_smoothing_at_half_strength_gives_inputs_and_weights_the_same_peaks():
    weight, x = torch.randn(96, 64), torch.randn(500, 64) * torch.randn(64).exp()
    scales = smoothing_scales(weight, statistics(x), PLAIN, strength=0.5)
    ratio = (x / scales).abs().amax(0) / (weight * scales).abs().amax(0)
    torch.testing.assert_close(ratio, ratio.mean().expand(64), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dead", [5, 64])
def test_dead_channels_get_moderate_scales(dead):
    weight, x = torch.randn(96, 64), torch.randn(100, 64)
    x[:, :dead] = weight[:, -3:] = 0
    for scales in (
        awq_scales(weight, statistics(x), PLAIN, Int4Grid(32)),
        smoothing_scales(weight, statistics(x), PLAIN, 0.8),
    ):
        assert scales.log10().abs().max() <= 4


def test_statistics_follow_a_fold():
    x, scales = torch.randn(300, 800), torch.rand(800) + 0.5
    inputs, scaled = statistics(x), x / scales
    inputs.divide(scales)
    torch.testing.assert_close(inputs.hessian(), scaled.T @ scaled, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(inputs.square, scaled.square().sum(0))
    torch.testing.assert_close(inputs.magnitude, scaled.abs().sum(0))
    torch.testing.assert_close(inputs.peak, scaled.abs().amax(0))
