"""The settings of a block, against transformers, and the user's own parts, against ours."""

import json
import random
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from lmexp import (
    Batch,
    InferenceEngine,
    Llama,
    NanoChat,
    UserError,
    XoneLM,
    load_model,
    quantize_model,
    save_model,
)
from lmexp.inference.fast_steps.choose import choose_fast_step
from lmexp.kernels.matmul import Linear
from lmexp.models import loss
from lmexp.models.base import target_log_probs
from lmexp.models.formats.folder import saved_format
from lmexp.models.transforms import keep_layers
from lmexp.quant.gguf.export import check_gguf
from tests.checkpoints import SIZES, checkpoint, edit
from tests.parts import GatedAttention, OwnSwiGLU, Routed, TanhNorm
from tests.samples import small_model

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
YARN = {"rope_type": "yarn", "factor": 4}
# The model, its settings, and the architecture of transformers that has them.
WITH_AN_ORACLE = [
    ("llama", {"qk_norm": True}, "qwen3"),
    ("llama", {"qk_norm": False, "family": "qwen3"}, "llama"),
    ("llama", {"mlp": "geglu"}, "llama"),
    ("llama", {"mlp": "relu2"}, "arcee"),
    ("llama", {"mlp": "gelu", "mlp_bias": True}, "arcee"),
    ("llama", {"windows": [4, 4]}, "mistral"),
    ("llama", {"windows": [5, None], "num_layers": 3}, "ministral"),
    ("llama", {"windows": [None, 3], "qk_norm": True, "attention_bias": True}, "qwen3"),
    ("llama", {"rope_scaling": YARN, "max_positions": 64}, "llama"),
    ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}, "max_positions": 64}, "llama"),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "llama"),
    ("nanochat", {}, "nanochat"),
    (
        "nanochat",
        {"logit_softcap": 2, "rope_scaling": YARN, "norm_eps": 0.1, "max_positions": 64},
        "nanochat",
    ),
    ("nanochat", {"logit_softcap": None, "mlp": "gelu", "tie_embeddings": True}, "nanochat"),
]
CHOICES = {
    "qk_norm": [False, True],
    "mlp": ["swiglu", "geglu", "relu2", "gelu", Routed, ["relu2", OwnSwiGLU]],
    "attention": [None, None, GatedAttention],
    "norm": [None, None, "torch.nn.LayerNorm", TanhNorm],
    "logit_softcap": [None, 2.0],
    "windows": [None, [3], [4, None], [2, 7]],
    "rope_scaling": [None, YARN, {"rope_type": "llama3", "factor": 8}, {"rope_type": "linear", "factor": 2}],
}


@pytest.mark.parametrize(("name", "options", "oracle"), WITH_AN_ORACLE, ids=str)
def test_a_setting_is_that_of_transformers(name, options, oracle, tokenizer):
    model, x = small_model(name, 320, **options), torch.randint(320, (2, 40))
    save_model(model, tokenizer, "m")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained("m", output_loading_info=True)
    assert theirs.config.model_type == oracle and not any(report.values())
    assert "transformers' format" in saved_format(model)
    torch.testing.assert_close(model(x).logits, theirs(x).logits, **CLOSE)
    loaded = load_model("m")
    assert type(loaded) is type(model) and torch.equal(loaded(x).logits, model(x).logits)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_any_combination_has_the_same_logits_every_way(seed, tokenizer):
    pick, name = random.Random(seed), ("llama", "nanochat", "xonelm")[seed % 3]
    keys = ("mlp", "norm", "logit_softcap") if name == "xonelm" else CHOICES
    options = {key: pick.choice(CHOICES[key]) for key in keys if pick.random() < 0.7}
    model = small_model(name, 320, num_layers=3, **options)
    documents = [[pick.randrange(320) for _ in range(pick.randint(6, 30))] for _ in range(3)]
    alone = [model(torch.tensor([document])).logits[0] for document in documents]
    packed = model(Batch.from_documents(documents)).logits
    torch.testing.assert_close(packed, torch.cat(alone), **CLOSE)

    cache, step = model.new_cache(30), choose_fast_step(model)
    first, *later = (Batch.from_documents([ids.tolist()]) for ids in torch.tensor(documents[0]).split(4))
    cached = [model.head_logits(model.hidden_states(first, [cache]))]
    for batch in later:
        if step:
            cached.append(step(batch, [cache], list(range(len(batch.tokens)))))
        else:
            cached.append(model.head_logits(model.hidden_states(batch, [cache])))
    torch.testing.assert_close(torch.cat(cached), alone[0], **CLOSE)

    save_model(model, tokenizer, "m")
    assert torch.equal(load_model("m")(Batch.from_documents(documents)).logits, packed)
    if "transformers' format" in saved_format(model):
        theirs = transformers.AutoModelForCausalLM.from_pretrained("m")
        torch.testing.assert_close(theirs(torch.tensor(documents[:1])).logits[0], alone[0], **CLOSE)
    else:
        with pytest.raises(ValueError, match="does not recognize this architecture"):
            transformers.AutoConfig.from_pretrained("m")


