import json
import shutil
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from benchmarks.llama_programs import llama_cpp, llama_cpp_perplexity
from lmexp import load_tokenizer, quantize_model
from lmexp.checks import UserError
from lmexp.data.tokenizer import Tokenizer
from lmexp.models.quantized import quantized_layers
from lmexp.quant.gguf.export import check_gguf, write_gguf
from lmexp.quant.scheme import Scheme
from tests.samples import small_model, stories
from tests.templates import STYLES, with_template

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="needs llama.cpp on the PATH"
)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONTEXT = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, **CONTEXT}


def llama(vocab_size=330, **options):
    return small_model("llama", vocab_size, **{"dim": 128, "mlp_dim": 96} | options)


@pytest.mark.parametrize(
    ("quant_type", "options", "stored_as"),
    [
        ("int4_rtn", {}, "Q4_0"),
        ("int4_rtn", {"group_size": 32, "double_quant": True}, "Q4_0"),
        ("int4_rtn", {"symmetric": False}, "Q4_1"),
        ("int8_dynamic", {}, "Q8_0"),
    ],
)
def test_the_file_holds_the_solvers_weights_exactly(quant_type, options, stored_as, tokenizer, tmp_path):
    model = quantize_model(llama(), quant_type, embeddings=True, **options)
    write_gguf(model, tokenizer.for_chat(), tmp_path / "model.gguf")
    reader, layers = gguf.GGUFReader(tmp_path / "model.gguf"), quantized_layers(model)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    names = {
        "token_embd": "embedding",
        "blk.1.ffn_down": "blocks.1.mlp.down_proj",
        "blk.0.attn_v": "blocks.0.attention.v_proj",
    }
    for theirs, ours in names.items():
        tensor = tensors[f"{theirs}.weight"]
        assert tensor.tensor_type.name == stored_as
        assert torch.equal(
            torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), layers[ours].unpack().dequantize()
        )
    assert reader.fields["tokenizer.chat_template"].contents() == tokenizer.for_chat().chat_template
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 330


@pytest.mark.parametrize(
    ("name", "options", "quant_type", "words"),
    [
        ("xonelm", {}, "int4_rtn", "XoneLM"),
        ("llama", {}, "fp8", "fp8"),
        ("llama", {"mlp_dim": 100}, "int8_dynamic", "down_proj, whose width of 100"),
        ("llama", {"family": "mistral", "windows": [16, 16]}, "int4_rtn", "sliding window"),
        (
            "llama",
            {"rope_scaling": {"rope_type": "yarn", "beta_fast": 8, **CONTEXT}},
            "int4_rtn",
            "beta_fast",
        ),
    ],
)
def test_what_gguf_cannot_hold_is_refused(name, options, quant_type, words, tokenizer):
    model = small_model(name, dim=64, **options)
    with pytest.raises(UserError, match=words):
        check_gguf(model, tokenizer, Scheme(quant_type).plan(model).grids)


def exported_fields(model, tokenizer):
    write_gguf(model, tokenizer, Path("model.gguf"))
    return {name: field.contents() for name, field in gguf.GGUFReader("model.gguf").fields.items()}


def test_yarns_own_amplitude_is_stored_as_a_factor_on_the_usual_one(tokenizer):
    amplitudes = []
    for scaling in YARN, YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}:
        config = transformers.LlamaConfig(max_position_embeddings=128, rope_parameters=dict(scaling))
        amplitudes.append(LlamaRotaryEmbedding(config).attention_scaling)
        fields = exported_fields(llama(rope_scaling=scaling), tokenizer)
        assert fields.get("llama.rope.scaling.attn_factor", 1) == pytest.approx(
            amplitudes[-1] / amplitudes[0]
        )


