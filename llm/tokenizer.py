"""A language model's tokenizer, in which only the caller decides which text is a control token."""

import codecs
import json
import re
import secrets
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tokenizers

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.formats import Dialect, any_of
from graphkiln.llm.tokenizing import checkpoint, gguf
from graphkiln.llm.tokenizing.description import BYTE_TOKENS, SPACE, Description, Kind, Script

_LONG_TEXT = 1 << 14  # Characters, which take some milliseconds.
# Some files do not mark these as such.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>|<\|\w+>|<\w+\|>|<start_of_turn>")
_TAG = re.compile(r"</?\w+>|\[/?\w+\]")
_NO_CHARACTER = "\U0010ffff"  # No token has it, so none can reach into an alias.

# Byte-level BPE writes a visible byte as itself, and the others, in order, as the characters from 256 up.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTES = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + place): bytes([byte]) for place, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE)))
}


def recommended_sampling(metadata: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.sampling(metadata["files"]) if _has_files(metadata) else gguf.sampling(metadata)


class Tokenizer:
    def __init__(self, metadata: dict[str, Any]) -> None:
        """`metadata` has a checkpoint's `files`, or a GGUF file's keys that start with `tokenizer.`, without that."""
        described = checkpoint.describe(metadata["files"]) if _has_files(metadata) else gguf.describe(metadata)
        self._tokens, self._kinds = described.tokens, described.kinds
        self._script, self._prefixed = described.script, described.prefixed
        self.opening, self._opens_chats = described.opening, described.opens_chats
        self.ends, self.special = described.ends, described.special
        self.template, self.tool_template = described.template, described.tool_template or described.template

        vocabulary = {token: id for id, token in enumerate(self._tokens) if token}
        templates = f"{self.template} {self.tool_template}"
        marked = {token for token, id in vocabulary.items() if self._is_control(id)}
        defined = {token for token, id in vocabulary.items() if self._kinds[id] == Kind.USER_DEFINED} - marked
        self.dialect = Dialect.of(templates, marked | defined)
        # Files list tags such as `<tool_response>` as ordinary tokens, but they give a chat its structure too.
        self.answer_tags = defined & self.dialect.markers
        tags = self.answer_tags | (defined & set(_TAG.findall(templates)))
        self.controls = {token: vocabulary[token] for token in sorted(marked | tags)}
        self.markers = {self.controls[marker] for marker in self.dialect.markers if marker in self.controls}
        self._control = any_of(self.controls)

        # The library knows a control token only by an alias that nobody can guess, so it cannot make one of any text.
        secret = secrets.token_hex(12)
        self._aliases = {token: f"{_NO_CHARACTER}{secret}{id}{_NO_CHARACTER}" for token, id in self.controls.items()}
        self._core = _build(described, self._aliases, {token: vocabulary[token] for token in marked | defined})

    def encode(self, text: str, reveal: Callable[[str], str] = str, chat: bool = False) -> list[int]:
        """Of a whole text, which starts with BOS if the model expects that. A `chat` is what the template wrote."""
        try:
            text.encode()
        except (AttributeError, UnicodeError):
            raise GraphkilnError(f"cannot tokenize {text!r:.60}: it is not Unicode text") from None
        ids, opening = self.split(text, reveal), self.opening
        return ids if ids[: len(opening)] == opening or (chat and not self._opens_chats) else opening + ids

    def split(self, text: str, reveal: Callable[[str], str] = str) -> list[int]:
        """What lies between the control tokens goes through `reveal`, and is then plain text, whatever it spells."""
        pieces, start = [], 0
        for control in self._control.finditer(text):
            pieces += [reveal(text[start : control.start()]), self._aliases[control[0]]]
            start = control.end()
        text = "".join([*pieces, reveal(text[start:])])
        # Only the library's call for batches lets other threads run, and it starts threads of its own.
        with _blaming_the_file():
            encoding = self._core.encode_batch([text])[0] if len(text) > _LONG_TEXT else self._core.encode(text)
        return [id for id in encoding.ids if id < len(self._tokens)]

    def _is_control(self, id: int) -> bool:
        if self._kinds[id] == Kind.USER_DEFINED:
            return id in self.ends or bool(_LOOKS_LIKE_CONTROL.fullmatch(self._tokens[id]))
        return self._kinds[id] in (Kind.CONTROL, Kind.UNKNOWN)

    def decode(
        self, ids: Iterable[int], special: bool = False, first: bool = True, shown: Container[int] = ()
    ) -> Iterator[str]:
        """Text, as soon as its characters are whole. With `first`, the ids start a text, and do not continue one.

        With `special`, all control tokens are written, and otherwise those in `shown`.
        """
        decoder, prefixed = codecs.getincrementaldecoder("utf-8")("replace"), first and self._prefixed
        for id in ids:
            if text := decoder.decode(self.spelling(id, special or id in shown)):
                yield text.removeprefix(" ") if prefixed else text
                prefixed = False
        if rest := decoder.decode(b"", final=True):
            yield rest

    def spelling(self, id: int, special: bool = False) -> bytes:
        """The bytes that a token writes. A model may have more rows of logits than there are tokens."""
        if id >= len(self._tokens):
            return b""
        token = self._tokens[id]
        match self._kinds[id], self._script:
            case Kind.NORMAL, Script.BYTES:
                return b"".join(_BYTES.get(char) or char.encode() for char in token)
            case Kind.NORMAL, Script.WORDS:
                return f" {token}".encode()
            case Kind.NORMAL | Kind.USER_DEFINED, Script.PIECES if token not in self.controls:
                return token.replace(SPACE, " ").encode()
            case Kind.BYTE, _:
                return BYTE_TOKENS.get(token, b"")
            case Kind.NORMAL | Kind.USER_DEFINED, _:
                return token.encode()
            case Kind.CONTROL | Kind.UNKNOWN, _ if special:
                return token.encode()
        return b""


def _has_files(metadata: dict[str, Any]) -> bool:
    files = metadata.get("files")
    return isinstance(files, dict) and all(isinstance(text, str) for text in files.values())


def _build(described: Description, aliases: Mapping[str, str], added: Mapping[str, int]) -> Any:
    """Through the format of `tokenizer.json`, which is the same before and after the library's 1.0. Its API is not."""
    model = described.stages["model"]
    vocabulary = {aliases.get(token, token): id for token, id in model["vocab"].items()}
    merges = [merge for merge in model["merges"] if aliases.keys().isdisjoint((*merge, "".join(merge)))]
    for merge in merges:
        if len(merge) != 2 or not (merge[0] in vocabulary and merge[1] in vocabulary and "".join(merge) in vocabulary):
            raise _damaged(f"the merge {' '.join(merge)!r:.60} does not make a token of two others")
    model = model | {"vocab": vocabulary, "merges": merges}
    if isinstance(unknown := model.get("unk_token"), str):
        model["unk_token"] = aliases.get(unknown, unknown)

    exactly, entries = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False), []
    for token, id in added.items():
        entry = {"id": id, "content": token, **exactly, **described.matching.get(id, {})}
        if token in aliases:  # It must be found wherever it stands.
            entry |= {"content": aliases[token], "single_word": False, "normalized": False}
        entries.append(entry)
    whole = {"version": "1.0", "added_tokens": entries, **described.stages, "model": model}
    with _blaming_the_file():
        core = tokenizers.Tokenizer.from_str(json.dumps(whole))
    return core.compile() if hasattr(core, "compile") else core  # From 1.0, only a compiled one encodes.


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    """The library raises a bare `Exception` for what it is given. Any other is a fault of its own, or of ours."""
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise _damaged(re.sub(r" at line \d+ column \d+$", "", str(error))[:200]) from None


def _damaged(why: str) -> GraphkilnError:
    return GraphkilnError(f"the model's tokenizer is damaged: {why}")
