"""Architectures that lmexp has no code for, against transformers."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from lmexp import InferenceEngine, UserError, load_model, quantize_model, save_model
from lmexp.data.batch import Batch
from lmexp.models.adapters.layers import lora_layers
from lmexp.models.adapters.lora import Lora
from lmexp.models.architecture import SpecialLayers
from lmexp.models.bridge import lookup
from lmexp.models.bridge.architecture import PEFT_MAMBA_TYPES, TransformersArchitecture
from lmexp.models.quantized import quantized_layers
from lmexp.models.transforms import grow_embeddings
from lmexp.quant.scheme import Scheme
from lmexp.tasks.quantize.summaries import notes
from tests.checkpoints import NOWHERE, edit
from tests.other_architectures import FAMILIES, SIZES, checkpoint
from tests.plugins import stop_at_step
from tests.samples import write_jsonl
from tests.servers import ask_the_next_server

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
RECURRENT = ("lfm2", "qwen3_5", "granitemoehybrid", "falcon_h1", "minimax", "mamba")
TOKENS = torch.randint(1, 320, (3, 14), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradient_cache_and_files_are_those_of_transformers(family, tokenizer):
    theirs, ours = checkpoint(family, tokenizer), load_model("theirs")
    assert ours.can_cache and ours.can_pack == (family not in RECURRENT)
    expected = theirs(TOKENS, labels=TOKENS)
    expected.loss.backward()
    for packs in ours.can_pack, False:
        ours.can_pack = packs
        ours.zero_grad()
        loss = ours(TOKENS, labels=TOKENS).loss
        loss.backward()
        assert loss.item() == pytest.approx(expected.loss.item(), abs=1e-4)
        gradient = theirs.get_input_embeddings().weight.grad
        torch.testing.assert_close(ours.embedding.weight.grad, gradient, atol=1e-4, rtol=1e-3)

    cache, row = ours.new_cache(), TOKENS[0].tolist()
    with torch.no_grad():
        for start, stop in (0, 6), (6, 7), (7, 11), (9, 14):
            cache.crop(start)
            logits = ours.head_logits(ours.hidden_states(Batch.from_documents([row[start:stop]]), [cache]))
            torch.testing.assert_close(logits, expected.logits[0, start:stop], atol=1e-4, rtol=1e-3)

    assert ours.can_join_caches
    caches = [ours.new_cache() for _ in range(3)]
    with torch.no_grad():
        # Sequences of different lengths read together, and leave and join again.
        for counts in [9, 2, 5], [1, 1, 1], [1, 1, 1], [0, 1, 1], [1, 2, 2], [1, 1, 0]:
            spans = {
                each: slice(each.length, each.length + n) for each, n in zip(caches, counts, strict=True) if n
            }
            hidden = ours.hidden_states(
                Batch.from_documents([row[span] for span in spans.values()]), list(spans)
            )
            whole = torch.cat([expected.logits[0, span] for span in spans.values()])
            torch.testing.assert_close(ours.head_logits(hidden), whole, atol=1e-4, rtol=1e-3)

    save_model(ours, tokenizer, "ours")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("ours")(TOKENS).logits, expected.logits)
    torch.testing.assert_close(load_model("ours")(TOKENS).logits, ours(TOKENS).logits)


def test_rwkv_leaves_its_weights_as_they_are_and_quantizes(tokenizer):
    theirs = checkpoint("rwkv", tokenizer, rescale_every=1, attention_hidden_size=64)
    stored = {name: weight.clone() for name, weight in theirs.state_dict().items()}
    expected = theirs(TOKENS, labels=TOKENS).loss.item()
    ours = load_model("theirs")
    assert ours(TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, rel=1e-3)
    save_model(ours, tokenizer, "ours")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("ours").state_dict(), stored)
    save_model(quantize_model(ours, "int4_gptq", calibration_data=TOKENS), tokenizer, "int4")
    assert load_model("int4")(TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, rel=0.05)


def test_a_text_model_from_a_multimodal_checkpoint_is_saved_as_a_text_model(tokenizer):
    checkpoint("qwen3_5", tokenizer)
    save_model(load_model("theirs"), tokenizer, "ours")
    config = json.loads(Path("ours/config.json").read_text())
    assert config["architectures"] == ["Qwen3_5ForCausalLM"] and "vision_config" not in config
    edit("theirs/config.json", architectures=["Qwen3_5ForSequenceClassification"])
    with pytest.raises(UserError, match="not supported"):
        load_model("theirs")


def test_an_infinity_as_transformers_4_wrote_it_survives_saving(tokenizer):
    checkpoint("granitemoehybrid", tokenizer)
    edit("theirs/config.json", time_step_limit=[0.001, math.inf])
    save_model(load_model("theirs"), tokenizer, "ours")
    assert list(transformers.AutoConfig.from_pretrained("ours").time_step_limit) == [0.001, math.inf]


def test_mamba_runs_in_bf16(tokenizer):
    expected = checkpoint("mamba", tokenizer).bfloat16()(TOKENS).logits
    found = load_model("theirs", dtype=torch.bfloat16)(TOKENS).logits
    assert torch.dist(found.float(), expected) < 0.02 * expected.norm()


@torch.no_grad()
def test_longrope_follows_each_sequences_own_length_in_a_cache_and_in_a_pack(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0 + n for n in range(8)]}
    theirs = checkpoint("phi3", tokenizer, rope_parameters=rope, original_max_position_embeddings=8)
    ours, row = load_model("theirs"), TOKENS[0].tolist()
    one_by_one = torch.stack([theirs(TOKENS[:1, :end]).logits[0, -1] for end in range(1, 15)])
    cache = ours.new_cache()
    # Across the limit by single tokens, back below it, and across it with a draft's several tokens.
    for start, stop in (0, 7), (7, 8), (8, 9), (9, 11), (5, 6), (6, 12), (12, 14):
        cache.crop(start)
        logits = ours.head_logits(ours.hidden_states(Batch.from_documents([row[start:stop]]), [cache]))
        torch.testing.assert_close(logits, one_by_one[start:stop], atol=1e-4, rtol=1e-3)

    packed = ours(Batch.from_documents([row[:6], row])).logits
    torch.testing.assert_close(packed[:6], one_by_one[:6], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(packed[6:], theirs(TOKENS[:1]).logits[0], atol=1e-4, rtol=1e-3)


def test_chunked_attention_counts_from_each_documents_start(tokenizer):
    sizes = {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2, "attention_chunk_size": 16}
    theirs = checkpoint("llama4_text", tokenizer, **sizes)
    torch.testing.assert_close(
        load_model("theirs")(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "lfm2", "qwen3_moe", "qwen3_5", "gemma4", "mamba"])
def test_it_quantizes_and_loads_again(family, tokenizer):
    expected = checkpoint(family, tokenizer)(TOKENS, labels=TOKENS).loss.item()
    smaller = quantize_model(load_model("theirs"), "int4_gptq", calibration_data=TOKENS, compute_dtype="fp32")
    save_model(smaller, tokenizer, "int4")
    loaded = load_model("int4")
    torch.testing.assert_close(loaded(TOKENS).logits, smaller(TOKENS).logits)
    assert loaded(TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, rel=0.05)
    assert loaded.can_pack == (family not in RECURRENT)
    assert isinstance(InferenceEngine(loaded, tokenizer).generate("The", max_new_tokens=3), str)
    assert any("transformers" in note for note in notes(loaded, Scheme("int4_gptq")))
    if family not in ("gpt2", "mamba"):
        found = AutoModelForCausalLM.from_pretrained("int4", dtype=torch.float32)(TOKENS).logits
        torch.testing.assert_close(found, loaded(TOKENS).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gpt2", ["adapter=lora"]),
        ("gemma3_text", ["adapter=lora"]),
        ("lfm2", []),
        ("qwen3_5", ["adapter=lora"]),
        ("gemma4", ["adapter=lora"]),
        ("gemma4", []),
        ("mamba", ["adapter=lora"]),
    ],
)
def test_it_fine_tunes_with_new_tokens_and_the_result_loads_there(family, more, script, chat_args, tokenizer):
    checkpoint(family, tokenizer)
    job = [
        *chat_args,
        "model=pretrained",
        "model.path=theirs",
        "max_steps=4",
        "eval_interval=4",
        "lr=3e-3",
        *more,
    ]
    run = script("train", *job, "hardware.activation_checkpointing=true")
    assert run.result["val_loss"] < run.metrics[0]["val_loss"]
    assert script("evaluate", f"model.path={run.folder}").result["loss"] == pytest.approx(
        run.result["val_loss"]
    )
    theirs = (peft.AutoPeftModelForCausalLM if more else AutoModelForCausalLM).from_pretrained(
        run.folder / "best"
    )
    ours = load_model(run.folder)
    tokens = torch.arange(ours.vocab_size)[None, -20:]
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=1e-4, rtol=1e-3)


def test_a_router_that_subclasses_a_linear_layer_is_neither_adapted_nor_quantized(tokenizer):
    expected = checkpoint("phimoe", tokenizer, num_local_experts=64, intermediate_size=8)(TOKENS).logits
    smaller = quantize_model(load_model("theirs"), "fp8")
    adapted = Lora().attach(load_model("theirs"), NOWHERE, seed=0)
    assert not any("router" in name for name in (*quantized_layers(smaller), *lora_layers(adapted)))
    torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=1e-4, rtol=1e-3)


def test_a_model_with_another_table_of_token_ids_loads_and_refuses_new_tokens(tokenizer):
    sizes = {
        "moe_intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 16, "q_lora_rank": 16, "o_lora_rank": 16,
        "o_groups": 2, "n_routed_experts": 4, "num_experts_per_tok": 2, "index_n_heads": 2, "index_head_dim": 16,
    }  # fmt: skip
    expected = checkpoint("deepseek_v4", tokenizer, **sizes)(TOKENS).logits  # it routes by token id
    ours = load_model("theirs")
    torch.testing.assert_close(ours(TOKENS).logits, expected, atol=1e-4, rtol=1e-3)
    with pytest.raises(UserError, match="cannot take new tokens"):
        grow_embeddings(ours, tokenizer, tokenizer.for_chat(), seed=0)


def test_a_mamba_run_with_the_default_targets_of_earlier_releases_continues(
    script, chat_args, tokenizer, monkeypatch
):
    checkpoint("mamba", tokenizer)
    job = [
        *chat_args,
        "model=pretrained",
        "model.path=theirs",
        "adapter=lora",
        "max_steps=2",
        "eval_interval=1",
    ]
    with monkeypatch.context() as earlier:
        earlier.setattr(TransformersArchitecture, "special_layers", lambda *_: SpecialLayers())
        straight = script("train", *job)
        with stop_at_step(1):
            script("train", *job, folder="stopped")
    continued = script("train", "resume=stopped", folder="stopped")
    assert continued.result["val_loss"] == straight.result["val_loss"] and "PEFT refuses" in continued.err
    loaded = script("evaluate", "model.path=stopped")
    assert loaded.result["loss"] == pytest.approx(straight.result["val_loss"])


def test_the_model_types_whose_out_proj_is_left_alone_are_those_that_peft_refuses():
    refused = set()
    for model_type in CONFIG_MAPPING_NAMES:
        model = SimpleNamespace(config=SimpleNamespace(model_type=model_type))
        try:
            _check_lora_target_modules_mamba(peft.LoraConfig(), model, "out_proj")
        except ValueError:
            refused.add(model_type)
    assert refused == set(PEFT_MAMBA_TYPES)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_adapter_of_a_multimodal_class_loads_under_its_older_names_too(family, tokenizer, capsys):
    gemma3 = {
        "text_config": SIZES | FAMILIES["gemma3_text"] | {"final_logit_softcapping": None},
        "vision_config": VISION | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    }
    whole = checkpoint(family, tokenizer, **(gemma3 if family == "gemma3" else {}))
    whole.name_or_path = "theirs"
    targets = ["q_proj", "up_proj", "qkv"]  # the vision tower has some of these too
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(whole, config).eval()
    theirs.save_pretrained("adapter")
    if family == "gemma3":  # as before transformers 4.52
        weights = {
            name.replace(".model.language_model.", ".language_model.model.").replace(
                ".model.model.vision_tower.", ".model.vision_tower.vision_model."
            ): weight.clone()
            for name, weight in load_file("adapter/adapter_model.safetensors").items()
        }
        assert not any(".model.model." in name for name in weights)
        save_file(weights, "adapter/adapter_model.safetensors")
    torch.testing.assert_close(
        load_model("adapter")(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4, rtol=1e-3
    )
    assert "no text passes through" in capsys.readouterr().err


def test_remote_code_never_runs_and_what_is_no_causal_model_is_refused(tokenizer, monkeypatch):
    checkpoint("gpt2", tokenizer)
    Path("theirs/modeling.py").write_text("open('ran', 'w').close()")
    auto_map = {"AutoModelForCausalLM": "modeling.Model", "AutoConfig": "modeling.Config"}
    edit("theirs/config.json", auto_map=auto_map, attn_implementation="someone/kernel")
    assert load_model("theirs").model_type == "gpt2"
    for changes, message in [
        ({"model_type": "own"}, "never runs"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "'bert' is not supported"),
        ({"model_type": "gpt2", "architectures": None, "n_layer": 10**6}, "n_layer"),
        ({"n_layer": 3}, "lacks"),
    ]:
        edit("theirs/config.json", **changes)
        with pytest.raises(UserError, match=message):
            load_model("theirs")
    assert not Path("ran").exists()
    monkeypatch.setattr(lookup, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'pip install "lmexp\[transformers\]"'):
        load_model("theirs")


@pytest.mark.slow
def test_gpt2():
    name = "openai-community/gpt2"
    expected = AutoModelForCausalLM.from_pretrained(name)(TOKENS, labels=TOKENS).loss.item()
    assert load_model(name)(TOKENS, labels=TOKENS).loss.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_granite_4_takes_a_lora_and_is_scored_and_served(script, monkeypatch):
    rows = [{"question": f"Where is fox {number}?", "answer": "At the river."} for number in range(40)]
    data = ["data=chat", f"data.path={write_jsonl(Path('chats.jsonl'), rows)}"]
    model = ["model=pretrained", "model.path=ibm-granite/granite-4.0-350m", "adapter=lora"]
    length = ["max_steps=6", "eval_interval=6", "batch_size=2", "seq_len=64", "previews=[]"]
    run = script("train", "task=sft", "hardware=cpu", *model, *data, *length)
    assert run.result["val_loss"] < run.metrics[0]["val_loss"] / 4

    scored = script("evaluate", "task=score", f"model.path={run.folder}", "task.max_new_tokens=8")
    assert scored.result["exact_match"] == 1
    replies = ask_the_next_server(monkeypatch, "Where is fox 99?")
    assert script("evaluate", "task=serve", "task.port=0", f"model.path={run.folder}").code == 0
    assert replies == ["At the river."]

    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "best", dtype=torch.float32)
    torch.testing.assert_close(
        load_model(run.folder)(TOKENS).logits, in_peft(TOKENS).logits, atol=1e-2, rtol=1e-3
    )
