"""Ends a stream of text at a stop string."""

from collections.abc import Iterable, Iterator

from graphkiln.base.errors import GraphkilnError


class Stops:
    def __init__(self, stop: str | Iterable[str] | None) -> None:
        given = () if stop is None else stop if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
        self._strings = tuple(given)
        if not all(isinstance(string, str) and string for string in self._strings):
            raise GraphkilnError(f"stop must be a string or a list of strings, none of them empty, not {stop!r:.60}")
        self.met = False

    def spell(self, token: str) -> bool:
        return any(token in string for string in self._strings)

    def cut(self, pieces: Iterator[str]) -> Iterator[str]:
        """The text before the first stop string. What may be the start of one is held back until that is known."""
        return self._cut(pieces) if self._strings else pieces

    def _cut(self, pieces: Iterator[str]) -> Iterator[str]:
        text = ""
        try:
            for piece in pieces:
                text += piece
                if found := [place for string in self._strings if (place := text.find(string)) >= 0]:
                    text, self.met = text[: min(found)], True
                    break
                if settled := self._settled(text):
                    yield text[:settled]
                    text = text[settled:]
        except GraphkilnError:
            if text:
                yield text
            raise
        if text:
            yield text

    def _settled(self, text: str) -> int:
        """How many of the leading characters cannot be part of a stop string."""
        tails = (text[place:] for place in range(len(text) + 1))
        return len(text) - len(next(tail for tail in tails if any(s.startswith(tail) for s in self._strings)))
