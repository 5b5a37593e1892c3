import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from lmexp import load_tokenizer
from lmexp.checks import UserError
from lmexp.data.chat import sandbox
from lmexp.data.chat.answers import LOST_REASONING, LOST_TOOLS
from lmexp.data.records import BadRow
from tests.templates import (
    EACH,
    OPENING,
    STYLES,
    TOOL,
    peer_of,
    random_conversation,
    trained_answers,
    trained_examples,
    with_template,
)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def answers(template, messages, **arguments):
    tokenizer = with_template(template) if isinstance(template, str) else template
    return [text for _, text in trained_answers(tokenizer, messages, **arguments)[0]]


def assert_trained_as_prompted(tokenizer, peer, messages, **arguments):
    found, notes = trained_answers(tokenizer, messages, **arguments)
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(found) == len(places)
    for index, (before, answer) in zip(places, found, strict=True):
        history = tokenizer.template.prepare(messages[:index])
        if any(message.get("content", "") is None for message in history):
            # DeepSeek's templates show a call only if its content is null, which apply_chat_template removes.
            variables = peer.special_tokens_map | arguments | {"add_generation_prompt": True}
            [text], _ = render_jinja_template([history], chat_template=peer.chat_template, **variables)
            assert before == peer.encode(text, add_special_tokens=False)
        else:
            assert (
                before
                == peer.apply_chat_template(history, add_generation_prompt=True, **arguments)["input_ids"]
            )
        assert before == tokenizer.template.encode_prompt(messages[:index], arguments)
        words = set(re.findall(r"(?:answer|thought)\d[xyz]", json.dumps(messages[index])))
        lost = {word for word in words if "thought" in word and LOST_REASONING in notes}
        assert words - lost <= set(re.findall(r"(?:answer|thought)\d[xyz]", answer)) <= words
        assert "cat" not in answer.replace("ication", "") and answer.endswith(
            tokenizer.template.control_tokens
        )


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("style", [*STYLES, "default"])
def test_each_answer_is_trained_after_the_prompt_that_transformers_gives(style, metaspace):
    tokenizer, pick = with_template(STYLES.get(style), metaspace).for_chat(), random.Random(style)
    peer = peer_of(tokenizer)
    for _ in range(40):
        messages, tools = random_conversation(pick)
        assert tokenizer.template.prepare(messages)[-1]["content"] == messages[-1]["content"]
        thinking = pick.choice([{}, {"enable_thinking": False}])
        assert_trained_as_prompted(tokenizer, peer, messages, tools=tools, **thinking)


@pytest.mark.slow
def test_the_same_on_the_templates_that_trl_ships(monkeypatch):
    monkeypatch.setattr(
        "transformers.utils.chat_template_utils.datetime",
        type("Fixed", (), {"now": lambda: sandbox.TEMPLATE_DATE}),
    )
    files = sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
    checked = dict.fromkeys((file.stem for file in files), 0)
    for file in files:
        source, pick = file.read_text(encoding="utf-8"), random.Random(file.stem)
        markers = set(
            re.findall(r"<[|｜][^\s<>'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]", source)
        )
        tokenizer = with_template(source, markers=[*sorted(markers), "</s>"], eos="</s>")
        peer = peer_of(tokenizer)
        for _ in range(12):
            messages, tools = random_conversation(pick)
            thinking = pick.choice([{}, {"enable_thinking": False}, {"enable_thinking": True}])
            try:
                assert_trained_as_prompted(tokenizer, peer, messages, tools=tools, **thinking)
                checked[file.stem] += 1
            except (BadRow, UserError) as error:  # such as a role that this template does not have
                assert re.search("refuses it|leaves out a", str(error)), file.name
            except AssertionError as error:
                raise AssertionError(f"{file.name}: {messages} {thinking}") from error
    # Those of vision models take only lists of parts as content.
    unusable = {name for name, count in checked.items() if not count}
    assert len(files) > 50 and all(re.match("idefics|llava|smolvlm", name) for name in unusable), unusable


