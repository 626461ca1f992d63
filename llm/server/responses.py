"""OpenAI's Responses API, without its stored state. A request becomes a chat, and the answer a list of items."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, Self
from uuid import uuid4

from pydantic import PrivateAttr

from graphkiln.llm.answers import Content, Part, Reasoning
from graphkiln.llm.calls import Call
from graphkiln.llm.server.chats import ChatRequest
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.offsets import Scored
from graphkiln.llm.server.replies import Json, Reply, call_id, chat_logprobs, event, totals
from graphkiln.llm.server.tasks import Ending, Piece

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_LOGPROBS = "message.output_text.logprobs"
# The parameters that a response repeats, with their defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")),
    "text": {"format": {"type": "text"}},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
}


class ResponseRequest(ChatRequest):
    prompt_param = "input"
    _repeated: Json = PrivateAttr(default_factory=dict)

    @property
    def repeated(self) -> Json:
        return self._repeated

    @classmethod
    def of(cls, body: Json) -> Self:
        request = super().of(_as_a_chat(body))
        request.repeated.update({name: body.get(name, default) for name, default in _REPEATED.items()})
        return request


def _as_a_chat(body: Json) -> Json:
    chat = dict(body)
    for name in _STATEFUL:
        if chat.pop(name, None):
            raise _refusal(name, "the server stores nothing, so send the whole conversation as `input`")
    for name in ("messages", "n"):
        if name in chat:
            raise _refusal(name, "this parameter is not supported")
    if chat.pop("truncation", "disabled") != "disabled":
        raise _refusal("truncation", 'only "disabled" is supported')

    instructions = chat.pop("instructions", None)
    chat["messages"] = [{"role": "system", "content": instructions}] if instructions else []
    chat["messages"] += _messages(chat.pop("input", None))
    chat["max_tokens"] = chat.pop("max_output_tokens", None)
    chat["reasoning_effort"] = _object(chat, "reasoning").get("effort")
    included = chat.pop("include", [])
    chat["logprobs"] = bool(chat.get("top_logprobs")) or (isinstance(included, list) and _LOGPROBS in included)
    match _object(chat, "text").get("format"):
        case {"type": "json_schema", **described}:
            chat["response_format"] = {"type": "json_schema", "json_schema": described}
        case other:
            chat["response_format"] = other
    if isinstance(tools := chat.get("tools"), list):
        chat["tools"] = list(map(_tool, tools))
    if isinstance(choice := chat.get("tool_choice"), dict):
        chat["tool_choice"] = {"type": choice.get("type"), "function": {"name": choice.get("name")}}
    return {name: value for name, value in chat.items() if value is not None}


def _object(body: Json, name: str) -> Json:
    if not isinstance(value := body.pop(name, {}), dict):
        raise _refusal(name, "it must be an object")
    return value


def _tool(tool: object) -> Json:
    match tool:
        case {"type": "function", **function}:
            return {"type": "function", "function": function}
    raise _refusal("tools", 'only tools of the type "function" are supported')


def _messages(items: object) -> list[Json]:
    """The reasoning, the text and the calls of one answer are items of their own, and one message of a chat."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise _refusal("input", "it must be a string or a list of items")
    messages: list[Json] = []

    def answer(unless_it_has: str = "") -> Json:
        if not messages or messages[-1]["role"] != "assistant" or unless_it_has in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for number, item in enumerate(items):
        match item:
            case {"type": "function_call", "name": name, "call_id": id}:
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": item.get("arguments")}}
                answer().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _content(output)})
            case {"type": "reasoning", "content": [{"text": str(thought)}]}:
                answer(unless_it_has="content")["reasoning_content"] = thought
            case {"type": "reasoning"}:
                pass
            case {"role": "assistant", "content": content}:
                answer(unless_it_has="content")["content"] = _content(content)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise _refusal(f"input.{number}", "it must be a message, a function's call or output, or reasoning")
    return messages


