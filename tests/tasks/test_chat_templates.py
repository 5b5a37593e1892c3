"""Fine-tuning, scoring and chat through one template, as a user runs them."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from lmexp import InferenceEngine, Llama, load_model, load_tokenizer, save_model
from lmexp.models.transforms import revive_markers
from tests.samples import ANIMALS, PLACES, SMALL, small_model, write_jsonl
from tests.templates import STYLES, TOOL, peer_of, with_template

FACTS = {
    f"Where is the {animal}?": f"At the {place}." for animal, place in zip(ANIMALS[:4], PLACES, strict=False)
}


def saved(template, **options):
    tokenizer = with_template(template)
    save_model(
        Llama(len(tokenizer), **{"dim": 48, "num_layers": 1, "num_heads": 2} | options), tokenizer, "base"
    )
    return tokenizer


def fine_tune(script, *arguments, steps=120):
    write_jsonl(
        Path("facts.jsonl"), [{"question": question, "answer": answer} for question, answer in FACTS.items()]
    )
    Path("again.jsonl").write_bytes(Path("facts.jsonl").read_bytes())
    data = ["data=chat", "data.path=facts.jsonl", "data.val_path=again.jsonl"]
    training = [
        "lr=1e-2",
        "optimizer=adamw",
        "neftune_alpha=0",
        f"max_steps={steps}",
        "previews=[]",
        "seq_len=128",
    ]
    return script("train", "task=sft", "model=pretrained", "model.path=base", *data, *training, *arguments)


def chat(script, run, *arguments):
    Path("prompts.txt").write_text("\n".join(FACTS))
    asked = ["task=generate", "task.chat=true", "task.temperature=0", "task.prompts=prompts.txt"]
    return script("evaluate", *asked, f"model.path={run.folder}", *arguments).result["generations"]


@pytest.mark.parametrize(
    ("style", "settings", "opening"),
    [
        ("qwen3", [], "<think>\n\n</think>\n\n"),
        ("qwen3", ["tokenizer.template_args={enable_thinking: false}"], ""),
        ("mistral", ["data.system=Be brief."], " "),
    ],
)
def test_chat_gives_the_answers_that_were_trained_and_scored(style, settings, opening, script):
    saved(STYLES[style])
    run = fine_tune(script, *settings)
    assert [each["text"] for each in chat(script, run)] == [opening + answer for answer in FACTS.values()]
    scored = script("evaluate", "task=score", f"model.path={run.folder}")
    assert scored.result["exact_match"] == scored.result["stop_rate"] == 1


def test_the_system_text_of_training_is_used_unless_another_is_given(script, monkeypatch):
    tokenizer, prompts, decode = saved(STYLES["chatml"]), [], InferenceEngine.decode
    run = fine_tune(script, "data.system=Trained.", steps=1)
    monkeypatch.setattr(
        InferenceEngine, "decode", lambda self, asked: prompts.append(asked[0].prompt) or decode(self, asked)
    )
    for arguments, system in ([], "Trained."), (["task.system=Given."], "Given."), (["task.system=''"], None):
        prompts.clear()
        chat(script, run, "task.max_new_tokens=1", *arguments)
        messages = [{"role": "system", "content": system}] * bool(system) + [
            {"role": "user", "content": next(iter(FACTS))}
        ]
        assert (
            prompts[-1]  # after the warm-up's
            == peer_of(tokenizer).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    scored = script(
        "evaluate", "task=score", f"model.path={run.folder}", "task.system=Given.", "task.max_new_tokens=1"
    )
    assert "Given." in (scored.folder / "predictions.jsonl").read_text()


def test_a_template_file_brings_its_markers_as_tokens_and_is_saved(script):
    saved(None)
    source = STYLES["chatml"].replace("open", "im_start").replace("shut", "im_end")
    Path("chatml.jinja").write_text(source)
    asked = ["task=generate", "model.path=base", "tokenizer.chat_template=chatml.jinja"]
    assert script("evaluate", *asked).refused("<|im_start|>", "Fine-tune it")
    run = fine_tune(script, "tokenizer.chat_template=chatml.jinja")
    tokenizer = load_tokenizer(run.folder)
    assert tokenizer.chat_template == source
    assert {each["token_ids"][-1] for each in chat(script, run)} == {
        tokenizer.backend.token_to_id("<|im_end|>")
    }
    assert fine_tune(script, "tokenizer.chat_template=missing.jinja").refused("no file missing.jinja")


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("unused", ["alike", "zero", "trained"])
def test_a_marker_that_was_never_trained_starts_like_a_new_token(unused, tied):
    tokenizer = with_template(STYLES["chatml"])
    model = small_model("llama", len(tokenizer), tie_embeddings=tied, dim=128)
    with torch.no_grad():
        if unused != "trained":
            model.head.weight[-4:] = (unused == "alike") * (torch.randn(128) + 1e-3 * torch.randn(4, 128))
    before, inputs = model.head.weight.clone(), model.embedding.weight.clone()
    revive_markers(model, tokenizer, tokenizer, seed=0)
    assert tied or torch.equal(model.embedding.weight, inputs)
    changed = (model.head.weight != before).any(1).nonzero()[:, 0].tolist()
    assert [tokenizer.backend.id_to_token(index) for index in changed] == ["<|open|>", "<|shut|>"] * (
        unused != "trained"
    )
    assert torch.equal(
        model.head.weight[tokenizer.template.end_of_turn_id], before[tokenizer.end_id]
    ) == bool(changed)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "untrained"), [("SmolLM2-135M", True), ("SmolLM2-135M-Instruct", False)])
def test_smollm2s_markers_are_trained_only_in_its_chat_model(name, untrained, capsys):
    own = load_tokenizer(f"HuggingFaceTB/{name}")
    chatml = own.with_template(STYLES["chatml"].replace("open", "im_start").replace("shut", "im_end"))
    revive_markers(load_model(f"HuggingFaceTB/{name}"), own, chatml, seed=0)
    assert ("<|im_end|>" in capsys.readouterr().out) == untrained


def test_a_saved_model_keeps_its_sources_settings(script):
    saved(STYLES["chatml"], dim=64)
    sampling = {"do_sample": True, "temperature": 0.4, "top_k": 15, "repetition_penalty": 1.2}
    for name, more in {
        "generation": sampling,
        "tokenizer": {"model_max_length": 77, "padding_side": "left"},
    }.items():
        file = Path(f"base/{name}_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | more))
    tuned = fine_tune(script, steps=1).folder
    quantized = script("quantize", f"model.path={tuned}", "quant=int4_rtn").folder / "model"
    assert sampling.items() <= GenerationConfig.from_pretrained(quantized).to_dict().items()
    tokenizer = AutoTokenizer.from_pretrained(quantized)
    assert (tokenizer.model_max_length, tokenizer.padding_side) == (77, "left")


def test_engine_chat_gives_the_template_tools_and_every_field():
    tokenizer = saved(STYLES["qwen3"])
    call = {"type": "function", "function": {"name": "find", "arguments": {"animal": "cat"}}}
    messages = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": "Upstream"},
    ]
    expected = peer_of(tokenizer).apply_chat_template(messages, [TOOL], add_generation_prompt=True)[
        "input_ids"
    ]
    assert InferenceEngine(load_model("base"), tokenizer).encode_chat(messages, [TOOL]) == expected


def test_a_backslash_n_is_a_new_line_on_request(script):
    saved(None)
    asked = ["task=generate", "model.path=base", "task.max_new_tokens=1", r'task.prompts=["a\nb\\nc"]']
    literal, escaped = script("evaluate", *asked), script("evaluate", *asked, "task.escapes=true")
    assert literal.result["generations"][0]["prompt"] == r"a\nb\\nc" and "task.escapes=true" in literal.err
    assert escaped.result["generations"][0]["prompt"] == "a\nb\\nc"


def test_the_loss_on_a_store_of_conversations_needs_no_template(script, chat_args):
    store = script("train", *chat_args, "task=prepare").result["store"]
    tokenizer = load_tokenizer(store)
    save_model(
        small_model("llama", len(tokenizer)),
        type(tokenizer)(tokenizer.backend, tokenizer.named_tokens),
        "plain",
    )
    assert script("evaluate", "model.path=plain", "data=tokens", f"data.path={store}").result["tokens"] > 0


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("num_hidden_layers", 10**6, ["config.json", "num_hidden_layers", "limit"]),
        ("vocab_size", 10**10, ["config.json", "vocab_size", "limit"]),
        ("head_dim", 10**10, ["limit"]),
        ("hidden_size", 10**6, ["Make them agree"]),
    ],
)
def test_a_saved_config_past_the_limits_is_refused(key, value, words, script):
    saved(None, head_dim=8, mlp_dim=8)
    file = Path("base/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    assert script("evaluate", "task=generate", "model.path=base").refused(*words)


@pytest.mark.parametrize(
    ("setting", "word"),
    [
        ("size.num_layers=1000000", "limit"),
        ("tokenizer.vocab_size=9999999999", "limit"),
        ("size.dim=999992", "memory"),
    ],
)
def test_a_size_past_the_limits_is_refused(setting, word, script):
    assert script("train", *SMALL, setting).refused(word)
