"""The bodies of requests: what they may hold, and what that asks of `generate`."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.server.errors import ApiError

# Parameters that have no bearing on the text.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prediction", "cache_prompt", "prompt_cache_key", "prompt_cache_retention"),
}
# Parameters that are not implemented, each with the value at which it does nothing.
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
}

_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)]


class _Form(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class _StreamOptions(_Form):
    include_usage: bool | None = None


class CompletionRequest(_Form, ABC):
    """What both endpoints take. An unknown parameter is refused, since its sender would get other text than meant."""

    model_config = ConfigDict(extra="forbid")
    chat: ClassVar[bool]

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: float = Field(1, ge=0)
    top_p: _Share = 1
    top_k: _Count = 0
    min_p: _Share = 0
    repeat_penalty: float = Field(1, gt=0, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    seed: int | None = None
    stop: _Stops = []

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors()[0]
        param = ".".join(map(str, error["loc"]))[:100]
        why = "this parameter is not supported" if error["type"] == "extra_forbidden" else error["msg"]
        raise ApiError(f"{param or 'the body'}: {why.removeprefix('Value error, ')}", param=param or None)

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report at each place, or None for no log-probabilities at all."""

    @abstractmethod
    def prompt_ids(self, llm: LanguageModel) -> list[int]: ...

    def arguments(self, room: int) -> dict[str, Any]:
        """For `generate`, when the context has `room` for that many more tokens."""
        limits = room, self.max_tokens, self.max_completion_tokens
        return self.model_dump(include={"temperature", "top_k", "min_p", "repeat_penalty", "stop"}) | {
            "max_tokens": min(limit for limit in limits if limit is not None),
            "seed": self.seed and self.seed % 2**64,  # OpenAI's may be negative.
            "logprobs": self.alternatives,
            "chat": self.chat,
            **({"top_p": self.top_p} if self.top_p else {"top_k": 1}),
        }

    @model_validator(mode="before")
    @classmethod
    def _without_what_does_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise ValueError("it must be a JSON object")
        given = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
        for name, neutral in _NEUTRAL.items():
            if given.pop(name, neutral) != neutral:
                raise ApiError(f"{name}: only {json.dumps(neutral)} is supported", param=name)
        return given

    @field_validator("stop", mode="before")
    @classmethod
    def _as_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class TextRequest(CompletionRequest):
    chat = False

    prompt: Any
    logprobs: _Alternatives | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def prompt_ids(self, llm: LanguageModel) -> list[int]:
        return llm.prompt_ids(self.prompt)

    @field_validator("prompt")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        match prompt:
            case [str() | list() as only]:
                prompt = only
            case [str() | list(), *_]:
                raise ValueError("a batch is not supported; send a request for each prompt")
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(id) is int for id in prompt)):
            return prompt
        raise ValueError("it must be a string or a list of token ids")


class _CalledFunction(_Form):
    name: str
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _decoded(cls, arguments: Any) -> Any:
        """The API has them as JSON text, and templates expect a dict."""
        with suppress(TypeError, ValueError, RecursionError):
            return json.loads(arguments)
        return arguments


class _ToolCall(_Form):
    function: _CalledFunction


class _Message(_Form):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[_ToolCall] | None = None

    @model_validator(mode="after")
    def _as_templates_know_it(self) -> Self:
        if not isinstance(self.content, str | list) and (self.content, self.role) != (None, "assistant"):
            raise ValueError("its content must be a string or a list of text parts")
        self.role = "system" if self.role == "developer" else self.role
        self.tool_calls = self.tool_calls or None  # Some templates test only for the key.
        return self


class ChatRequest(CompletionRequest):
    chat = True

    messages: list[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompt_ids(self, llm: LanguageModel) -> list[int]:
        named = {"tools": self.tool_choice == "auto" and self.tools, "reasoning_effort": self.reasoning_effort}
        variables = self.chat_template_kwargs | {name: value for name, value in named.items() if value}
        return llm.prompt_ids([message.model_dump(exclude_none=True) for message in self.messages], variables=variables)

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs: it needs logprobs to be true", param="top_logprobs")
        return self
