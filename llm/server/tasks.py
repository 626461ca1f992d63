"""One choice of a request, from its prompt to the pieces of its answer."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from http import HTTPStatus
from threading import Event
from typing import Any, NamedTuple

from graphkiln.base.errors import GraphkilnError, NoMemoryError
from graphkiln.llm.answers import AnswerParser, Content, Part
from graphkiln.llm.calls import Call
from graphkiln.llm.sequence import Sequence, Steering
from graphkiln.llm.server.errors import ApiError
from graphkiln.llm.server.offsets import Offsets, Scored
from graphkiln.llm.tokenizer import Tokenizer
from graphkiln.llm.usage import Logprob, Usage

_log = logging.getLogger(__name__)


class Ending(NamedTuple):
    reason: str | None
    usage: Usage
    reasoning_tokens: int
    repeats_prompt: bool  # An earlier choice has the same prompt, and counts its tokens.


class Piece(NamedTuple):
    choice: int
    parts: list[Part]
    tokens: list[Scored]  # Since the piece before, if log-probabilities are wanted.
    ending: Ending | None = None  # Only a choice's last piece has it.


@dataclass
class Task:
    choice: int
    ids: list[int]
    arguments: dict[str, Any]  # Of `generate`.
    steering: Steering
    tokenizer: Tokenizer
    repeats_prompt: bool
    parser: AnswerParser | None = None
    echo: str | None = None
    one_call: bool = False
    _calls: int = 0

    def run(self, sequence: Sequence, reuse: int, emit: Callable[[Piece], object], cancelled: Event) -> Piece:
        """Returns the last piece, which is thus sent only once the sequence is free for its client's next request."""
        try:
            return self._run(sequence, reuse, emit, cancelled)
        except GraphkilnError as error:
            sequence.reset()  # Its `tokens` may no longer be those in the cache.
            _log.error("a request has failed: %s", error)
            lacks_memory = isinstance(error, NoMemoryError)
            status = HTTPStatus.SERVICE_UNAVAILABLE if lacks_memory else HTTPStatus.INTERNAL_SERVER_ERROR
            raise ApiError(str(error), status) from None

    def _run(self, sequence: Sequence, reuse: int, emit: Callable[[Piece], object], cancelled: Event) -> Piece:
        offsets, scores_prompt = Offsets(self.tokenizer), False
        if self.echo is not None:
            scores_prompt = self.arguments["logprobs"] is not None
            tokens = offsets.of_prompt(self._scores(sequence), self.echo) if scores_prompt else []
            emit(Piece(self.choice, [Content(self.echo)], tokens))

        constraint = self.steering.constraint and self.steering.constraint.copy()
        steering = self.steering._replace(constraint=constraint, reuse=None if scores_prompt else reuse)
        sent = reasoning_tokens = 0
        with closing(sequence.generate(self.ids, **self.arguments, steering=steering)) as texts:
            usage = sequence.usage
            while not cancelled.is_set() and (text := next(texts, None)) is not None:
                if self.parser and self.parser.is_reasoning:
                    reasoning_tokens = usage.tokens
                parts, logprobs = self._parts(text), usage.logprobs[sent:]
                if parts or logprobs:
                    emit(Piece(self.choice, parts, offsets.of_answer(logprobs)))
                sent += len(logprobs)

        parts = self._parts("", last=True)
        reason = "tool_calls" if self._calls and usage.finish_reason == "stop" else usage.finish_reason
        ending = Ending(
            reason, replace(usage, cached_tokens=0) if scores_prompt else usage, reasoning_tokens, self.repeats_prompt
        )
        return Piece(self.choice, parts, offsets.of_answer(usage.logprobs[sent:]), ending)

    def _scores(self, sequence: Sequence) -> list[Logprob]:
        """Nothing predicts the first token, so its entry has no meaningful figure."""
        spelling = self.tokenizer.spelling(self.ids[0], special=True)
        first = Logprob(self.ids[0], spelling.decode(errors="replace"), spelling, 0)
        return [first, *sequence.score(self.ids, self.arguments["logprobs"])]

    def _parts(self, text: str, last: bool = False) -> list[Part]:
        if self.parser is None:
            return [Content(text)] if text else []
        parts = []
        for part in self.parser.feed(text, last):
            if isinstance(part, Call):
                self._calls += 1
                if self.one_call and self._calls > 1:
                    continue
            parts.append(part)
        return parts