def test_a_pattern_is_repeated_over_the_layers_and_follows_those_that_are_kept():
    model = small_model("llama", num_layers=5, windows=[8, None], mlp=["relu2", "gelu", "geglu"])
    assert model.windows == [8, None, 8, None, 8]
    cut = keep_layers(model, [3, 2], dropout=0.0)
    assert cut.windows == [None, 8] and [type(block.mlp).__name__ for block in cut.blocks] == [
        "ReLU2",
        "GeGLU",
    ]


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_the_soft_cap_is_fused_into_the_sliced_loss(name, monkeypatch):
    monkeypatch.setitem(loss.SLICE_LOGITS, "cpu", 64 * 16)
    monkeypatch.setattr(loss.ModuleHead, "project", None)
    model, x = small_model(name, logit_softcap=1.5), torch.randint(64, (3, 20))
    batch = Batch.from_rows(x, x)
    logits = 1.5 * torch.tanh(model.head(model.hidden_states(batch))[batch.supervised] / 1.5)
    expected = F.cross_entropy(logits, batch.targets) + 0.1 * logits.logsumexp(1).square().mean()
    out = model(x, labels=x)
    found = out.loss + 0.1 * out.z_loss
    torch.testing.assert_close(found, expected)
    params = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(found, params), torch.autograd.grad(expected, params))

    model.head.requires_grad_(False)
    hidden = model.hidden_states(batch)
    plain = -F.cross_entropy(model.head_logits(hidden[batch.supervised]), batch.targets, reduction="sum")
    fused = target_log_probs(model, hidden, batch).sum()
    torch.testing.assert_close(torch.autograd.grad(fused, hidden), torch.autograd.grad(plain, hidden))


@pytest.mark.parametrize("model_class", [Llama, XoneLM])
def test_an_own_swiglu_starts_with_our_weights_and_uses_our_matmuls(model_class):
    models = []
    for mlp in None, OwnSwiGLU:
        torch.manual_seed(0)
        models.append(model_class(64, 32, 2, 4, mlp=mlp))
    assert all(map(torch.equal, models[0].parameters(), models[1].parameters()))
    assert {type(layer) for layer in models[1].blocks[1].mlp.children()} == {Linear}