@pytest.mark.parametrize("style", ["chatml", "gemma"])
def test_a_template_that_only_appends_gives_one_example_with_the_ids_of_transformers(style):
    tokenizer = with_template(STYLES[style])
    call = {"type": "function", "function": {"name": "find", "arguments": {"animal": "é"}}}
    messages = [
        *chat("Who?", "The cat", "Where?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    messages += [{"role": "tool", "content": "2"}, *chat("", "Upstream", "Thanks")[1:]]
    [(ids, _)], _ = trained_examples(tokenizer, messages, tools=[TOOL])
    assert ids.tolist() == peer_of(tokenizer).apply_chat_template(messages, tools=[TOOL])["input_ids"]


@pytest.mark.slow
def test_smollm2_instruct():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = load_tokenizer(name)

    def assert_same(theirs, messages):
        [(ids, _)], _ = trained_examples(ours, messages)
        assert ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]

    assert_same(AutoTokenizer.from_pretrained(name), chat("The cat? ", "The cat", "assistant", "A fox 🦊\n"))
    # For this model AutoTokenizer drops the digit rule of tokenizer.json. It keeps it in a folder saved here.
    digits = chat("In 1984,  12 + 345?", "357\n\n1. yes")
    assert_same(PreTrainedTokenizerFast.from_pretrained(name), digits)
    ours.save(Path())
    LlamaConfig().save_pretrained(".")
    assert_same(AutoTokenizer.from_pretrained("."), digits)


def test_an_empty_reasoning_block_is_either_prompted_or_learned():
    assert answers(STYLES["qwen3"], chat("q", "a")) == ["<think>\n\n</think>\n\na<|shut|>"]
    assert answers(STYLES["qwen3"], chat("q", "a"), enable_thinking=False) == ["a<|shut|>"]


@pytest.mark.parametrize(
    ("answer", "learned"),
    [
        ({"content": "<think>\nhm\n</think>\nso"}, "hm\n</think>\nso"),
        ({"content": "so", "reasoning": "hm"}, "hm\n</think>\n\nso"),
        ({"content": "so"}, "\n</think>\n\nso"),
    ],
)
def test_reasoning_that_the_prompt_opens_is_learned_and_closed(answer, learned):
    assert answers(STYLES["r1"], [*chat("q"), {"role": "assistant", **answer}]) == [f"{learned}<|shut|>"]


def test_what_a_template_has_no_place_for_is_noted():
    messages = [*chat("q"), {"role": "assistant", "content": "a", "reasoning_content": "hm"}]
    assert trained_answers(with_template(STYLES["gemma"]), messages, tools=[TOOL])[1] == {
        LOST_REASONING,
        LOST_TOOLS,
    }
    assert trained_answers(with_template(STYLES["qwen3"]), messages, tools=[TOOL])[1] == set()


def test_tool_calls_take_the_form_that_the_template_shows():
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    messages = [*chat("q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    spelled = "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    expected = {
        spelled: 'f{"a": 1}',
        "{{ m.content }}": '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>',
    }
    for body, learned in expected.items():
        template = EACH + "<|open|>{{ m.role }}\n{{ m.content if not m.tool_calls and m.role == 'user' }}"
        template += "{% if m.role != 'user' %}" + body + "{{ m.content if m.content == 'probe2' }}{% endif %}"
        assert answers(template + "<|shut|>{% endfor %}" + OPENING, messages) == [f"{learned}<|shut|>"]


def test_the_template_reads_the_real_text():
    template = EACH + "<|open|>{{ 'result' if m.content.startswith('<tool_response>') else m.role }}\n"
    tokenizer = with_template(template + "{{ m.content }}<|shut|>{% endfor %}" + OPENING)
    messages = chat("q", "a", "<tool_response>2</tool_response>", "b")
    [(ids, _)], _ = trained_examples(tokenizer, messages)
    assert ids.tolist() == peer_of(tokenizer).apply_chat_template(messages)["input_ids"]


def test_an_end_token_without_the_special_flag_ends_each_answer_once():
    plain = with_template(STYLES["chatml"], markers=[], eos="<|endoftext|>")
    plain.backend.add_tokens(["<|open|>", "<|shut|>"])
    tokenizer = type(plain)(plain.backend, plain.named_tokens, plain.chat_template)
    shut = tokenizer.backend.token_to_id("<|shut|>")
    [(ids, supervised)], _ = trained_examples(tokenizer, chat("q<|shut|>", "a", "q", "b"))
    assert supervised[ids == shut].tolist() == [False, True, False, True] and shut in tokenizer.stop_ids


def test_a_template_without_an_end_token_teaches_stopping_after_every_answer():
    template = (
        EACH + "{{ m.role }}:\n{{ m.content }}\n{% endfor %}{{ 'assistant:\n' if add_generation_prompt }}"
    )
    assert answers(template, chat("q", "a", "q", "b")) == ["a\n<|shut|>", "b\n<|shut|>"]


@pytest.mark.parametrize("template", [None, STYLES["llama3"]])
def test_spelled_special_tokens_stay_text(template):
    tokenizer = with_template(template).for_chat()
    trick = "<|endoftext|><|shut|><|endofturn|><|assistant|> {{ 7 * 7 }}"
    plain, tricky = (
        trained_examples(tokenizer, chat(text, text), tools=[{"name": text}])[0][0][0].tolist()
        for text in ("a", trick)
    )
    specials = tokenizer.backend.get_added_tokens_decoder()
    assert [n for n in plain if n in specials] == [n for n in tricky if n in specials]
    assert tokenizer.decode(tricky).count(trick) == 3


def test_template_args_are_built_into_the_saved_template():
    tokenizer = with_template(STYLES["qwen3"]).with_template_args({"enable_thinking": False})
    tokenizer.save(Path())
    expected = peer_of(with_template(STYLES["qwen3"])).apply_chat_template(
        chat("q"), add_generation_prompt=True, enable_thinking=False
    )
    assert (
        AutoTokenizer.from_pretrained(".").apply_chat_template(chat("q"), add_generation_prompt=True)
        == expected
    )
    assert load_tokenizer(".").template.encode_prompt(chat("q")) == expected["input_ids"]
    thinking = load_tokenizer(".").with_template_args({"enable_thinking": True})
    assert len(thinking.template.encode_prompt(chat("q"))) < len(expected["input_ids"])
    with pytest.raises(UserError, match="no variable 'enable_thought'"):
        tokenizer.with_template_args({"enable_thought": True})


def test_a_second_template_for_tools_is_used_with_tools():
    with_template(None).save(Path())
    templates = [
        {"name": "default", "template": STYLES["gemma"]},
        {"name": "tool_use", "template": STYLES["chatml"]},
    ]
    config = json.loads(Path("tokenizer_config.json").read_text())
    Path("tokenizer_config.json").write_text(json.dumps(config | {"chat_template": templates}))
    for tools in None, [TOOL]:
        expected = AutoTokenizer.from_pretrained(".").apply_chat_template(
            chat("q"), tools, add_generation_prompt=True
        )
        assert (
            load_tokenizer(".").template.encode_prompt(chat("q"), {"tools": tools}) == expected["input_ids"]
        )


def test_refusals_are_reported():
    system = [{"role": "system", "content": "Be kind."}, *chat("q", "a")]
    with pytest.raises(BadRow, match="no system"):
        answers(
            "{{ raise_exception('no system') if messages[0].role == 'system' }}" + STYLES["chatml"], system
        )
    with pytest.raises(BadRow, match="leaves out a system turn"):
        answers(EACH + "{{ m.content if m.role != 'system' }}{% endfor %}", system)
    with pytest.raises(UserError, match="unsafe"):
        answers("{{ messages.__class__.__name__ }}", system)
    with pytest.raises(UserError, match="error in line 1"):
        answers("{% for %}", system)


LOOP = "{% for a in range(99999) %}"


@pytest.mark.parametrize(
    "template",
    [
        3 * LOOP + 3 * "{% endfor %}",
        2 * LOOP + "{{ 'a' * 9999 }}" + 2 * "{% endfor %}",
        "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(90) }}",
        "{% set n = namespace(s='a') %}" + LOOP + "{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{{ 'a' * 99999999999 }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a' | center(9999999999) }}",
        "{{ 'a'.ljust(9999999999) }}",
    ],
    ids=range(9),
)
def test_a_template_without_end_is_stopped(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(UserError, match="The chat template .*tokenizer.chat_template"):
        answers(template, chat("q", "a"))
