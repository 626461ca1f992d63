"""Puts messages in the form that a chat template reads. Short chats with a mark in them show which form that is."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError

Message = Mapping[str, Any]

MARK = "mark_of_a_probe"
_ID = "123456789"  # Mistral's templates take only ids of this length.


class Adapter:
    def __init__(self, render: Callable[[Sequence[Message]], str]) -> None:
        self._render = render
        self._in_parts = False
        self._no_content: str | None = ""  # What stands beside a tool call.

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        if any(isinstance(message.get("content"), list | tuple) for message in messages):
            asking = _said("user", MARK)
            self._in_parts = not self._shows(asking) and self._shows(_in_parts(asking))
        history: list[Message] = [{**message, "content": _text(message.get("content"))} for message in messages]
        history = self._with_systems(history)
        if any(message.get("tool_calls") or message["role"] == "tool" for message in history):
            history = self._with_calls(history)
        history = [{**m, "content": self._no_content} if m["content"] is None else m for m in history]
        return list(map(_in_parts, history)) if self._in_parts else history

    def _with_systems(self, history: list[Message]) -> list[Message]:
        """Many templates refuse or drop a system message that is not the first. All of them are then made one."""
        if not any(message["role"] == "system" for message in history[1:]):
            return history
        first, marked, asking = _said("system", "."), _said("system", MARK), _said("user", "?")
        later = first, asking, _said("assistant", "."), marked, asking
        if self._shows(marked, first, asking) and self._shows(first, marked, asking) and self._shows(*later):
            return history
        systems = [str(message["content"] or "") for message in history if message["role"] == "system"]
        return [_said("system", "\n\n".join(systems)), *(m for m in history if m["role"] != "system")]

    def _with_calls(self, history: list[Message]) -> list[Message]:
        forms: tuple[object, ...] = ({}, "{}")
        if not any(self._shows(*self._exchange(form, name=MARK)) for form in forms):
            self._no_content = None
            if not any(self._shows(*self._exchange(form, name=MARK)) for form in forms):
                self._no_content = ""
        as_dict = self._rendered(*self._exchange({"x": MARK}))
        takes_text = self._shows(*self._exchange(json.dumps({"x": MARK})))
        needs_text = takes_text and (MARK not in as_dict or repr(MARK) in as_dict)
        empty = "{}" if needs_text else {}
        takes_results = self._shows(*self._exchange(empty, result=MARK))
        takes_any_id = not takes_results or self._shows(*self._exchange(empty, result=MARK, id="call_1"))

        def id_of(id: object) -> object:
            return id if takes_any_id else digest(str(id))[: len(_ID)]

        def adapted_call(call: Any) -> Any:
            if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
                return call
            arguments = _arguments(function.get("arguments"), needs_text, takes_text)
            return {**call, "id": id_of(call.get("id", _ID)), "function": {**function, "arguments": arguments}}

        adapted: list[Message] = []
        for message in history:
            if isinstance(calls := message.get("tool_calls"), list | tuple):
                adapted.append({**message, "tool_calls": list(map(adapted_call, calls))})
            elif message["role"] == "tool":
                adapted.append({**message, "tool_call_id": id_of(message.get("tool_call_id", _ID))})
            else:
                adapted.append(message)
        return adapted if takes_results else _results_as_the_users(adapted)

    def _exchange(self, arguments: object, name: str = "f", result: str = "", id: str = _ID) -> list[Message]:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        chat = [_said("user", "?"), {"role": "assistant", "content": self._no_content, "tool_calls": [call]}]
        return [*chat, {"role": "tool", "name": name, "tool_call_id": id, "content": result}] if result else chat

    def _shows(self, *chat: Message) -> bool:
        return MARK in self._rendered(*chat)

    def _rendered(self, *chat: Message) -> str:
        try:
            return self._render(list(map(_in_parts, chat)) if self._in_parts else chat)
        except GraphkilnError:
            return ""


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _text(content: Any) -> Any:
    return "\n".join(map(_text_of, content)) if isinstance(content, list | tuple) else content


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise GraphkilnError(f"a message has a part of type {kind!r:.60}, and the model reads only text")
    raise GraphkilnError(f"a part of a message is a dict with the 'type' 'text' and a 'text', not {part!r:.60}")


def _arguments(given: object, needs_text: bool, takes_text: bool) -> object:
    """The API has them as JSON text, which clients may leave empty, and most templates expect a dict."""
    if not isinstance(given, str):
        return json.dumps(given or {}, ensure_ascii=False, default=str) if needs_text else given or {}
    text = given if given.strip() not in ("", "null") else "{}"
    if needs_text:
        return text
    with suppress(ValueError, RecursionError):
        if isinstance(decoded := json.loads(text), dict):
            return decoded
    return text if takes_text else {"arguments": text}


def _results_as_the_users(history: list[Message]) -> list[Message]:
    """For a template that has no role for tools. Such a one may also insist that the roles take turns."""
    turns: list[Message] = []
    after_result = False
    for message in history:
        is_result = message["role"] == "tool"
        if after_result and (is_result or message["role"] == "user"):
            turns[-1] = _said("user", f"{turns[-1]['content']}\n\n{message['content']}")
        else:
            turns.append(_said("user", message["content"]) if is_result else message)
            after_result = is_result
    return turns
