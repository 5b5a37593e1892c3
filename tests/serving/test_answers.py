"""The forms that an answer takes: JSON, calls, reasoning, a continued message, and the Responses API."""

import json
import socket

import jsonschema
import pytest
import transformers
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from lmexp import InferenceEngine
from lmexp.serving import app, scheduler
from tests.samples import TICKET, small_model, with_tags
from tests.servers import HI, reciting, serving, until

FILE = {"name": "file", "parameters": TICKET}
TOOLS = [{"type": "function", "function": each} for each in (FILE, {"name": "wait", "parameters": TICKET})]
ARGUMENTS = '{"kind": "bug", "tags": []}'
CALL = f'<tool_call>\n{{"name": "file", "arguments": {ARGUMENTS}}}\n</tool_call>'
TICKET_FORMAT = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": TICKET}}
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}<|endofturn|>{% endfor %}<|assistant|>"


@pytest.fixture(scope="module")
def chat(tokenizer):
    return tokenizer.for_chat()


def saying(tokenizer, text):
    return serving(tiny=reciting(small_model("llama", len(tokenizer)), tokenizer, text))


def random_weights(tokenizer):
    return InferenceEngine(small_model("llama", len(tokenizer)), tokenizer)


def both_ways(server, **options):
    """The message, which a stream has to give too."""
    asked, completions = {"model": "tiny", "messages": HI} | options, server.client.chat.completions
    message = completions.create(**asked).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in completions.create(**asked, stream=True)]
    for field in "content", "reasoning_content":
        assert "".join(getattr(each, field, "") for each in deltas) == (getattr(message, field, "") or "")
    return message


@pytest.mark.parametrize("template", [None, PLAIN_TEMPLATE])
def test_random_weights_give_valid_json_and_the_calls_that_are_required(template, chat):
    with serving(tiny=random_weights(chat.with_template(template) if template else chat)) as server:
        jsonschema.validate(json.loads(both_ways(server, response_format=TICKET_FORMAT).content), TICKET)
        named = {"type": "function", "function": {"name": "wait"}}
        for tool_choice, names in ("required", {"file", "wait"}), (named, {"wait"}):
            options = {"tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False, "n": 12}
            reply = server.client.chat.completions.create(
                model="tiny", messages=HI, temperature=9, seed=0, **options
            )
            calls = [call.function for each in reply.choices for call in each.message.tool_calls]
            assert {(each.finish_reason, each.message.content) for each in reply.choices} == {
                ("tool_calls", None)
            }
            assert {call.name for call in calls} == names
            for call in calls:
                jsonschema.validate(json.loads(call.arguments), TICKET)


@pytest.mark.parametrize("tags", [None, "added", "special"])
def test_reasoning_text_and_calls_come_apart_whatever_tokens_their_tags_are(tags, chat):
    strict = [{"type": "function", "function": FILE | {"strict": True}}]
    with saying(with_tags(chat, tags), f"<think>\nHm.\n</think>\n\nOne moment.\n{CALL}\n{CALL}") as server:
        loose = {"type": "function", "function": {"name": "sort", "parameters": {"not": {"required": ["a"]}}}}
        for tools in TOOLS, [*strict, loose]:
            message = both_ways(server, tools=tools)
            assert (message.reasoning_content, message.content) == ("Hm.", "One moment.")
            assert [call.function.arguments for call in message.tool_calls] == [ARGUMENTS] * 2


def test_under_a_schema_a_model_may_still_call_a_tool(chat):
    with saying(chat, lambda prompt: ARGUMENTS if "Done" in prompt else CALL) as server:
        options = {"tools": TOOLS, "response_format": TICKET_FORMAT}
        assert both_ways(server, **options).tool_calls[0].function.name == "file"
        answer = both_ways(server, **options, messages=[{"role": "user", "content": "Done"}])
        assert (answer.content, answer.tool_calls) == (ARGUMENTS, None)


def test_a_template_may_open_the_reasoning_and_a_request_may_switch_that_off(chat):
    thinking = chat.with_template(
        PLAIN_TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}"
    )
    with saying(
        thinking, lambda prompt: "Look.</think>Noon." if "<think>" in prompt else "At once."
    ) as server:
        message = both_ways(server)
        assert (message.reasoning_content, message.content) == ("Look.", "Noon.")
        for switch in {"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}:
            assert both_ways(server, extra_body=switch | {"verbosity": "low"}).content == "At once."


def test_a_continued_reasoning_stays_reasoning(chat):
    messages = [*HI, {"role": "assistant", "content": "<think>\nFirst,"}]
    with saying(chat.with_template(PLAIN_TEMPLATE), " look.</think>Noon.") as server:
        message = both_ways(server, messages=messages, extra_body={"continue_final_message": True})
        assert (message.reasoning_content, message.content) == ("look.", "Noon.")


def test_a_stop_string_may_spell_a_special_token(chat):
    with saying(chat, "Noon.<|user|>More.") as server:
        assert [both_ways(server, stop=stop).content for stop in (["<|user|>"], ["zz"])] == [
            "Noon.",
            "Noon.More.",
        ]


def test_the_bytes_of_the_tokens_join_to_the_answer(chat):
    with saying(chat, "5€ 好") as server:
        [choice] = server.client.chat.completions.create(model="tiny", messages=HI, logprobs=True).choices
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes) == "5€ 好".encode()


