"""Whatever trains can be loaded again, as itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lmexp import Batch, InferenceEngine, Llama, UserError, XoneLM, load_model, quantize_model, save_model
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.models import loss
from lmexp.models.base import target_log_probs

SIZES = {"dim": 64, "num_layers": 2, "num_heads": 4}


class Plain(Llama):
    def hidden_states(self, batch, cache=None):
        return super().hidden_states(batch, cache).flip(1)


class Keywords(Plain):
    model_type = "keywords"

    def __init__(self, gain=1.0, **kwargs):
        super().__init__(num_kv_heads=2, **kwargs)
        self.gain = gain

    def hidden_states(self, batch, cache=None):
        return self.gain * super().hidden_states(batch, cache)


class Positional(Llama):
    model_type = "llama"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.extra = nn.Parameter(torch.ones(3))


class Narrow(Llama):
    def __init__(self, vocab_size, width):
        super().__init__(vocab_size, width, 1, 2)


class Scaled(XoneLM):
    def __init__(self, name="x", **kwargs):
        super().__init__(hub_size=8, chunk_size=8, num_terminals=2, slots_per_terminal=2, **kwargs)

    def hidden_states(self, batch, cache=None):
        return -super().hidden_states(batch, cache)


MODELS = [
    lambda: Plain(320, **SIZES),
    lambda: Keywords(-3.0, vocab_size=320, **SIZES),
    lambda: Positional(320, 64, num_layers=1),
    lambda: Narrow(320, 64),
    lambda: Scaled(vocab_size=320, **SIZES),
]


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("quantized", [False, True])
def test_a_subclass_is_saved_loaded_and_decoded_as_itself(build, quantized, tokenizer):
    model = quantize_model(build().eval(), "int4_rtn") if quantized else build().eval()
    save_model(model, tokenizer, "m")
    loaded, ids = load_model("m"), torch.tensor([tokenizer.encode("The cat")])
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    [answer] = InferenceEngine(loaded, tokenizer).complete([Request(ids[0].tolist(), 4, Sampling(0))])
    logits = model(torch.tensor([ids[0].tolist() + answer.token_ids])).logits[0, ids.shape[1] - 1 : -1]
    chosen = logits[range(len(logits)), answer.token_ids]
    # A quantized step also rounds its inputs, which can turn a near tie.
    tolerance = 0.1 if quantized else 1e-4
    assert len(chosen) and (logits.amax(1) - chosen <= tolerance * logits.std(1)).all()


def test_a_subclass_takes_no_name_from_llama(tokenizer):
    save_model(Llama(320, **SIZES), tokenizer, "m")
    assert type(load_model("m")) is Llama and Positional.model_type == "Positional"


@pytest.mark.parametrize("hook", ["verify_after_load", "examine"])
def test_loading_calls_a_subclass_under_either_name_of_the_hook(hook, tokenizer):
    calls = []

    def record(self):
        getattr(Llama, hook)(self)
        calls.append(self)

    save_model(type(f"With_{hook}", (Llama,), {hook: record})(320, **SIZES), tokenizer, "m")
    loaded = load_model("m")
    assert calls == [loaded]


def test_a_subclass_trains_and_evaluates(script, quick):
    job = [*quick, f"model._target_={__name__}.Plain"]
    trained = script("train", *job)
    evaluated = script("evaluate", f"model.path={trained.folder}")
    assert evaluated.result["loss"] == pytest.approx(trained.result["best_val_loss"], abs=1e-5)


def test_what_could_not_be_loaded_is_not_saved(tokenizer):
    altered = Llama(320, **SIZES)
    del altered.blocks[1]
    for model in altered, Keywords(torch.ones(1), vocab_size=320, **SIZES):
        with pytest.raises(UserError, match="could not be loaded again"):
            save_model(model, tokenizer, "m")


class Tempered(Llama):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.temperature = nn.Parameter(torch.ones(1))

    def head_logits(self, hidden):
        return super().head_logits(hidden) / self.temperature


class Borrowing(Tempered):
    def head_logits(self, hidden):
        return super().head_logits(self.blocks[0].mlp_norm(hidden))


class ScaledHead(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes, bias=False)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.scale * super().forward(x)


@pytest.mark.parametrize("kind", ["head_logits", "head_logits beside a frozen head", "a head of its own"])
def test_every_parameter_behind_the_logits_gets_its_gradient(kind, monkeypatch):
    monkeypatch.setitem(loss.SLICE_LOGITS, "cpu", 64 * 32)
    model = (Llama if kind == "a head of its own" else Borrowing)(vocab_size=64, **SIZES)
    if kind == "a head of its own":
        model.head = ScaledHead(64, 64)
    model.head.requires_grad_("frozen" not in kind)
    x = torch.randint(64, (2, 20))
    batch, params = Batch.from_rows(x, x), [param for param in model.parameters() if param.requires_grad]
    plain = F.cross_entropy(model(x).logits[:, :-1].flatten(0, 1), batch.targets)
    expected = torch.autograd.grad(plain, params)
    for value in model(x, labels=x).loss, -target_log_probs(model, model.hidden_states(batch), batch).mean():
        torch.testing.assert_close(torch.autograd.grad(value, params), expected)


class Older(Llama):
    """It lacks most of today's settings, and has two of its own under their names."""

    def __init__(
        self, vocab_size, dim, num_layers, num_heads, num_kv_heads, mlp_dim, max_positions, dropout, tie_embeddings,
        rope_theta, norm_eps, logit_softcap: float = 0.5, mlp: str = "wide",
    ):  # fmt: skip
        super().__init__(vocab_size, dim, num_layers, num_heads, num_kv_heads)
        self.logit_softcap = logit_softcap

    def head_logits(self, hidden):
        return self.logit_softcap * torch.tanh(super().head_logits(hidden) / self.logit_softcap)


def test_a_subclass_without_the_newer_settings_trains_from_llamas_yaml(script, quick):
    model = load_model(script("train", *quick, f"model._target_={__name__}.Older").folder)
    assert (model.config["logit_softcap"], model.config["mlp"]) == (0.5, "wide")
    hidden = 100 * torch.randn(3, 32)
    torch.testing.assert_close(model.head_logits(hidden), 0.5 * torch.tanh(model.head(hidden) / 0.5))


class Projected(Llama):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.signs = torch.randn(kwargs["dim"]).sign()

    def hidden_states(self, batch, cache=None):
        return self.signs * super().hidden_states(batch, cache)


def test_a_model_that_would_load_as_another_is_refused(script, quick, tokenizer):
    assert script("train", *quick, f"model._target_={__name__}.Projected").refused("other logits")
    altered = Llama(320, **SIZES)
    altered.windows = [100, None]
    with pytest.raises(UserError, match="other logits"):
        save_model(altered, tokenizer, "m")
