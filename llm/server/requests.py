"""The bodies of requests: what they may hold, and what that asks of `generate`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.answers import Thinking
from graphkiln.llm.constraints import Constraint
from graphkiln.llm.grammars import Calling, answer_grammar
from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.sequence import Steering
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.tasks import Task
from graphkiln.llm.vocabulary import Prompt, PromptTooLongError

# Parameters that have no bearing on the text.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prediction", "cache_prompt", "prompt_cache_key", "prompt_cache_retention"),
}
# Parameters that are not implemented, each with the value at which it does nothing.
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"]}
# What -1 stands for. Clients of vLLM and llama.cpp send it to turn these off.
_OFF = {"max_tokens": None, "max_completion_tokens": None, "seed": None, "top_k": 0}
_MAX_CHOICES = 128

_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = dict[Annotated[int, Field(strict=False, ge=0)], Annotated[float, Field(ge=-100, le=100)]]
_Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class Form(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class _StreamOptions(Form):
    include_usage: bool | None = None


class _NamedSchema(Form):
    given: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(Form):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    given: dict[str, Any] | None = Field(None, alias="schema")  # As llama.cpp has it.

    @property
    def wanted(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return self.json_schema.given if self.json_schema else self.given or {"type": "object"}

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.given is None:
            raise ValueError("it needs `json_schema`, with the `schema` in that")
        return self


class _Sampling(Form):
    """A model's file may have its own defaults for these."""

    temperature: float = Field(1, ge=0)
    top_p: _Share = 1
    top_k: _Count = 0
    min_p: _Share = 0
    repeat_penalty: float = Field(1, gt=0, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))


class CompletionRequest(_Sampling, ABC):
    """What all endpoints take. An unknown parameter is refused, since its sender would get other text than meant."""

    model_config = ConfigDict(extra="forbid")
    prompt_param: ClassVar[str]

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: _Bias = Field(default_factory=dict)
    seed: int | None = None
    stop: _Stops = Field(default_factory=list)
    response_format: _ResponseFormat = _ResponseFormat.model_validate({"type": "text"})
    cache_salt: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = from_json(body)
        except ValueError as error:
            raise ApiError(f"the body: Invalid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise ApiError("the body: it must be a JSON object")
        return cls.of({name: value for name, value in parsed.items() if value is not None})

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        given = {name: value for name, value in body.items() if name not in _IGNORED}
        given |= {name: off for name, off in _OFF.items() if given.get(name) == -1}
        for name, neutral in _NEUTRAL.items():
            if given.pop(name, neutral) != neutral:
                raise ApiError(f"{name}: only {json.dumps(neutral)} is supported", param=name)
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors()[0]
        param = ".".join(map(str, error["loc"]))[:100]
        why = "this parameter is not supported" if error["type"] == "extra_forbidden" else error["msg"]
        raise ApiError(f"{param or 'the body'}: {why.removeprefix('Value error, ')}", param=param or None)

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report at each place, or None for no log-probabilities at all."""

    def warnings(self, llm: LanguageModel) -> list[str]:
        """What the client should know of a request that has been accepted."""
        return []

    @abstractmethod
    def tasks(self, llm: LanguageModel) -> list[Task]:
        """One for each choice. All that can be refused is refused here."""

    def _prompt_ids(self, llm: LanguageModel, prompt: Prompt, variables: Mapping[str, Any]) -> list[int]:
        try:
            ids = llm.vocabulary.prompt_ids(prompt, False, variables, most=llm.context)
        except PromptTooLongError as error:
            raise self._too_long(llm, str(error)) from None
        except GraphkilnError as error:
            raise ApiError(str(error), param=self.prompt_param) from None
        if len(ids) >= llm.context:
            raise self._too_long(llm, f"the prompt has {len(ids)} tokens")
        return ids

    def _too_long(self, llm: LanguageModel, found: str) -> ApiError:
        why = f"{found}, and must leave room for an answer in the context of {llm.context}"
        return ApiError(why, param=self.prompt_param, code="context_length_exceeded")

    def _constraint(self, llm: LanguageModel, thinking: Thinking, calling: Calling | None = None) -> Constraint | None:
        schema, vocabulary = self.response_format.wanted, llm.vocabulary
        if schema is None and not (calling and (calling.required or any(tool.strict for tool in calling.tools))):
            return None
        try:
            return vocabulary.grammars.compile(answer_grammar(vocabulary.tokenizer.dialect, thinking, schema, calling))
        except GraphkilnError as error:
            raise ApiError(str(error), param="tools" if schema is None else "response_format") from None

    def _choices(
        self, llm: LanguageModel, ids: list[int], steering: Steering, chat: bool, first: int = 0
    ) -> list[Task]:
        """The tasks of one prompt, numbered from `first`."""
        try:
            llm.vocabulary.checked(self.logit_bias)
        except GraphkilnError as error:
            raise ApiError(f"logit_bias: {error}", param="logit_bias") from None
        limits = llm.context - len(ids), self.max_tokens, self.max_completion_tokens
        arguments = self._sampling(llm.vocabulary.sampling)
        arguments |= self.model_dump(include={"frequency_penalty", "presence_penalty", "logit_bias", "stop"})
        arguments["max_tokens"] = min(limit for limit in limits if limit is not None)
        arguments |= {"logprobs": self.alternatives, "chat": chat}
        tasks = []
        for number in range(self.n):
            seed = None if self.seed is None else self.seed % 2**64 + (number << 64)  # OpenAI's may be negative.
            own = arguments | {"seed": seed}
            tasks.append(Task(first + number, ids, own, steering, llm.vocabulary.tokenizer, repeats_prompt=number > 0))
        return tasks

    def _sampling(self, recommended: Mapping[str, Any]) -> dict[str, Any]:
        """What the request leaves open is as the file recommends, if that is a valid value."""
        arguments = self.model_dump(include=set(_Sampling.model_fields))
        for name in recommended.keys() - self.model_fields_set:
            with suppress(ValidationError):
                arguments[name] = getattr(_Sampling.model_validate({name: recommended[name]}), name)
        return arguments if arguments["top_p"] else arguments | {"top_p": 1, "top_k": 1}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class TextRequest(CompletionRequest):
    prompt_param = "prompt"

    prompt: Any  # A list of prompts, once it is validated.
    logprobs: Alternatives | None = None
    echo: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def tasks(self, llm: LanguageModel) -> list[Task]:
        if len(self.prompt) * self.n > _MAX_CHOICES:
            raise ApiError(f"prompt: a request may have {_MAX_CHOICES} choices in all", param="prompt")
        steering = Steering(self._constraint(llm, Thinking.OVER))
        tasks: list[Task] = []
        for prompt in self.prompt:
            ids = self._prompt_ids(llm, prompt, {})
            for task in self._choices(llm, ids, steering, chat=False, first=len(tasks)):
                if self.echo:
                    task.echo = prompt if isinstance(prompt, str) else llm.detokenize(ids, special=True)
                tasks.append(task)
        return tasks

    @field_validator("prompt")
    @classmethod
    def _as_a_batch(cls, given: Any) -> Any:
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_batch else [given]
        for prompt in prompts:
            if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
                raise ValueError("it must be a string or a list of token ids, or a list of those")
        return prompts
