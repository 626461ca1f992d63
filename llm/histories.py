"""Puts messages in the form that a chat template reads. Short chats with a mark in them show which form that is."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.formats import CALL_FORMATS, THOUGHT_FORMATS

Message = Mapping[str, Any]

MARK = "mark_of_a_probe"
_ID = "123456789"  # Mistral's templates take only ids of this length.


class Adapter:
    def __init__(self, render: Callable[[Sequence[Message]], str], mentions_calls: bool) -> None:
        self._render, self._mentions_calls = render, mentions_calls
        self._in_parts = False
        self._no_content: str | None = ""  # What stands beside a tool call.
        self._no_arguments: object = {}

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        if any(isinstance(message.get("content"), list | tuple) for message in messages):
            asking = _said("user", MARK)
            self._in_parts = not self._shows(asking) and self._shows(_in_parts(asking))
        history: list[Message] = [{**message, "content": _text(message.get("content"))} for message in messages]
        history = self._with_systems(history)
        if any(message.get("tool_calls") or message["role"] == "tool" for message in history):
            history = self._with_calls(_with_names(history))
        if history[0]["role"] == "system" and self._loses_system(after_result=history[-1]["role"] == "tool"):
            history = _system_as_the_users(history)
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

    def _loses_system(self, after_result: bool) -> bool:
        """Mistral's templates write it only if the user has spoken last, and some have no such role."""
        rest = self._exchange(self._no_arguments, result=".") if after_result else [_said("user", "?")]
        return not self._shows(_said("system", MARK), *rest) and self._shows(_said("user", MARK), *rest[1:])

    def _with_calls(self, history: list[Message]) -> list[Message]:
        forms: tuple[object, ...] = ({}, "{}")
        if not any(self._shows(*self._exchange(form, name=MARK)) for form in forms):
            self._no_content = None
            if not any(self._shows(*self._exchange(form, name=MARK)) for form in forms):
                self._no_content = ""
        as_dict = self._rendered(*self._exchange({"x": MARK}))
        takes_text = self._shows(*self._exchange(json.dumps({"x": MARK})))
        needs_text = takes_text and (MARK not in as_dict or repr(MARK) in as_dict)
        empty = self._no_arguments = "{}" if needs_text else {}
        takes_results = self._shows(*self._exchange(empty, result=MARK))
        takes_any_id = not takes_results or self._shows(*self._exchange(empty, result=MARK, id="call_1"))

        def id_of(id: object) -> object:
            return id if takes_any_id else digest(str(id))[: len(_ID)]

        def adapted_call(call: Any) -> Any:
            if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
                return call
            arguments = _arguments(function.get("arguments"), needs_text, takes_text)
            own = {"id": id_of(call.get("id", _ID)), "function": {**function, "arguments": arguments}}
            return {**call, "type": call.get("type", "function"), **own}

        adapted: list[Message] = []
        for message in history:
            if isinstance(calls := message.get("tool_calls"), list | tuple):
                adapted.append({**_with_thinking(message), "tool_calls": list(map(adapted_call, calls))})
            elif message["role"] == "tool":
                adapted.append({**message, "tool_call_id": id_of(message.get("tool_call_id", _ID))})
            else:
                adapted.append(message)
        if not self._mentions_calls and self._drops_calls():
            adapted = list(map(_calls_as_content, adapted))
        elif not self._takes_several_calls():
            adapted = _one_call_a_turn(adapted)
        if self._no_content is None:
            adapted = _content_before_calls(adapted)
        if not takes_results:
            return _results_as_the_users(adapted)
        exchange, asking = self._exchange(empty, result="."), _said("user", MARK)
        if not self._shows(*exchange, asking) and self._shows(*exchange, _said("assistant", ""), asking):
            return _with_results_answered(adapted)
        return adapted

    def _drops_calls(self) -> bool:
        asking, calling = self._exchange({"x": MARK})
        with_call = self._rendered(asking, calling)
        return bool(with_call) and with_call == self._rendered(asking, _said("assistant", ""))

    def _takes_several_calls(self) -> bool:
        """Llama's templates refuse a second call in a message, and gpt-oss's drops it."""
        asking, calling = self._exchange(self._no_arguments)
        _, marked = self._exchange(self._no_arguments, name=MARK)
        twice = {**calling, "tool_calls": calling["tool_calls"] + marked["tool_calls"]}
        if self._shows(asking, marked):
            return self._shows(asking, twice)
        return bool(self._rendered(asking, twice)) or not self._rendered(asking, calling)

    def _exchange(self, arguments: object, name: str = "f", result: str = "", id: str = _ID) -> list[Message]:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        chat = [_said("user", "?"), {"role": "assistant", "content": self._no_content, "tool_calls": [call]}]
        return [*chat, {"role": "tool", "name": name, "tool_call_id": id, "content": result}] if result else chat

    def _shows(self, *chat: Message) -> bool:
        return MARK in self._rendered(*chat)

    def _rendered(self, *chat: Message) -> str:
        try:
            return self._render(list(map(_in_parts, chat)) if self._in_parts else list(chat))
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


