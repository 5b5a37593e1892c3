"""The server, through OpenAI's own client and lm-eval's."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from lmexp import InferenceEngine
from lmexp.inference import admission
from lmexp.inference.requests import Request
from lmexp.inference.sampling import Sampling
from lmexp.serving import scheduler
from lmexp.serving.tool_calls import ToolCallFilter
from tests.samples import small_model, stories
from tests.servers import HI, reciting, serving
from tests.templates import STYLES, TOOL, with_template

JSON_OBJECT = {"type": "json_object"}
NAME = TOOL["function"]["name"]
CALL = json.dumps({"name": NAME, "arguments": {"city": "Köln"}}, ensure_ascii=False)


@pytest.fixture(scope="module")
def engine(tokenizer):
    torch.manual_seed(0)
    chat = tokenizer.for_chat()
    return InferenceEngine(small_model("llama", len(chat), max_positions=512), chat)


@pytest.fixture(scope="module")
def server(engine):
    with serving(tiny=engine) as running:
        yield running


def test_a_chat_answer_is_the_engines_whole_or_streamed(server, engine):
    options = {"temperature": 1.0, "top_p": 0.9, "seed": 3}
    expected = engine.chat(HI, 30, top_k=0, **options)
    create = server.client.chat.completions.create
    whole = create(model="any", messages=HI, max_completion_tokens=30, **options)
    assert (whole.model, whole.choices[0].message.content) == ("tiny", expected)
    assert whole.usage.prompt_tokens == len(engine.encode_chat(HI)) and whole.usage.completion_tokens == 30
    assert whole.choices[0].finish_reason == "length"

    with server.client.chat.completions.stream(
        model="tiny",
        messages=HI,
        max_tokens=30,
        stop=expected[12:15],
        n=2,
        stream_options={"include_usage": True},
        **options,
    ) as stream:
        final = stream.until_done().current_completion_snapshot
    first, second = final.choices
    assert (
        first.message.content == expected[: expected.index(expected[12:15])] and first.finish_reason == "stop"
    )
    assert (
        second.message.content != first.message.content
        and final.usage.prompt_tokens == whole.usage.prompt_tokens
    )
    assert [model.id for model in server.client.models.list()] == ["tiny"]


def test_log_probabilities_are_the_models(server, engine):
    prompts = [engine.encode(text) for text in (stories(1)[0] * 2, "The")]
    assert len(prompts[0]) > admission.SCORED_TOKENS
    reply = server.client.completions.create(
        model="tiny", prompt=prompts, max_tokens=1, echo=True, logprobs=2
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        log_probs = engine.model(torch.tensor([prompt])).logits[0].log_softmax(1).detach()
        expected = log_probs[range(len(prompt)), [*prompt[1:], log_probs[-1].argmax()]].tolist()
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        likeliest = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
        assert likeliest == pytest.approx(log_probs.amax(1).tolist(), abs=1e-4)

    [scored] = server.client.completions.create(
        model="tiny", prompt="The cat", max_tokens=0, echo=True, logprobs=0
    ).choices
    assert scored.text == "".join(scored.logprobs.tokens) == "The cat" and scored.logprobs.text_offset[0] == 0
    assert sum(scored.logprobs.token_logprobs) == pytest.approx(
        engine.log_likelihood([("", "The cat")])[0][0], abs=1e-4
    )

    chat = server.client.chat.completions.create(
        model="tiny", messages=HI, max_tokens=4, logprobs=True, top_logprobs=3
    )
    entries = chat.choices[0].logprobs.content
    assert [(len(each.top_logprobs), each.top_logprobs[0].logprob) for each in entries] == [
        (3, each.logprob) for each in entries
    ]
    assert len(entries) == 4


def test_lm_evals_client_gets_the_engines_likelihoods(server, engine, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    engine.tokenizer.save(tmp_path)
    client = LocalCompletionsAPI(
        f"{server.url}/v1/completions", "huggingface", model=str(tmp_path), batch_size=3, add_bos_token=True
    )
    pairs = [(story[:30], story[30:50]) for story in stories(5)]
    found = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    assert [each[0] for each in found] == pytest.approx(
        [each[0] for each in engine.log_likelihood(pairs)], abs=1e-3
    )
    [said] = client.generate_until(
        [Instance("generate_until", {}, ("The cat", {"until": ["zz"], "max_gen_toks": 5}), 0)]
    )
    assert said == engine.generate("The cat", 5, temperature=0)


def test_even_an_end_token_is_scored(engine):
    ending = reciting(engine.model, engine.tokenizer, " ")
    with serving(tiny=ending) as server:
        [choice] = server.client.completions.create(model="tiny", prompt=[5, 6], logprobs=1).choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == (
        " ",
        [" ", "<|endoftext|>"],
        "stop",
    )


@pytest.mark.parametrize("drafted", [False, True])
def test_an_answer_is_the_same_alone_and_in_a_crowd(drafted, engine, monkeypatch):
    monkeypatch.setattr(admission, "MAX_SEQUENCES", 5)
    prompts = [(story[: 10 + 9 * index], 3 + 2 * index) for index, story in enumerate(stories(12))]
    draft = small_model("xonelm", len(engine.tokenizer)) if drafted else None
    served, reads = InferenceEngine(engine.model, engine.tokenizer, draft=draft), []
    watched = served.draft or served.target
    read = watched.read
    monkeypatch.setattr(
        watched, "read", lambda tokens, *rest: reads.append(len(tokens)) or read(tokens, *rest)
    )
    with serving(tiny=served) as server, ThreadPoolExecutor(12) as pool:
        create = server.client.completions.create
        crowd = list(
            pool.map(lambda each: create(model="tiny", prompt=each[0], max_tokens=each[1], n=2), prompts)
        )
    assert [each.choices[1].text for each in crowd] == [
        engine.generate(*each, temperature=0) for each in prompts
    ]
    assert 1 < max(reads) <= 5


def test_a_conversation_is_not_read_again(server, engine):
    turns = [{"role": "user", "content": stories(1, seed=5)[0]}]
    first = server.client.chat.completions.create(model="tiny", messages=turns, max_tokens=3)
    turns += [{"role": "assistant", "content": first.choices[0].message.content}, *HI]
    second = server.client.chat.completions.create(model="tiny", messages=turns, max_tokens=8)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert second.choices[0].message.content == engine.chat(turns, 8, temperature=0)


def test_a_tool_call_comes_back_as_one_and_its_result_goes_in(engine, capsys):
    calling = reciting(engine.model, engine.tokenizer, f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>")
    plain = with_template(STYLES[next(iter(STYLES))].replace("if tools", "if false"))
    with serving(tiny=calling, plain=InferenceEngine(small_model("llama", len(plain)), plain)) as server:
        chat, asked = server.client.chat.completions, {"model": "tiny", "messages": HI, "tools": [TOOL]}
        with chat.stream(**asked) as stream:
            choices = [stream.get_final_completion().choices[0], chat.create(**asked).choices[0]]
        for choice in choices:
            [call] = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
            assert (call.function.name, json.loads(call.function.arguments)) == (NAME, {"city": "Köln"})
        turns = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        after = chat.create(**asked | {"messages": turns, "tool_choice": "none"}).choices[0]
        assert after.finish_reason == "stop" and CALL in after.message.content
        short = asked | {"model": "plain", "max_tokens": 3}
        assert chat.create(**short).choices == chat.create(**short | {"tools": None}).choices
        assert "no place for tools" in capsys.readouterr().err
        with pytest.raises(openai.NotFoundError, match="tiny, plain"):
            chat.create(**asked | {"model": "other"})


@pytest.mark.parametrize(
    ("said", "text", "calls"),
    [
        (f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}", "", 2),
        (f" [{CALL}]", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        *(
            (said, said, 0)
            for said in (
                "a <tool b \n",
                '{"name": "other"}',
                '{"name": []}',
                json.dumps({"name": NAME, "city": "Köln"}),
                "[1]",
                "x <tool_call>{</tool_call> y",
            )
        ),
    ],
)
def test_only_a_well_formed_call_leaves_the_text_however_it_is_cut(said, text, calls):
    for seed in range(5):
        edges = sorted(random.Random(seed).choices(range(len(said)), k=6))
        held = ToolCallFilter([NAME])
        shown = "".join(
            held.push(said[start:end]) for start, end in zip([0, *edges], [*edges, None], strict=True)
        )
        rest, found = held.finish()
        assert shown + rest == text
        assert [json.loads(call["function"]["arguments"]) for call in found] == [{"city": "Köln"}] * calls


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("chat/completions", b"{", 400, "Invalid JSON"),
        ("chat/completions", b"[]", 400, "object"),
        ("chat/completions", b"[" * 10_000, 400, "Invalid JSON"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ("completions", b" " * 2_000_001, 413, "2,000,000 bytes"),
        ("chat/completions", {}, 400, "messages"),
        ("chat/completions", {"messages": HI * 1025}, 400, "at most 1024"),
        ("chat/completions", {"messages": [{"role": "cook", "content": "Hi"}]}, 400, "unknown role"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "not text",
        ),
        ("chat/completions", {"messages": HI, "max_token": 1}, 400, "Did you mean max_tokens"),
        ("chat/completions", {"messages": HI, "presence_penalty": 3}, 400, "presence_penalty"),
        ("chat/completions", {"messages": HI, "logit_bias": {"99999": 1}}, 400, "ids from 0"),
        ("chat/completions", {"messages": HI, "response_format": {"type": "xml"}}, 400, "json_schema"),
        (
            "chat/completions",
            {"messages": HI, "response_format": JSON_OBJECT, "stop": "}"},
            400,
            "stop could cut",
        ),
        (
            "chat/completions",
            {"messages": HI, "response_format": JSON_OBJECT | {"schema": {"not": {}}}},
            400,
            '"not"',
        ),
        ("chat/completions", {"messages": HI, "add_generation_prompt": False}, 400, "continue_final_message"),
        ("responses", {"input": "Hi", "previous_response_id": "a"}, 400, "stores nothing"),
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, 400, "runs none itself"),
        ("responses", {"input": [{"type": "item_reference"}]}, 400, "item_reference"),
        ("chat/completions", {"messages": HI, "tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", {"messages": HI, "tools": [{}]}, 400, "tools"),
        ("chat/completions", {"messages": HI, "stop": ""}, 400, "stop"),
        ("completions", {"prompt": "a " * 600, "stream": True}, 400, "takes up to 511"),
        ("completions", {"prompt": [1, 10**6]}, 400, "ids from 0"),
        ("completions", {"prompt": [[]]}, 400, "at least one token"),
        ("completions", {"prompt": [1, "a"]}, 400, "a list of token ids"),
        ("completions", {"prompt": ["a"] * 33, "n": 2}, 400, "64 answers"),
        ("completions", None, 405, "POST /v1/completions"),
        ("embeddings", {}, 404, "POST /v1/completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault(path, body, status, words, server):
    found, reply = server.ask(f"/v1/{path}", body)
    assert found == status and words in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_extreme_settings_and_idle_fields_get_an_answer(server, engine):
    for setting in (
        {"temperature": 1e-50},
        {"temperature": 1, "top_p": 0},
        {"frequency_penalty": 0, "user": "a", "stop": None},
    ):
        _, reply = server.ask(
            "/v1/completions", {"prompt": "The", "max_tokens": 3, "top_k": -1, "seed": -1, **setting}
        )
        assert reply["choices"][0]["text"] == engine.generate("The", 3, temperature=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_says_so_and_a_hang_up_frees_its_place(stream, engine, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_OPEN", 20)
    endless = reciting(
        small_model("llama", len(engine.tokenizer), max_positions=10**5), engine.tokenizer, None, 0.01
    )
    with serving(max_new_tokens=10**4, tiny=endless) as server:
        connection = server.send("/v1/completions", {"prompt": "a", "n": 20, "stream": stream})
        server.wait_for_answers(20)
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 429
        connection.close()
        server.wait_for_answers(0)
        assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 2})[0] == 200


def test_a_model_that_fails_leaves_the_server_running(engine, capsys):
    model = small_model("llama", len(engine.tokenizer), tie_embeddings=False)
    model.embedding.weight.data[9] = torch.nan
    with serving(tiny=InferenceEngine(model, engine.tokenizer)) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.client.completions.create(model="tiny", prompt=[9])
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.completions.create(model="tiny", prompt=[9], stream=True))
        assert server.ask("/v1/completions", {"prompt": [8], "max_tokens": 1})[0] == 200
    assert "tiny failed" in capsys.readouterr().err

    broken, failed = InferenceEngine(model, engine.tokenizer), []
    batch = broken.new_batch()
    bad, good = (batch.add(Request([token], 1, Sampling(temperature=0))) for token in (9, 8))
    assert [each for each, _ in batch.step(lambda sequence, _: failed.append(sequence))] == [good]
    assert failed == [bad] and [good.generation] == broken.complete([good.request])


def test_other_sites_and_wrong_keys_are_refused(server, engine):
    def status(server, **headers):
        return server.ask("/v1/models", headers=headers)[0]

    assert (
        status(server, Origin=server.url)
        == status(server, Host="localhost:1")
        == status(server, Host="[::1]")
        == 200
    )
    assert {
        status(server, Origin=each) for each in ("https://site.example", "null", "http://127.0.0.1:1")
    } == {403}
    assert {status(server, Host=each, Origin=f"http://{each}") for each in ("site.example", "[")} == {403}
    with serving("secret", tiny=engine) as locked:
        assert status(locked) == status(locked, Authorization="Bearer secreté") == 401
        assert status(locked, Authorization="Bearer secret", Host="laptop.example") == 200
        assert status(locked, Authorization="Bearer secret", Origin="https://site.example") == 403


def test_one_call_at_a_time_and_half_a_character_in_it(engine):
    call = f"<tool_call>{CALL}</tool_call>".replace("Köln", "\\ud83d")
    with serving(tiny=reciting(engine.model, engine.tokenizer, call * 2)) as server:
        _, reply = server.ask(
            "/v1/chat/completions", {"messages": HI, "tools": [TOOL], "parallel_tool_calls": False}
        )
        message = reply["choices"][0]["message"]
        assert server.ask("/v1/chat/completions", {"messages": [*HI, message, *HI]})[0] == 200
    assert len(message["tool_calls"]) == 1