def test_a_last_message_is_continued_as_transformers_does_it(chat, tmp_path):
    chat.save(tmp_path)
    messages, prompts = [*HI, {"role": "assistant", "content": "The cat went"}], []
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    with saying(chat, lambda prompt: prompts.append(prompt) or " on.") as server:
        extra = {"continue_final_message": True, "add_generation_prompt": False}
        assert both_ways(server, messages=messages, extra_body=extra).content == " on."
    assert prompts[0] == theirs.apply_chat_template(messages, continue_final_message=True, tokenize=False)


def test_a_call_whose_arguments_are_no_json_is_taken_back(chat):
    with saying(chat, '<tool_call>{"name": "file", "arguments": "kind=bug"}</tool_call>') as server:
        message = both_ways(server, tools=TOOLS)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Bad arguments."}
        assert both_ways(server, tools=TOOLS, messages=[*HI, message, result]).tool_calls


def test_a_bias_and_a_penalty_steer_the_answer(chat):
    [a], [b] = (chat.encode(letter, add_special_tokens=False) for letter in "ab")
    with saying(chat, None) as server:
        options = {"max_tokens": 5, "logit_bias": {str(a): 100, str(b): 97}}
        assert both_ways(server, **options).content == "aaaaa"
        assert both_ways(server, **options, frequency_penalty=2).content == "aabab"


@pytest.mark.parametrize("limit", [None, 12])
def test_a_response_has_openais_form_whole_or_streamed(limit, chat):
    prompts, tools = [], [{"type": "function", "strict": False, **FILE}]
    with saying(
        chat, lambda prompt: prompts.append(prompt) or f"<think>Hm.</think>One moment.{CALL}"
    ) as server:
        asked = {"model": "tiny", "input": "Hi", "instructions": "Be brief.", "tools": tools}
        whole = Response.model_validate(server.ask("/v1/responses", asked | {"max_output_tokens": limit})[1])
        with server.client.responses.stream(**asked, max_output_tokens=limit) as stream:
            events = list(stream)
        lines = (
            server.send("/v1/responses", asked | {"stream": True}).getresponse().read().decode().splitlines()
        )
        for line in lines[1::3]:
            TypeAdapter(ResponseStreamEvent).validate_json(line.removeprefix("data: "))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].response.status == whole.status == ("incomplete" if limit else "completed")
        assert events[-1].response.output_text == whole.output_text == ("" if limit else "One moment.")
        if limit:
            return
        thought, _, call = whole.output
        assert (thought.content[0].text, call.name, call.arguments) == ("Hm.", "file", ARGUMENTS)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Filed."}
        server.client.responses.create(**asked | {"input": [*HI, *whole.output, result]})
    answered = f"<|assistant|>\n<think>\nHm.\n</think>\n\nOne moment.\n{CALL}"
    assert f"Be brief.<|endofturn|>\n<|user|>\nHi<|endofturn|>\n{answered}" in prompts[-1]
    assert "Filed." in prompts[-1]


def test_a_prompt_is_scored_once_for_all_its_samples_and_holds_up_no_other(chat):
    engine, passes = random_weights(chat), []
    read = engine.target.read
    engine.target.read = lambda tokens, *rest: passes.append(list(map(len, tokens))) or read(tokens, *rest)
    with serving(tiny=engine) as server:
        asked = {"prompt": [7] * 300, "echo": True, "logprobs": 1, "n": 64, "max_tokens": 1}
        choices = server.ask("/v1/completions", asked)[1]["choices"]
    assert passes == [[64]] * 4 + [[44]]
    assert {len(each["logprobs"]["tokens"]) for each in choices} == {301} and len(choices) == 64


@pytest.mark.parametrize("patience", [0.1, 600])
def test_a_client_that_stops_reading_takes_no_place_and_does_not_spoil_the_end(
    patience, chat, monkeypatch, caplog
):
    monkeypatch.setattr(scheduler, "MAX_OPEN", 8)
    monkeypatch.setattr("lmexp.serving.server.STALL_SECONDS", patience)
    asked = {"prompt": "a", "n": 8, "max_tokens": 1, "logprobs": 0, "stream": True}
    monkeypatch.setattr(app, "_event", lambda value: "x" * 4_000_000)  # more than the sockets hold
    with saying(chat, None) as server:
        stalled = server.send("/v1/completions", asked)
        stalled.sock.recv(1, socket.MSG_PEEK)
        until(lambda: not any(ticket.unanswered for ticket in list(server.scheduler._open)))
        assert server.ask("/v1/completions", {"prompt": "a", "n": 8, "max_tokens": 2})[0] == 200
        until(lambda: len(server.scheduler._open) == (patience > 1))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
