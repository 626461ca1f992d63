"""Splits a stream of text into reasoning, content and tool calls. The result is the same wherever the stream is cut."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from graphkiln.llm.calls import MALFORMED, Call, Signatures
from graphkiln.llm.formats import Dialect, any_of


class Reasoning(NamedTuple):
    text: str


class Content(NamedTuple):
    text: str


Part = Reasoning | Content | Call


class Thinking(Enum):
    """Where a prompt leaves the model."""

    POSSIBLE = auto()
    BEGUN = auto()
    OVER = auto()


class AnswerParser:
    """Text is held back while it may start a marker, and a call until it is whole. A malformed call is content.

    Blanks around the reasoning and the calls are dropped. Each state takes what it can from `_text`, and may name
    the next state.
    """

    def __init__(self, dialect: Dialect, thinking: Thinking, tools: Signatures | None = None) -> None:
        self._thoughts, self._tools = dialect.thoughts, tools or {}
        self._format = dialect.calls  # Of the call that is being read.
        self._formats = {form.opener: form for form in (*reversed(dialect.others), dialect.calls)}
        self._markers = (*(self._formats if tools else ()), *dialect.calls.framing)  # Those that end a run of content.
        self._marker = any_of(self._markers)
        states = {Thinking.POSSIBLE: self._start, Thinking.BEGUN: self._reasoning, Thinking.OVER: self._answer}
        self._state: Callable[[], Iterator[Part]] = states[thinking]
        self._text, self._ended = "", False
        self._after_marker = thinking is Thinking.BEGUN  # Nothing but blanks has come since one.
        self._gap = ""  # Blanks that are written only if content follows them.
        self._has_content = False
        self._opening = ""  # The marker before the call that `_text` holds.
        self._searched = 0  # No closer that starts before this ends the call.

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._text, self._ended = self._text + text, last
        parts: list[Part] = []
        state = None
        while state != self._state:
            state = self._state
            parts += state()
        return parts

    def _start(self) -> Iterator[Part]:
        text, opener = self._text.lstrip(), self._thoughts.opener
        if text.startswith(opener):
            self._text, self._state, self._after_marker = text.removeprefix(opener), self._reasoning, True
        elif self._ended or not opener.startswith(text):
            self._state = self._answer
        yield from ()

    def _reasoning(self) -> Iterator[Part]:
        if self._after_marker:
            self._text = self._text.lstrip()
        thought, closer, rest = self._text.partition(self._thoughts.closer)
        if not closer:
            thought = thought[: self._settled(self._thoughts.closer)]
        if thought := thought.rstrip():
            yield Reasoning(thought)
            self._text, self._after_marker = self._text[len(thought) :], False
        if closer:
            self._text, self._state, self._after_marker = rest, self._answer, True

    def _answer(self) -> Iterator[Part]:
        text, starts = self._text.lstrip(), self._format.bare if self._tools else ()
        if text.startswith(starts):
            if self._ended:
                calls, rest = self._read(text)
                if calls and all(call.name in self._tools for call in calls):
                    yield from calls
                    self._text, self._after_marker = rest, True
                self._state = self._content
        elif self._ended or not any(start.startswith(text) for start in starts):
            self._state = self._content

    def _content(self) -> Iterator[Part]:
        while self._state == self._content:
            unsettled = min(map(self._settled, self._markers), default=len(self._text))
            marker = self._marker.search(self._text)
            if marker and marker.start() >= unsettled and self._may_grow(marker.start()):
                marker = None
            text = self._text[: marker.start() if marker else unsettled]
            if marker or (self._markers and not self._ended):
                text = text.rstrip()
            yield from self._write(text)
            if not marker:
                self._text = self._text[len(text) :]
                return
            if marker[0] in self._formats:
                self._format, self._opening = self._formats[marker[0]], self._text[len(text) : marker.end()]
                self._state, self._searched = self._call, 0
            self._text = self._text[marker.end() :]
            self._after_marker |= marker[0] not in self._formats

    def _may_grow(self, start: int) -> bool:
        """Whether more text could make a longer marker of the one at this place."""
        rest = self._text[start:]
        return any(marker != rest and marker.startswith(rest) for marker in self._markers)

    def _call(self) -> Iterator[Part]:
        """An argument may spell the closer, so the call ends at the first one before which it is whole."""
        closer = self._format.closer
        while closer and (end := self._text.find(closer, self._searched)) >= 0:
            calls, rest = self._read(self._text[:end])
            if calls and not rest.strip():
                yield from calls
                self._text, self._state, self._after_marker = self._text[end + len(closer) :], self._content, True
                return
            self._searched = end + 1
        if self._ended:
            calls, rest = self._read(self._text)
            if calls:
                yield from calls
                self._text, self._after_marker = rest, True
            else:
                yield from self._write(self._opening)
            self._state = self._content

    def _read(self, text: str) -> tuple[list[Call], str]:
        for reader in self._format.readers:
            with suppress(*MALFORMED):
                calls, rest = reader(text, self._tools)
                if calls:
                    return calls, rest
        return [], text

    def _write(self, text: str) -> Iterator[Part]:
        if self._after_marker and not text.strip():
            self._gap += text
            return
        if self._after_marker:  # Content on both sides of a call stays apart.
            text = self._gap + text if self._has_content else text.lstrip()
        if text:
            yield Content(text)
            self._gap, self._after_marker, self._has_content = "", False, True

    def _settled(self, marker: str) -> int:
        """How many of the leading characters cannot be part of the marker."""
        length = len(self._text)
        if self._ended:
            return length
        places = range(max(length - len(marker), 0), length + 1)
        return next(place for place in places if marker.startswith(self._text[place:]))
