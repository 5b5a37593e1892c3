import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lmexp import InferenceEngine, Int4Linear, LanguageModel, quantize_model
from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.models.quantized import quantized_layers
from lmexp.quant import quantizer
from lmexp.quant.calibration import batches_of
from lmexp.quant.fidelity import compare
from lmexp.quant.scheme import NEED_DATA, TYPES, Scheme
from tests.samples import small_model

IDS = torch.randint(320, (32, 40), generator=torch.Generator().manual_seed(0))
CALIBRATION, UNSEEN = IDS[:24], IDS[24:]


def model_with_outliers(name):
    """A few channels are far larger than the rest, as in trained models."""
    model = small_model(name, 320, dim=64, **({"num_kv_heads": 4} if name == "llama" else {}))
    with torch.no_grad():
        for block in model.blocks:
            for norm in block.attention_norm, block.mlp_norm:
                norm.weight.mul_(0.2)[:3].mul_(20)
    return model


@torch.no_grad()
def distance(model, source):
    return ((model(UNSEEN).logits - source(UNSEEN).logits).norm() / source(UNSEEN).logits.norm()).item()


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_each_method_is_closer_than_its_plain_form_and_the_source_is_untouched(name):
    source = model_with_outliers(name).train()
    state = copy.deepcopy(source.state_dict())
    plain = {
        each: distance(quantize_model(source, each), source) for each in ("int4_rtn", "int8_dynamic", "fp8")
    }
    found = {
        each: distance(quantize_model(source, each, calibration_data=CALIBRATION), source) for each in TYPES
    }
    assert max(found["int4_gptq"], found["int4_awq"]) < found["int4_rtn"] < 0.9 * plain["int4_rtn"]
    assert found["int8_dynamic"] < 0.8 * plain["int8_dynamic"]
    assert 0 < found["int8_static"] < found["fp8"] == plain["fp8"] < plain["int4_rtn"] / 2
    assert all(torch.equal(each, state[key]) for key, each in source.state_dict().items())
    assert source.blocks[0].training and all(param.requires_grad for param in source.parameters())


def test_a_block_is_calibrated_on_the_quantized_blocks_before_it(monkeypatch):
    hessians, solve = [], quantizer.gptq
    monkeypatch.setattr(quantizer, "gptq", lambda w, h, grid: hessians.append(h) or solve(w, h, grid))
    model, inputs = quantize_model(model_with_outliers("llama"), calibration_data=CALIBRATION), []
    model.blocks[1].attention.q_proj.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    model(CALIBRATION)
    assert len(hessians) == 8  # q, k and v share theirs, as do gate and up
    torch.testing.assert_close(hessians[4], inputs[0].T @ inputs[0], rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_short_documents_are_used(name, monkeypatch):
    counts, observe = [], quantizer.observe

    def counting(*arguments):
        found = observe(*arguments)
        counts.extend(each.tokens for each in found)
        return found

    monkeypatch.setattr(quantizer, "observe", counting)
    quantize_model(
        model_with_outliers(name), "int4_awq", calibration_data=[[1], [2, 3], [], list(range(300))]
    )
    assert set(counts) == {303}


def test_too_little_data_is_said_and_no_method_falls_back(capsys):
    source = model_with_outliers("llama")
    model = quantize_model(source, "int4_gptq", calibration_data=[1, 2, 3])
    assert "3 calibration tokens are too few" in capsys.readouterr().err
    rounded = quantize_model(source, "int4_rtn", calibration_data=[1, 2, 3])
    assert not torch.equal(model(UNSEEN).logits, rounded(UNSEEN).logits)
    for name in set(NEED_DATA) - {"int4_distill"}:  # which writes its own
        with pytest.raises(UserError, match=f"{name} needs calibration data"):
            quantize_model(source, name)


def test_calibration_data_comes_in_many_shapes():
    model, rows = small_model("llama", max_positions=8), torch.arange(12).view(2, 6)
    for data in rows, rows.numpy(), rows.tolist(), list(rows), [rows[:1], rows[1:]], iter(rows):
        [batch] = batches_of(data, model, 100)
        assert batch.lengths == (6, 6) and batch.tokens.tolist() == list(range(12))
    assert [batch.lengths for batch in batches_of(torch.arange(20), model, 12)] == [(8,), (8, 4)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"quant_type": "int3"}, "Choose from: int4_gptq"),
        ({"group_size": 48}, "32, 64, 128, 256"),
        ({"compute_dtype": "fp64"}, "quant.compute_dtype"),
        ({"skip": ["nothing"]}, "no layer matches 'nothing'"),
        ({"skip": "blocks"}, "No layer of this model"),
        ({"calibration_data": []}, "empty"),
        ({"calibration_data": ["some text"]}, "token ids, not str"),
        ({"calibration_data": torch.ones(2, 3)}, "token ids, not float"),
        ({"calibration_data": [[1, 320]]}, "outside 0…319"),
    ],
    ids=str,
)
def test_bad_requests_are_refused(arguments, words):
    with pytest.raises(UserError, match=words):
        quantize_model(model_with_outliers("llama"), **arguments)


