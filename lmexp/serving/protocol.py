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
SMALLEST = 1e-5  # a smaller temperature is greedy, and a smaller top_p would be rounded to nothing
# These tell OpenAI how to bill, store or speed up a request.
WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Taken only with the value that switches them off.
OFF: dict[str, Any] = {
    "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "best_of": 1, "suffix": "",
    "response_format": {"type": "text"}, "modalities": ["text"],
}  # fmt: skip

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
TopLogProbs = Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)]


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
        return Sampling(**given)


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


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogProbs | None = None
    tools: list[dict[str, Any]] = []  # as they came, since the template spells them out
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True

    @property
    def tool_names(self) -> list[str]:
        if not all(
            isinstance(tool.get("function"), dict) and "name" in tool["function"] for tool in self.tools
        ):
            raise ApiError(400, 'tools: each is {"type": "function", "function": {"name": …}}.', "tools")
        return [] if self.tool_choice == "none" else [tool["function"]["name"] for tool in self.tools]


B = TypeVar("B", bound=Body)


def parse_body(kind: type[B], content: bytes) -> B:
    try:
        body = kind.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else None
        reason = problem["msg"].replace("Input", "it", 1)
        if name == "prompt" and problem["type"] != "missing":
            reason = "it should be a text, a list of token ids, or a list of either"
        raise ApiError(400, f"{name or 'The body'}: {reason}.", name) from None
    for name, value in (body.model_extra or {}).items():
        if name in OFF and value != OFF[name]:
            fix = "Use repetition_penalty." if name.endswith("_penalty") else "Leave it out."
            raise ApiError(400, f"{name} is not supported. {fix}", name, "unsupported_parameter")
        if name not in OFF and name not in WITHOUT_EFFECT:
            shown = name[:60]
            message = f"{shown} is not a known field.{suggestion(shown, list(kind.model_fields))}"
            raise ApiError(400, message, shown, "unknown_parameter")
    return body
