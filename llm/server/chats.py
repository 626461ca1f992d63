"""The body of a request for a chat completion."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from graphkiln.llm.answers import AnswerParser
from graphkiln.llm.grammars import Calling, Tool
from graphkiln.llm.language_model import LanguageModel
from graphkiln.llm.sequence import Steering
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.requests import Alternatives, CompletionRequest, Form
from graphkiln.llm.server.tasks import Task
from graphkiln.llm.vocabulary import IGNORES_TOOLS

# A chat may have the first number of JSON values, and the second for each token of the context.
_VALUES, _VALUES_A_TOKEN = 1 << 14, 4


class _CalledFunction(Form):
    name: str
    arguments: Any = None


class _ToolCall(Form):
    function: _CalledFunction


class _Message(Form):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: list[_ToolCall] | None = None

    @model_validator(mode="after")
    def _as_templates_know_it(self) -> Self:
        if not isinstance(self.content, str | list) and (self.content, self.role) != (None, "assistant"):
            raise ValueError("its content must be a string or a list of text parts")
        if self.role == "developer":
            self.role = "system"
        if self.tool_calls == []:
            self.tool_calls = None  # Some templates test only for the key.
        return self


class _Function(Form):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Form):
    type: Literal["function"] = "function"
    function: _Function

    def described(self) -> dict[str, Any]:
        """Some templates fail on a tool that has no description or no parameters."""
        function = self.function.model_dump(exclude={"strict"})
        function["description"] = self.function.description or ""
        function["parameters"] = self.function.parameters or {"type": "object", "properties": {}}
        return {"type": self.type, "function": function}


class ChatRequest(CompletionRequest):
    prompt_param = "messages"

    messages: list[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def warnings(self, llm: LanguageModel) -> list[str]:
        return [IGNORES_TOOLS] if self.tools and self.tool_choice != "none" and llm.vocabulary.ignores_tools else []

    def tasks(self, llm: LanguageModel) -> list[Task]:
        if len(self.messages) > llm.context:  # Rendering them would take long.
            raise self._too_long(llm, f"the prompt has {len(self.messages)} messages")
        most = _VALUES + _VALUES_A_TOKEN * llm.context
        if _has_more_values([self.messages, self.tools, self.chat_template_kwargs], most):
            raise self._too_long(llm, f"the prompt has more than {most} JSON values")
        calling, variables = self._calling(), self._variables()
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        ids = self._prompt_ids(llm, messages, variables)
        continued = bool(variables.get("continue_final_message"))
        dialect, thinking = llm.vocabulary.tokenizer.dialect, llm.vocabulary.thinking(ids, continued)

        if continued and self.messages[-1].content and self.response_format.wanted is not None:
            raise ApiError("response_format: it cannot apply to a message that has begun", param="response_format")

        steering = Steering(self._constraint(llm, thinking, calling), markers=True)
        if steering.constraint:  # A call in another format would escape it.
            dialect = replace(dialect, others=())
        signatures = {tool.name: tool.parameters for tool in calling.tools} if calling else None
        tasks = self._choices(llm, ids, steering, chat=not continued)
        for task in tasks:
            task.parser = AnswerParser(dialect, thinking, signatures)
            task.one_call = not self.parallel_tool_calls
        return tasks

    def _variables(self) -> dict[str, Any]:
        variables = self.model_dump(
            include={"reasoning_effort", "continue_final_message", "add_generation_prompt"}, exclude_none=True
        )
        if self.tools and self.tool_choice != "none":
            variables["tools"] = [tool.described() for tool in self.tools]
        switch = {"enable_thinking": self.reasoning_effort != "none"} if self.reasoning_effort else {}
        return switch | self.chat_template_kwargs | variables

    def _calling(self) -> Calling | None:
        functions = [tool.function for tool in self.tools]
        tools = [Tool(function.name, function.parameters or {}, bool(function.strict)) for function in functions]
        match self.tool_choice:
            case "none":
                return None
            case "auto":
                return Calling(tools, False, self.parallel_tool_calls) if tools else None
            case "required" if tools:
                return Calling(tools, True, self.parallel_tool_calls)
            case "required":
                why = "a call is required, and there are no tools"
            case {"type": "function", "function": {"name": str(name)}} | str(name):
                if named := [tool for tool in tools if tool.name == name]:
                    return Calling(named, True, several=False)
                why = f"no tool is named {name!r:.60}"
            case _:
                why = 'it must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        raise ApiError(f"tool_choice: {why}", param="tool_choice")

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs: it needs logprobs to be true", param="top_logprobs")
        return self


def _has_more_values(values: list[Any], most: int) -> bool:
    """At any depth. It looks at no more than `most`."""
    found = list(values)
    for value in found:
        if isinstance(value, Form):
            found += [item for _, item in value if item is not None]
        elif isinstance(value, dict | list):
            found += value.values() if isinstance(value, dict) else value
        if len(found) > most:
            return True
    return False