def test_a_part_has_the_last_word_on_its_weights():
    class Silent(OwnSwiGLU):
        def reset_parameters(self):
            nn.init.zeros_(self.w2.weight)

    mlp = Llama(64, 32, 1, 4, mlp=Silent).blocks[0].mlp
    assert not mlp.w2.weight.any() and mlp.w1.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_the_cpu_step_takes_the_parts_that_it_knows_and_no_others():
    assert choose_fast_step(small_model("llama", qk_norm=True, logit_softcap=2, windows=[3, None]))
    assert choose_fast_step(small_model("nanochat", mlp="swiglu"))
    for options in {"mlp": ["swiglu", "geglu"]}, {"attention": GatedAttention}, {"norm": TanhNorm}:
        assert choose_fast_step(small_model("llama", **options)) is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"mlp": "relu2"}),
        ("llama", {"mlp": "geglu", "attention": GatedAttention, "norm": "torch.nn.LayerNorm"}),
        ("xonelm", {"mlp": Routed}),
        ("nanochat", {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_folds_change_nothing_and_a_quantized_model_is_saved_and_decoded(name, options, tokenizer):
    model, x = small_model(name, 320, dim=64, **options), torch.randint(320, (8, 40))
    expected = model(x).logits
    quantized = quantize_model(model, "int8_dynamic", calibration_data=x, embeddings=True)
    assert F.cosine_similarity(quantized(x).logits, expected, dim=-1).median() > 0.98
    save_model(quantized, tokenizer, "m")
    loaded = load_model("m")
    torch.testing.assert_close(loaded(x).logits, quantized(x).logits)
    first = int(loaded(torch.tensor([tokenizer.encode("The")])).logits[0, -1].argmax())
    assert InferenceEngine(loaded, tokenizer).generate("The", 1, temperature=0) == tokenizer.decode([first])

    for fold in model.architecture.folds(model.blocks[0]):
        fold.apply(fold.shared(0.5 + torch.rand(len(fold.rows)), "mean"))
    torch.testing.assert_close(model(x).logits, expected, atol=1e-3, rtol=1e-3)


def test_gguf_takes_only_what_llama_cpp_computes(tokenizer):
    check_gguf(small_model("llama", 320, qk_norm=True), tokenizer, {})
    for options in {"mlp": "geglu"}, {"mlp": "relu2"}, {"logit_softcap": 5}, {"norm": TanhNorm}:
        with pytest.raises(UserError, match="no such architecture"):
            check_gguf(small_model("llama", 320, **options), tokenizer, {})


def test_loading_imports_nothing(tokenizer):
    save_model(small_model("llama", 320, mlp=OwnSwiGLU), tokenizer, "m")
    Path("my_trap.py").write_text("raise SystemExit")
    sys.path.append(str(Path.cwd()))
    for name, message in ("my_trap.Experts", r"plugins=\[my_trap\]"), ("os.system", "no subclass"):
        edit("m/config.json", mlp=name)
        with pytest.raises(UserError, match=message):
            load_model("m")


class Pair(OwnSwiGLU):
    def forward(self, x):
        return super().forward(x), 0


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.mlp=relu", ["model.mlp=relu", "relu2"]),
        ("model.mlp=absent.Experts", ["model.mlp", "absent", "PYTHONPATH"]),
        ("model.mlp=tests.parts.Absent", ["model.mlp", "class's name"]),
        ("model.mlp=tests.parts.TanhNorm", ["model.mlp", "TanhNorm(32, 96)"]),
        (f"model.mlp={__name__}.Pair", ["model.mlp", "add_loss"]),
        ("model.attention=tests.parts.Routed", ["model.attention", "lmexp.Attention"]),
        ("model.windows=[0]", ["model.windows"]),
        ("model.logit_softcap=-1", ["model.logit_softcap"]),
        ("model.rope_scaling={factor: 2}", ["rope_scaling", "rope_type"]),
        ("model.rope_scaling={rope_type: linear}", ["rope_scaling", "factor"]),
        ("model.rope_scaling={rope_type: yarn, factor: big}", ["rope_scaling", "factor=big"]),
    ],
)
def test_bad_settings_are_refused_by_name(setting, words, script, quick):
    assert script("train", *quick, setting).refused(*words)


def test_a_nanochat_of_transformers_runs_there_as_it_did(tokenizer):
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.NanoChatConfig(**SIZES)).eval()
    theirs.save_pretrained("theirs")
    model, x = load_model("theirs"), torch.randint(320, (1, 20))
    assert model.architecture.runs_in_transformers and not isinstance(model, NanoChat)
    torch.testing.assert_close(model(x).logits, theirs(x).logits)


@pytest.mark.parametrize("variant", ["llama3", "qwen3"])
def test_keys_of_config_json_are_honoured_as_transformers_does(variant, tokenizer):
    checkpoint(tokenizer, variant)
    x = torch.randint(320, (1, 60))
    before = load_model("theirs")(x).logits
    edit("theirs/config.json", original_max_position_embeddings=8, is_causal=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained("theirs")(x).logits
    edit("theirs/config.json", quantization_config=None)
    torch.testing.assert_close(load_model("theirs")(x).logits, expected, **CLOSE)
    assert not torch.allclose(before, expected, atol=1e-2)


@pytest.mark.parametrize(
    "change",
    [{"is_causal": False}, {"is_causal": False, "model_type": "olmo2", "architectures": None},
     {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}],
)  # fmt: skip
def test_keys_that_cannot_be_honoured_are_refused(change, tokenizer):
    checkpoint(tokenizer)
    edit("theirs/config.json", **change)
    with pytest.raises(UserError, match=next(iter(change))):
        load_model("theirs")


def test_an_unknown_key_of_our_own_format_is_refused(tokenizer):
    save_model(small_model("xonelm", 320), tokenizer, "m")
    edit("m/config.json", qk_norm=True)
    with pytest.raises(UserError, match="qk_norm is no setting"):
        load_model("m")


@pytest.mark.parametrize("family", ["llama", "mistral", "ministral", "qwen2", "qwen3", "arcee", "nanochat"])
def test_lmexp_knows_every_key_that_transformers_reads(family):
    """It fails when a release of transformers gives one of these families a new key."""
    source = Path(transformers.__file__).with_name("models") / family / f"modeling_{family}.py"
    read = set(re.findall(r'config(?:\.|, ")([a-z]\w+)', source.read_text(encoding="utf-8")))
    ours = Path(sys.modules["lmexp.models.llama.transformers_format"].__file__).read_text(encoding="utf-8")
    only_for_training = {"attention_dropout", "initializer_range"}
    assert {key for key in read - only_for_training if json.dumps(key) not in ours} == set()