def _content(content: object) -> object:
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        parts.append({**part, "type": "text"} if is_text else part)
    return parts


def _refusal(param: str, why: str) -> ApiError:
    return ApiError(f"{param}: {why}", param=param)


class ResponseReply(Reply):
    """Both forms come from the same events, of which the last has the whole response."""

    def __init__(self, request: ResponseRequest, fields: Json) -> None:
        self._items: list[Json] = []
        self._open: type[Part] | None = None  # The kind of the last item, while its text may grow.
        self._tokens: list[Scored] = []  # Those that no event has reported yet.
        self._response: Json = {
            "id": f"resp_{uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            **fields,
            "status": "in_progress",
            "output": self._items,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **request.repeated,
        }

    async def whole(self, pieces: AsyncIterator[Piece]) -> Json:
        async for _ in self._events(pieces):
            pass
        return self._response

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        numbers = count()

        def written(kind: str, fields: Json) -> str:
            data = {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
            return f"event: response.{kind}\n{event(data)}"

        try:
            async for kind, fields in self._events(pieces):
                yield written(kind, fields)
        except ApiError as error:
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
            yield written("failed", {"response": self._response})

    async def _events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[tuple[str, Json]]:
        yield "created", {"response": self._response}
        yield "in_progress", {"response": self._response}
        async for piece in pieces:
            self._tokens += piece.tokens
            for part in piece.parts:
                for each in self._call(part) if isinstance(part, Call) else self._text(part):
                    yield each
            if piece.ending:
                for each in self._end(piece.ending):
                    yield each

    def _text(self, part: Reasoning | Content) -> Iterator[tuple[str, Json]]:
        if self._open is not type(part):
            yield from self._close()
            if isinstance(part, Reasoning):
                yield self._add("rs", type="reasoning", summary=[], content=[])
                content: Json = {"type": "reasoning_text", "text": ""}
            else:
                yield self._add("msg", type="message", role="assistant", content=[])
                content = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._items[-1]["content"].append(content)
            self._open = type(part)
            yield "content_part.added", self._place(content_index=0, part=content)
        (content,) = self._items[-1]["content"]
        content["text"] += part.text
        delta = self._place(content_index=0, delta=part.text)
        if isinstance(part, Content):
            delta["logprobs"] = chat_logprobs(self._tokens)
            content["logprobs"] += delta["logprobs"]
        self._tokens = []
        yield f"{content['type']}.delta", delta

    def _call(self, call: Call) -> Iterator[tuple[str, Json]]:
        yield from self._close()
        yield self._add("fc", type="function_call", call_id=call_id(), name=call.name, arguments="")
        self._items[-1]["arguments"], self._tokens = call.arguments, []
        yield "function_call_arguments.delta", self._place(delta=call.arguments)
        yield "function_call_arguments.done", self._place(name=call.name, arguments=call.arguments)
        yield self._done("completed")

    def _end(self, ending: Ending) -> Iterator[tuple[str, Json]]:
        status = "incomplete" if ending.reason == "length" else "completed"
        if not self._items:
            yield from self._text(Content(""))
        yield from self._close(status)
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        usage = totals([ending])
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        yield status, {"response": self._response}

    def _close(self, status: str = "completed") -> Iterator[tuple[str, Json]]:
        if self._open:
            (content,) = self._items[-1]["content"]
            whole = {name: content[name] for name in ("text", "logprobs") if name in content}
            yield f"{content['type']}.done", self._place(content_index=0, **whole)
            yield "content_part.done", self._place(content_index=0, part=content)
            yield self._done(status)
            self._open = None

    def _add(self, prefix: str, **fields: Any) -> tuple[str, Json]:
        self._items.append({"id": f"{prefix}_{uuid4().hex}", "status": "in_progress", **fields})
        return "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _done(self, status: str) -> tuple[str, Json]:
        self._items[-1]["status"] = status
        return "output_item.done", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _place(self, **fields: Any) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, **fields}