def _calls_of(message: Message) -> list[Message]:
    """None, unless all have the API's form."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list | tuple):
        return []
    is_usual = all(isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) for call in calls)
    return list(calls) if is_usual else []


def _with_names(history: list[Message]) -> list[Message]:
    """The API ties a result to its call by an id, and some templates by the tool's name."""
    names: dict[str, object] = {}
    named: list[Message] = []
    for message in history:
        names |= {str(call.get("id")): call["function"].get("name") for call in _calls_of(message)}
        name = names.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        named.append({**message, "name": name} if name and "name" not in message else message)
    return named


def _with_thinking(message: Message) -> Message:
    """The templates of gpt-oss and LFM2.5 read a call's reasoning under this name, and gpt-oss's not beside content."""
    thought = message.get("reasoning_content")
    return {"thinking": thought, **message} if isinstance(thought, str) and not message["content"] else message


def _calls_as_content(message: Message) -> Message:
    """For a template that drops calls. They get the format that is read from every model."""
    if not (calls := _calls_of(message)):
        return message
    form, texts = CALL_FORMATS["hermes"], [message["content"]] if message["content"] else []
    for call in calls:
        fields = {key: call["function"].get(key) for key in ("name", "arguments")}
        text = json.dumps(fields, ensure_ascii=False, default=str)
        for tag in (
            form.opener,
            form.closer,
            *THOUGHT_FORMATS[0],
        ):  # Those in a value must not count as the assistant's own.
            text = text.replace(tag, "\\u003c" + tag[1:])
        texts.append(f"{form.opener}\n{text}\n{form.closer}")
    return _said(message["role"], "\n".join(map(str, texts)))


def _one_call_a_turn(history: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    turns: list[list[Message]] = []
    unanswered: dict[str, list[list[Message]]] = {}  # The turns of the latest calls, by their id.
    for message in history:
        if message["role"] == "tool" and (waiting := unanswered.get(str(message["tool_call_id"]))):
            waiting.pop(0).append(message)
        elif calls := _calls_of(message):
            unanswered = {}
            for number, call in enumerate(calls):
                rest = {"role": message["role"], "content": None} if number else message
                turns.append([{**rest, "tool_calls": [call]}])
                unanswered.setdefault(str(call["id"]), []).append(turns[-1])
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _content_before_calls(history: list[Message]) -> list[Message]:
    """DeepSeek's templates write only the calls of a message that has no content."""
    turns: list[Message] = []
    for message in history:
        if message.get("tool_calls") and message["content"]:
            turns.append(_said(message["role"], message["content"]))
        turns.append({**message, "content": None} if message.get("tool_calls") else message)
    return turns


def _with_results_answered(history: list[Message]) -> list[Message]:
    """For a template that lets the user speak only after the assistant."""
    turns = history[:1]
    for before, message in pairwise(history):
        if (before["role"], message["role"]) == ("tool", "user"):
            turns.append(_said("assistant", ""))
        turns.append(message)
    return turns


def _system_as_the_users(history: list[Message]) -> list[Message]:
    """It goes before the user's first text."""
    system, *turns = history
    for place, message in enumerate(turns):
        if message["role"] == "user":
            turns[place] = {**message, "content": f"{system['content'] or ''}\n\n{message['content'] or ''}"}
            return turns
    return history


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
