"""Generated text in the shapes of OpenAI's completions, whole or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, ClassVar
from uuid import uuid4

from graphkiln.llm.answers import Content, Part, Reasoning
from graphkiln.llm.calls import Call
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.offsets import Scored
from graphkiln.llm.server.requests import CompletionRequest
from graphkiln.llm.server.tasks import Ending, Piece
from graphkiln.llm.usage import Logprob

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity, so OpenAI writes this.


class Reply(ABC):
    @abstractmethod
    def __init__(self, request: Any, fields: Json) -> None:
        """`fields` are those that every kind of reply has."""

    @abstractmethod
    async def whole(self, pieces: AsyncIterator[Piece]) -> Json: ...

    @abstractmethod
    def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        """The status has been sent by now, so an error is the last event."""


class _Choices(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: CompletionRequest, fields: Json) -> None:
        self._request = request
        self._head = {"id": f"{self.id_prefix}-{uuid4().hex}", "created": int(time.time()), **fields}
        self._calls: Counter[int] = Counter()  # How many of each choice's have been streamed.

    async def whole(self, pieces: AsyncIterator[Piece]) -> Json:
        joined: dict[int, Piece] = {}
        async for choice, parts, tokens, ending in pieces:
            so_far = joined.get(choice) or Piece(choice, [], [])
            so_far.parts.extend(parts)
            so_far.tokens.extend(tokens)
            joined[choice] = so_far._replace(ending=ending)
        choices = [self._choice(piece, self._message(piece.parts)) for _, piece in sorted(joined.items())]
        usage = totals([piece.ending for piece in joined.values() if piece.ending])
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        counted, endings = self._request.stream_options.include_usage, []
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if counted else {})}
        for choice, opening in enumerate(self._openings()):
            yield event(head | {"choices": [self._choice(Piece(choice, [], []), opening)]})
        try:
            async for piece in pieces:
                yield event(head | {"choices": [self._choice(piece, self._delta(piece))]})
                if piece.ending:
                    endings.append(piece.ending)
            if counted:
                yield event(head | {"choices": [], "usage": totals(endings)})
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield event(error.body())

    def _choice(self, piece: Piece, content: Json) -> Json:
        logprobs = None if self._request.alternatives is None else self._logprobs(piece.tokens)
        reason = piece.ending and piece.ending.reason
        return {"index": piece.choice, **content, "logprobs": logprobs, "finish_reason": reason}

    def _openings(self) -> list[Json]:
        return []

    @abstractmethod
    def _message(self, parts: list[Part]) -> Json: ...

    def _delta(self, piece: Piece) -> Json:
        return self._message(piece.parts)

    @abstractmethod
    def _logprobs(self, tokens: list[Scored]) -> Json: ...


class ChatReply(_Choices):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}] * self._request.n

    def _message(self, parts: list[Part]) -> Json:
        fields = _fields(parts)
        return {"message": {"role": "assistant", "content": None if "tool_calls" in fields else "", **fields}}

    def _delta(self, piece: Piece) -> Json:
        fields = _fields(piece.parts)
        for call in fields.get("tool_calls", ()):
            call["index"] = self._calls[piece.choice]
            self._calls[piece.choice] += 1
        return {"delta": fields}

    def _logprobs(self, tokens: list[Scored]) -> Json:
        return {"content": chat_logprobs(tokens)}


class TextReply(_Choices):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _message(self, parts: list[Part]) -> Json:
        return {"text": _fields(parts).get("content", "")}

    def _logprobs(self, tokens: list[Scored]) -> Json:
        def likeliest(token: Logprob) -> Json:
            """Parts of characters all have the same text, under which the likeliest is kept."""
            top: Json = {}
            for other in token.top:
                top.setdefault(other.text, _finite(other))
            return top

        return {
            "tokens": [each.token.text for each in tokens],
            "token_logprobs": [_finite(each.token) if each.predicted else None for each in tokens],
            "top_logprobs": [likeliest(each.token) if each.predicted else None for each in tokens],
            "text_offset": [each.offset for each in tokens],
        }


def _fields(parts: list[Part]) -> Json:
    """Those of a message that are not empty."""
    calls = [part for part in parts if isinstance(part, Call)]
    fields = {
        "reasoning_content": "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "content": "".join(part.text for part in parts if isinstance(part, Content)),
        "tool_calls": [{"id": call_id(), "type": "function", "function": call._asdict()} for call in calls],
    }
    return {name: value for name, value in fields.items() if value}


def call_id() -> str:
    return f"call_{uuid4().hex[:24]}"


def chat_logprobs(tokens: list[Scored]) -> list[Json]:
    def entry(token: Logprob) -> Json:
        return {"token": token.text, "logprob": _finite(token), "bytes": list(token.bytes)}

    return [entry(each.token) | {"top_logprobs": list(map(entry, each.token.top))} for each in tokens]


def _finite(token: Logprob) -> float:
    return max(token.logprob, _IMPOSSIBLE)


def totals(endings: list[Ending]) -> Json:
    """A prompt counts once, however many choices it has."""
    prompts = [ending.usage for ending in endings if not ending.repeats_prompt]
    read, generated = sum(usage.prompt_tokens for usage in prompts), sum(ending.usage.tokens for ending in endings)
    return {
        "prompt_tokens": read,
        "completion_tokens": generated,
        "total_tokens": read + generated,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(ending.reasoning_tokens for ending in endings)},
    }


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
