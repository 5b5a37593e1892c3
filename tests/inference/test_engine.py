import pytest
import torch

from lmexp import InferenceEngine, load_model, load_tokenizer
from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.inference import admission, speculation
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from tests.samples import small_model

GREEDY = Sampling(temperature=0)
PROMPTS = ["The cat went to the river and sang a song.", "", "Story", "The owl"]


@pytest.fixture(params=["xonelm", "llama"])
def engine(request, tokenizer):
    return InferenceEngine(small_model(request.param, len(tokenizer)), tokenizer)


@pytest.mark.parametrize("prefill", [512, 5])
def test_cached_decoding_gives_the_logits_of_a_full_pass(engine, prefill, monkeypatch):
    monkeypatch.setattr(admission, "PREFILL_TOKENS", prefill)
    seen, choose = [], speculation.choose
    monkeypatch.setattr(
        speculation, "choose", lambda logits, *rest: seen.append(logits[0]) or choose(logits, *rest)
    )
    prompt = engine.encode(PROMPTS[0])
    [generation] = engine.complete([Request(prompt, 30, Sampling(1.0), seed=1)])
    full = engine.model(torch.tensor([prompt + generation.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    torch.testing.assert_close(torch.stack(seen), full, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_llama_cache_can_be_cropped():
    model = small_model("llama")
    cache = model.new_cache(16)
    model.hidden_states(Batch.from_documents([range(12)]), [cache])
    cache.crop(5)
    again = model.hidden_states(Batch.from_documents([[9, 9]]), [cache])
    torch.testing.assert_close(again, model.hidden_states(Batch.from_documents([[*range(5), 9, 9]]))[5:])


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_a_prompt_in_a_batch_gives_what_it_gives_alone(engine, temperature, monkeypatch):
    monkeypatch.setattr(admission, "MAX_SEQUENCES", 3)
    options = {"max_new_tokens": 20, "temperature": temperature, "seed": 4, "stop": "e"}
    assert engine.generate(PROMPTS, **options) == [engine.generate(prompt, **options) for prompt in PROMPTS]


def test_seeds_and_streaming(engine):
    state = torch.get_rng_state()
    text = engine.generate("The", 40, 1.0, seed=1)
    assert (
        "".join(engine.generate("The", 40, 1.0, stream=True, seed=1))
        == text
        != engine.generate("The", 40, 1.0, seed=2)
    )
    assert torch.equal(state, torch.get_rng_state())
    assert engine.generate("The", 40, 1.0) != engine.generate("The", 40, 1.0)


def test_padding_ids_are_never_sampled(tokenizer):
    model = small_model("llama", 2000, tie_embeddings=False)
    model.head.weight.data[len(tokenizer) :] *= 50
    for generation in InferenceEngine(model, tokenizer).complete(
        [Request([1], 30, s) for s in (GREEDY, Sampling(2, 1, 0))]
    ):
        assert max(generation.token_ids) < len(tokenizer)


def test_nothing_follows_the_end_token_or_a_stop_string(trained):
    engine = InferenceEngine(load_model(trained("xonelm")), load_tokenizer(trained("xonelm")), device="cpu")
    prompt, sampling = engine.encode("Story 3."), Sampling(1.0, 1.0, 0)
    whole, cut = engine.complete(
        [Request(prompt, 2000, sampling, 0), Request(prompt, 2000, sampling, 0, [" the"])]
    )
    assert whole.finish_reason == cut.finish_reason == "stop"
    assert whole.token_ids.index(engine.tokenizer.end_id) == len(whole.token_ids) - 1
    assert (
        whole.text == engine.tokenizer.decode(whole.token_ids)
        and cut.text == whole.text[: whole.text.index(" the")]
    )


def test_context_limits(tokenizer):
    engine = InferenceEngine(small_model("llama", len(tokenizer), max_positions=16), tokenizer)
    short, long = engine.complete([Request([5] * 10, 3, GREEDY), Request([5] * 10, 99, GREEDY)])
    assert [(len(each.token_ids), each.finish_reason) for each in (short, long)] == [
        (3, "length"),
        (6, "context"),
    ]
    with pytest.raises(UserError, match="41 tokens.*16"):
        engine.generate("\0" * 40, stream=True)
    with pytest.raises(UserError, match="no chat template"):
        engine.generate("Hi", chat=True)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_tokens(engine):
    expected = engine.generate(PROMPTS, 20, temperature=0)
    torch.set_float32_matmul_precision("highest")
    assert (
        InferenceEngine(engine.model, engine.tokenizer, "cuda").generate(PROMPTS, 20, temperature=0)
        == expected
    )