def with_end_tokens(tokenizer, count):
    """With `count` more of them, of which llama.cpp knows none by its spelling."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_special_tokens([f"<|done{number}|>" for number in range(count)])
    stop_ids = range(len(tokenizer), len(tokenizer) + count)
    return Tokenizer(backend, tokenizer.named_tokens, tokenizer.chat_template, stop_ids)


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_file_names_every_end_token_or_the_export_warns(count, is_chat, tokenizer, capsys):
    tokenizer = with_end_tokens(tokenizer.for_chat() if is_chat else tokenizer, count)
    fields = exported_fields(llama(), tokenizer)
    named = {fields.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")} - {None}
    assert named <= tokenizer.stop_ids and len(named) == min(len(tokenizer.stop_ids), 3)
    warning = capsys.readouterr().err
    for index in tokenizer.stop_ids:
        assert (tokenizer.backend.id_to_token(index) in warning) == (index not in named)


def test_a_tokenizer_that_llama_cpp_would_read_otherwise_is_refused():
    tokenizer = Tokenizer.train(stories(20), 300)
    check_gguf(llama(), tokenizer, {})
    tokenizer.backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    with pytest.raises(UserError, match="tokenize differently"):
        check_gguf(llama(), tokenizer, {})


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ({}, {}),
        ({"tie_embeddings": False, "attention_bias": True, "mlp_bias": True}, {"symmetric": False}),
        ({"family": "mistral", "rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"embeddings": True}),
        ({"rope_scaling": LLAMA3 | CONTEXT}, {"quant_type": "int8_dynamic"}),
        ({"family": "qwen2", "rope_scaling": YARN}, {}),
        ({"family": "qwen3", "head_dim": 64}, {}),
        ({"rope_scaling": YARN | {"mscale": 5.0, "mscale_all_dim": 1.0}}, {}),
        ({"family": "qwen3", "rope_scaling": YARN | {"attention_factor": 0.6}}, {}),
    ],
    ids=str,
)
def test_llama_cpp_gives_the_same_perplexity(architecture, options, tokenizer, tmp_path):
    text, source = " ".join(stories(12)), llama(**architecture)
    # Learnt by heart, its loss hangs on every weight and on the positions; a random model's would not.
    ids = torch.tensor(tokenizer.encode(text)[:256]).view(2, 128)
    ids[:, 0] = tokenizer.start_id  # as llama-perplexity does
    optimizer = torch.optim.Adam(source.parameters(), lr=3e-3)
    for _ in range(15):
        optimizer.zero_grad()
        source(ids, labels=ids).loss.backward()
        optimizer.step()
    model = quantize_model(source, **options)
    write_gguf(model, tokenizer, tmp_path / "model.gguf")
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    found = llama_cpp_perplexity("-m", "model.gguf", "-f", "text.txt", "-c", 128, "--chunks", 2, "-t", 1)
    labels = ids.masked_fill(torch.arange(128) <= 64, -100)  # it scores the second half of a window
    assert found == pytest.approx(model(ids, labels=labels).loss.exp().item(), rel=0.02)


AWKWARD = (
    stories(3)[2]
    + " It's 12345.67 o'clock,  they'LL say!\n\n\tdef f(x):\n        return x**2  # naïve 日本語 🙂"
)


def assert_llama_cpp_tokenizes_alike(tokenizer):
    model = quantize_model(llama(len(tokenizer) + 5, dim=64, num_layers=1))
    check_gguf(model, tokenizer, {})
    write_gguf(model, tokenizer, Path("model.gguf"))
    Path("text.txt").write_text(AWKWARD, encoding="utf-8")
    listed = llama_cpp("llama-tokenize", "-m", "model.gguf", "-f", "text.txt", "--ids", "--no-escape").stdout
    assert json.loads(listed) == tokenizer.encode(AWKWARD)


def retrained(name):
    """The rules of transformers' class, with merges learnt from the text, so that every rule matters."""
    theirs = getattr(transformers, name)().train_new_from_iterator([AWKWARD] * 3, 400)
    description = json.loads(theirs.backend_tokenizer.to_str())
    if description["model"]["byte_fallback"]:
        vocabulary = description["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    return Tokenizer(backend, {"eos_token": theirs.eos_token})


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", [None, "Qwen2Tokenizer", "LlamaTokenizer"])
def test_llama_cpp_tokenizes_as_lmexp_does(name, tokenizer):
    assert_llama_cpp_tokenizes_alike(retrained(name) if name else tokenizer.for_chat())


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen/Qwen3-0.6B",
        "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    ],
)
def test_llama_cpp_tokenizes_as_published_models_do(name):
    try:
        hf_hub_download(name, "tokenizer.json")
    except OSError:
        pytest.skip(f"the Hub does not serve {name}")
    assert_llama_cpp_tokenizes_alike(load_tokenizer(name))


@pytest.mark.parametrize(
    ("scheme", "template", "adds_space"),
    [("first", "chatml", False), ("first", None, True), ("always", "chatml", True)],
)
def test_llama_cpp_adds_no_space_after_a_special_token_unless_the_tokenizer_does(
    scheme, template, adds_space, capsys
):
    tokenizer = with_template(STYLES.get(template), metaspace=True)
    tokenizer.backend.model.byte_fallback, tokenizer.backend.pre_tokenizer.prepend_scheme = True, scheme
    write_gguf(quantize_model(llama(dim=64, num_layers=1)), tokenizer, Path("model.gguf"))
    assert gguf.GGUFReader("model.gguf").fields["tokenizer.ggml.add_space_prefix"].contents() == adds_space
    assert ("start a prompt with a space" in capsys.readouterr().err) != adds_space