def test_a_broken_or_quantized_model_is_refused():
    model = model_with_outliers("llama")
    with pytest.raises(UserError, match="quantized already"):
        quantize_model(quantize_model(model))
    model.blocks[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match=r"blocks.1.mlp.up_proj.weight holds values that are not finite"):
        quantize_model(model)


def test_which_layers_stay_float():
    model = small_model("llama", 320, dim=192, num_heads=6, num_kv_heads=1, mlp_dim=100, num_layers=11)
    plan = Scheme("int4_rtn", skip=["layers.1.self_attn", "up_*"]).plan(model)
    assert plan.grids["blocks.10.attention.q_proj"].group_size == 64
    assert (
        plan.left_float["blocks.1.attention.q_proj"]
        == plan.left_float["blocks.0.mlp.up_proj"]
        == "in quant.skip"
    )
    assert plan.left_float["blocks.0.attention.k_proj"] == "under 64 outputs"
    assert plan.left_float["blocks.0.mlp.down_proj"] == "no group divides its width, 100"
    assert "embedding" in Scheme("fp8", embeddings=True, skip="lm_head").plan(model).left_float

    layers = quantized_layers(quantize_model(small_model("xonelm", dim=64, kv_latent_dim=64)))
    assert {name.split(".")[-1] for name in layers} == {
        "q_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
    }
    assert all(isinstance(layer, Int4Linear) for layer in layers.values())


@pytest.mark.parametrize("name", ["llama", "xonelm"])
@pytest.mark.parametrize("quant_type", ["int4_gptq", "int8_static", "fp8"])
def test_the_engine_decodes_what_a_full_pass_predicts(name, quant_type, tokenizer):
    options = {"calibration_data": CALIBRATION, "embeddings": True, "compute_dtype": "fp32"}
    model = quantize_model(model_with_outliers(name), quant_type, **options)
    cache, ids = model.new_cache(40), UNSEEN[0]
    hidden = torch.cat(
        [model.hidden_states(Batch(part, (len(part),)), [cache]) for part in ids.split([20] + [1] * 20)]
    )
    assert (model.head(hidden) - model(ids[None]).logits[0]).abs().amax(1).median() < 1e-3
    assert InferenceEngine(model, tokenizer).generate("The cat", 5, temperature=0)
    assert model(UNSEEN, labels=UNSEEN).loss.isfinite()


def test_a_bf16_model_stays_bf16():
    source = model_with_outliers("llama")
    model = quantize_model(
        copy.deepcopy(source).bfloat16(), "int4_awq", calibration_data=CALIBRATION, embeddings=True
    )
    assert model(UNSEEN).logits.dtype == torch.bfloat16 and distance(model, source) < 0.5


class Residual(LanguageModel):
    """A user's own architecture, whose blocks do not feed each other directly."""

    def __init__(self, vocab_size=320):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 64), nn.Linear(64, vocab_size, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2))

    def hidden_states(self, batch, cache=None):
        x = self.embedding(batch.tokens)
        for block in self.blocks:
            x = x + block(x)
        return x


def test_a_users_own_model_takes_every_type_that_needs_no_folds():
    source = Residual()
    assert 0 < distance(quantize_model(source, calibration_data=CALIBRATION), source) < 0.05
    with pytest.raises(UserError, match="where to fold scales in a Sequential"):
        quantize_model(source, "int4_awq", calibration_data=CALIBRATION)


@torch.no_grad()
def test_the_reported_measures_are_their_definitions():
    source = model_with_outliers("llama")
    job = quantizer.Quantizer(source, Scheme("int4_rtn"), [], held_out=[Batch.from_rows(UNSEEN)])
    model = job.run()
    found = compare(source, model, [Batch.from_rows(part, part) for part in UNSEEN.split([3, 5])])
    before, after = (each(UNSEEN).logits[:, :-1].flatten(0, 1).log_softmax(1) for each in (source, model))
    perplexities = [F.nll_loss(each, UNSEEN[:, 1:].flatten()).exp() for each in (before, after)]
    kl = F.kl_div(after, before, log_target=True, reduction="batchmean")
    agreement = (before.argmax(1) == after.argmax(1)).float().mean()
    assert found == pytest.approx([*map(float, (*perplexities, kl, agreement)), 8 * 39], rel=1e-4)

    x = source.blocks[0].attention_norm(source.embedding(UNSEEN))
    exact, rounded = (each.blocks[0].attention.q_proj(x) for each in (source, model))
    assert job.layer_errors["blocks.0.attention.q_proj"] == pytest.approx(
        float((rounded - exact).norm() / exact.norm()), rel=1e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("quant_type", TYPES)
@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_a_gpu_quantizes_as_well_as_a_cpu(name, quant_type):
    source = model_with_outliers(name)
    on_cpu = distance(
        quantize_model(source, quant_type, calibration_data=CALIBRATION, embeddings=True), source
    )
    model = quantize_model(
        copy.deepcopy(source).cuda(), quant_type, calibration_data=CALIBRATION, embeddings=True
    )
    assert model(UNSEEN.cuda()).logits.isfinite().all()
    assert distance(model.cpu(), source) == pytest.approx(on_cpu, rel=0.2)
