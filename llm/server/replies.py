"""Generated text in the shapes of OpenAI's responses, whole or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import Any, ClassVar
from uuid import uuid4

from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.pool import Piece
from graphkiln.llm.server.requests import CompletionRequest
from graphkiln.llm.usage import Logprob, Usage

_Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity, so OpenAI writes this.


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: CompletionRequest, model: str) -> None:
        self._request = request
        self._head = {"id": f"{self.id_prefix}-{uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self, pieces: AsyncIterator[Piece]) -> _Json:
        texts, logprobs, usages = zip(*[piece async for piece in pieces], strict=True)
        joined = Piece("".join(texts), [each for some in logprobs for each in some], usages[-1])
        choice = self._choice(joined, self._message(joined.text))
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": _usage(usages[-1])}

    async def events(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        """The status has been sent by now, so an error is the last event."""
        counted = self._request.stream_options.include_usage
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if counted else {})}
        for opening in self._openings():
            yield _event(head | {"choices": [self._choice(Piece("", []), opening)]})
        try:
            async for piece in pieces:
                yield _event(head | {"choices": [self._choice(piece, self._delta(piece.text))]})
                if piece.usage and counted:
                    yield _event(head | {"choices": [], "usage": _usage(piece.usage)})
            yield "data: [DONE]\n\n"
        except ApiError as error:
            yield _event(error.body())

    def _choice(self, piece: Piece, content: _Json) -> _Json:
        logprobs = None if self._request.alternatives is None else self._logprobs(piece.logprobs)
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": piece.usage and piece.usage.finish_reason}

    def _openings(self) -> list[_Json]:
        return []

    @abstractmethod
    def _message(self, text: str) -> _Json: ...

    def _delta(self, text: str) -> _Json:
        return self._message(text)

    @abstractmethod
    def _logprobs(self, tokens: list[Logprob]) -> _Json: ...


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _openings(self) -> list[_Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _message(self, text: str) -> _Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> _Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, tokens: list[Logprob]) -> _Json:
        def entry(token: Logprob) -> _Json:
            return {"token": token.text, "logprob": _finite(token), "bytes": list(token.bytes)}

        return {"content": [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]}


class TextReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0  # Of the next token, in characters from the start of the completion.

    def _message(self, text: str) -> _Json:
        return {"text": text}

    def _logprobs(self, tokens: list[Logprob]) -> _Json:
        """Parts of characters all have the same text, under which the likeliest is kept."""
        *offsets, self._offset = accumulate((len(token.text) for token in tokens), initial=self._offset)
        tops: list[_Json] = [{} for _ in tokens]
        for top, token in zip(tops, tokens, strict=True):
            for other in token.top:
                top.setdefault(other.text, _finite(other))
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": list(map(_finite, tokens)),
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def _finite(token: Logprob) -> float:
    return max(token.logprob, _IMPOSSIBLE)


def _usage(usage: Usage) -> _Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.tokens,
        "total_tokens": usage.prompt_tokens + usage.tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _event(data: _Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
