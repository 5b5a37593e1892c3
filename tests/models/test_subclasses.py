"""Whatever trains can be loaded again, as itself."""

import pytest
import torch
from torch import nn

from lmexp import InferenceEngine, Llama, UserError, XoneLM, load_model, quantize_model, save_model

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
    first = tokenizer.decode([int(model(ids).logits[0, -1].argmax())])
    assert quantized or InferenceEngine(loaded, tokenizer).generate("The cat", 1, temperature=0) == first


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
    loss = script("evaluate", f"model.path={trained.folder}").result["loss"]
    assert loss == pytest.approx(trained.result["best_val_loss"], abs=1e-5)


def test_what_could_not_be_loaded_is_not_saved(tokenizer):
    altered = Llama(320, **SIZES)
    del altered.blocks[1]
    for model in altered, Keywords(torch.ones(1), vocab_size=320, **SIZES):
        with pytest.raises(UserError, match="could not be loaded again"):
            save_model(model, tokenizer, "m")
