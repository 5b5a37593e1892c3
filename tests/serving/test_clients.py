"""Real clients with their defaults. Each makes a typed call of random weights, and a tool call of a scripted model."""

from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict

from lmexp import InferenceEngine
from tests.samples import small_model
from tests.servers import HI, reciting, serving

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Whitby"}}\n</tool_call>'


class Ticket(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Literal["bug", "question"]
    is_urgent: bool


def tide(port: str) -> str:
    """When the tide is high."""
    return f"noon in {port}"


@pytest.fixture(scope="module")
def server(tokenizer):
    chat = tokenizer.for_chat()
    model = small_model("llama", len(chat))
    scripted = reciting(model, chat, lambda prompt: "At noon." if "noon in Whitby" in prompt else CALL)
    with serving(random=InferenceEngine(model, chat), scripted=scripted) as running:
        yield running


@pytest.fixture(autouse=True)
def address(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it would send its traces to OpenAI
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def test_openais_sdk(server):
    import openai

    class tide(BaseModel):
        port: str

    client = server.client
    reply = client.chat.completions.parse(model="random", messages=HI, response_format=Ticket)
    assert isinstance(reply.choices[0].message.parsed, Ticket)
    assert isinstance(
        client.responses.parse(model="random", input="Hi", text_format=Ticket).output_parsed, Ticket
    )
    reply = client.chat.completions.parse(
        model="scripted", messages=HI, tools=[openai.pydantic_function_tool(tide)]
    )
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == tide(port="Whitby")


def test_langchain():
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    for options in {}, {"method": "function_calling"}:
        assert isinstance(
            ChatOpenAI(model="random").with_structured_output(Ticket, **options).invoke("Hi"), Ticket
        )
    model = ChatOpenAI(model="scripted").bind_tools([tide])
    asked = model.invoke("Hi")
    [call] = asked.tool_calls
    assert (
        model.invoke(["Hi", asked, ToolMessage(tide(**call["args"]), tool_call_id=call["id"])]).content
        == "At noon."
    )


def test_pydantic_ai():
    from pydantic_ai import Agent

    assert isinstance(Agent("openai:random", output_type=Ticket).run_sync("Hi").output, Ticket)
    assert Agent("openai:scripted", tools=[tide]).run_sync("Hi").output == "At noon."


def test_the_agents_sdk():
    from agents import Agent, Runner, function_tool

    assert isinstance(
        Runner.run_sync(Agent("clerk", model="random", output_type=Ticket), "Hi").final_output, Ticket
    )
    agent = Agent("clerk", model="scripted", tools=[function_tool(tide)])
    assert Runner.run_sync(agent, "Hi").final_output == "At noon."
