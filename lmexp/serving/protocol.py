"""The bodies of OpenAI's requests. A field that would change the answer is honoured or refused, never ignored."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lmexp.checks import suggestion
from lmexp.inference.sampling import Sampling
from lmexp.serving.errors import ApiError

MAX_CHOICES = 64  # of one request: its prompts times n
MAX_MESSAGES = 1024
MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_TOP_LOG_PROBS = 20
MAX_TOOLS = 128
MAX_BIASES = 1024
SMALLEST = 1e-5  # a smaller temperature is greedy, and a smaller top_p would be rounded to nothing
# These tell OpenAI how to bill, store or speed up a request, or are hints that only its own models read.
WITHOUT_EFFECT = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "keep_alive",
}  # fmt: skip
# Taken only with the value that switches them off.
OFF: dict[str, Any] = {
    "best_of": 1, "suffix": "", "modalities": ["text"], "background": False, "truncation": "disabled",
}  # fmt: skip
STORED = ("previous_response_id", "conversation")
SHAPES = {
    "prompt": "a text, a list of token ids, or a list of either",
    "input": "a text, or a list of messages, calls and their outputs",
    "tool_choice": "auto, none, required, or a function by its name",
}

Json = dict[str, Any]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
TopLogProbs = Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
ToolChoice = Literal["auto", "none", "required"] | Json


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    model: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # other servers switch it off with −1
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Field(max_length=MAX_BIASES)] = {}
    response_format: Json = {"type": "text"}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        return given

    def sampling(self, defaults: Sampling) -> Sampling:
        given = vars(defaults) | self.model_dump(include=set(vars(defaults)), exclude_none=True)
        if given["temperature"] < SMALLEST:
            given["temperature"] = 0
        given |= {"top_p": max(given["top_p"], SMALLEST), "top_k": max(given["top_k"], 0)}
        given["logit_bias"] = tuple((int(token), bias) for token, bias in self.logit_bias.items())
        return Sampling(**given)

    @property
    def answer_schema(self) -> Json | None:
        kind, named = self.response_format.get("type"), self.response_format.get("json_schema")
        if kind == "text":
            return None
        if kind == "json_object":
            return self.response_format.get("schema") or {
                "type": "object"
            }  # llama.cpp's clients give one here
        if kind == "json_schema" and isinstance(named, dict) and isinstance(named.get("schema"), dict):
            return named["schema"]
        message = "response_format: its type is text, json_object, or json_schema with a schema."
        raise ApiError(400, message, "response_format")


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 with echo scores the prompt alone
    echo: bool = False
    logprobs: TopLogProbs | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class ConversationBody(Body):
    """What the two routes for conversations have in common."""

    top_logprobs: TopLogProbs | None = None
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS)] = []  # as they came, for the template
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}


class ChatBody(ConversationBody):
    messages: Annotated[list[Json], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def functions(self) -> dict[str, Json]:
        """Those that the model may call, by name."""
        given: list[Any] = [tool.get("function") for tool in self.tools]
        if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in given):
            raise ApiError(400, 'tools: each is {"type": "function", "function": {"name": …}}.', "tools")
        functions = {each["name"]: each for each in given}
        if isinstance(self.tool_choice, dict):
            named = self.tool_choice.get("function")
            functions = {
                n: f for n, f in functions.items() if isinstance(named, dict) and named.get("name") == n
            }
        if self.must_call and not functions:
            raise ApiError(400, "tool_choice asks for a function that is not among the tools.", "tool_choice")
        return {} if self.tool_choice == "none" else functions

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def template_args(self) -> Json:
        """Templates switch reasoning by one of these two names."""
        effort = self.reasoning_effort
        if effort is None:
            return self.chat_template_kwargs
        return {"enable_thinking": effort != "none", "reasoning_effort": effort} | self.chat_template_kwargs


class ResponsesBody(ConversationBody):
    input: str | Annotated[list[Json], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Literal[1] = 1
    text: Json = {}
    reasoning: Json = {}
    include: list[str] = []


B = TypeVar("B", bound=Body)


def parse_body(kind: type[B], content: bytes) -> B:
    try:
        body = kind.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else None
        reason = problem["msg"].replace("Input", "it", 1)
        if name in SHAPES and problem["type"] != "missing":
            reason = f"it should be {SHAPES[name]}"
        raise ApiError(400, f"{name or 'The body'}: {reason}.", name) from None
    for name, value in (body.model_extra or {}).items():
        if name in STORED:
            message = (
                f"{name} is not supported, since this server stores nothing. Send the whole conversation."
            )
            raise ApiError(400, message, name, "unsupported_parameter")
        if name in OFF and value != OFF[name]:
            raise ApiError(400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
        if name not in OFF and name not in WITHOUT_EFFECT:
            shown = name[:60]
            message = f"{shown} is not a known field.{suggestion(shown, list(kind.model_fields))}"
            raise ApiError(400, message, shown, "unknown_parameter")
    return body
