"""The tokenizer that a GGUF file's metadata describes."""

import codecs
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator
from enum import IntEnum
from typing import Any

import tokenizers

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.conventions import ENDING_ROLES, PRE_TOKENIZERS, ending_ids
from graphkiln.llm.formats import Dialect, any_of


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_Stages = dict[str, Any]  # Of a tokenizer, as `tokenizer.json` has them.

_SPACE = "\u2581"  # As SentencePiece writes it.
_MAX_PIECE = 1024  # Characters. Trying each cut of a piece takes quadratic time.
_LONG_TEXT = 1 << 14  # Characters, which take some milliseconds.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>|<start_of_turn>")  # Some files do not mark these as such.
_TAG = re.compile(r"</?\w+>|\[/?\w+\]")
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}

# Byte-level BPE writes a visible byte as itself, and the others, in order, as the characters from 256 up.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTES = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + place): bytes([byte]) for place, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE)))
}


class Tokenizer:
    def __init__(self, metadata: dict[str, Any]) -> None:
        """`metadata` has the file's keys that start with `tokenizer.`, without that."""
        if (model := metadata.get("ggml.model")) not in ("gpt2", "llama"):
            raise GraphkilnError(f"tokenizer {model!r:.60} is not supported; graphkiln has gpt2 and llama")
        self._byte_level = model == "gpt2"
        self._prefixed = not self._byte_level and bool(metadata.get("ggml.add_space_prefix", True))
        self._tokens: list[str] = _list(metadata, "tokens", str)
        self._kinds: list[int] = [Kind.NORMAL] * len(self._tokens)
        if metadata.get("ggml.token_type"):
            self._kinds = _list(metadata, "token_type", int, len(self._tokens))
        vocabulary = {token: id for id, token in enumerate(self._tokens)}
        defaults = {} if self._byte_level else {"bos": 1, "eos": 2}
        given = {role: metadata.get(f"ggml.{role}_token_id", defaults.get(role)) for role in ("bos", *ENDING_ROLES)}
        ids = {role: id for role, id in given.items() if isinstance(id, int) and 0 <= id < len(self._kinds)}
        self.ends = ending_ids(vocabulary, ids)
        self.special = {f"{role}_token": self._tokens[id] for role, id in ids.items()}

        self.template: str | None = metadata.get("chat_template")
        self.tool_template: str | None = metadata.get("chat_template.tool_use") or self.template
        templates = f"{self.template} {self.tool_template}"
        marked = {token for token, id in vocabulary.items() if token and self._is_control(id)}
        defined = {token for token, id in vocabulary.items() if self._kinds[id] == Kind.USER_DEFINED} - marked
        self.dialect = Dialect.of(templates, marked | defined)
        # Files list tags such as `<tool_response>` as ordinary tokens, but they give a chat its structure too.
        self.answer_tags = defined & self.dialect.markers
        tags = self.answer_tags | (defined & set(_TAG.findall(templates)))

        # The library never sees the control tokens, so it cannot make one of any text.
        self.controls = {token: vocabulary[token] for token in sorted(marked | tags)}
        self.markers = {self.controls[marker] for marker in self.dialect.markers if marker in self.controls}
        self._control = any_of(self.controls)
        plain = {token: id for token, id in vocabulary.items() if token not in self.controls}
        added = {token: id for token, id in plain.items() if token in defined}
        if self._byte_level:
            stages, bos = _byte_level(metadata, plain, self.controls)
        else:
            stages, bos = _pieces(metadata, plain, self._prefixed), True
        self._core = _build(stages, added)
        self.bos: int | None = ids.get("bos") if metadata.get("ggml.add_bos_token", bos) else None

    def encode(self, text: str, reveal: Callable[[str], str] = str) -> list[int]:
        """Of a whole text, which starts with BOS if the model expects that."""
        try:
            text.encode()
        except (AttributeError, UnicodeError):
            raise GraphkilnError(f"cannot tokenize {text!r:.60}: it is not Unicode text") from None
        ids = self.split(text, reveal)
        return ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids]

    def split(self, text: str, reveal: Callable[[str], str] = str) -> list[int]:
        """What lies between the control tokens goes through `reveal`, and is then plain text, whatever it spells."""
        ids, start = [], 0
        for control in self._control.finditer(text):
            ids += self._plain(reveal(text[start : control.start()]))
            ids.append(self.controls[control[0]])
            start = control.end()
        return ids + self._plain(reveal(text[start:]))

    def _plain(self, text: str) -> list[int]:
        """Only the library's call for batches lets other threads run, and it starts threads of its own."""
        encoding = self._core.encode_batch([text])[0] if len(text) > _LONG_TEXT else self._core.encode(text)
        return [id for id in encoding.ids if id < len(self._tokens)]  # See `_pieces`.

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
        match self._kinds[id]:
            case Kind.NORMAL if self._byte_level:
                return b"".join(_BYTES.get(char) or char.encode() for char in token)
            case Kind.NORMAL:
                return token.replace(_SPACE, " ").encode()
            case Kind.BYTE:
                return _BYTE_TOKENS.get(token, b"")
            case Kind.USER_DEFINED:
                return token.encode()
            case Kind.CONTROL | Kind.UNKNOWN if special:
                return token.encode()
        return b""


def _list(metadata: dict[str, Any], name: str, kind: Any, length: int | None = None) -> list[Any]:
    """All that the library is given is checked here first, so what that raises is never blamed on the file."""
    key = f"'tokenizer.ggml.{name}'"
    if (items := metadata.get(f"ggml.{name}")) is None:
        raise GraphkilnError(f"metadata key {key} is missing")
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        raise _damaged(f"{key} is not a list of {'strings' if kind is str else 'numbers'}")
    if length not in (None, len(items)):
        raise _damaged(f"{key} has {len(items)} items, for {length} tokens")
    return items


def _damaged(why: str) -> GraphkilnError:
    return GraphkilnError(f"the file's tokenizer is damaged: {why}")


def _byte_level(metadata: dict[str, Any], vocabulary: dict[str, int], controls: Container[str]) -> tuple[_Stages, bool]:
    """Also says whether texts start with BOS by default."""
    name = str(metadata.get("ggml.pre") or "default")
    if (pre := PRE_TOKENIZERS.get(name)) is None:
        raise GraphkilnError(f"pre-tokenizer {name!r:.60} is not supported; graphkiln has {', '.join(PRE_TOKENIZERS)}")
    merges = [merge.split(" ") for merge in _list(metadata, "merges", str)]
    merges = [merge for merge in merges if not any(token in controls for token in (*merge, "".join(merge)))]
    for merge in merges:
        if len(merge) != 2 or not (merge[0] in vocabulary and merge[1] in vocabulary and "".join(merge) in vocabulary):
            raise _damaged(f"the merge {' '.join(merge)!r:.60} does not make a token of two others")
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in pre.patterns]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if pre.composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre.whole_words},
    }, pre.bos


def _pieces(metadata: dict[str, Any], vocabulary: dict[str, int], prefixed: bool) -> _Stages:
    """SentencePiece joins the neighbours that make the piece with the best score, so each cut of a piece is a merge."""
    if (longest := max(map(len, vocabulary), default=0)) > _MAX_PIECE:
        raise GraphkilnError(f"the file's tokenizer has a token of {longest} characters, and the limit is {_MAX_PIECE}")
    tokens = metadata["ggml.tokens"]
    cuts = (
        (-score, -cut, cut - len(token), (token[:cut], token[cut:]))
        for token, score in zip(tokens, _list(metadata, "scores", int | float, len(tokens)), strict=True)
        for cut in range(1, len(token))
        if token in vocabulary and token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    merges = [cut[-1] for cut in sorted(cuts)]
    # The library wants a token for every byte. Those that the file lacks get ids past its own, which `encode` drops.
    padded = {token: id for id, token in enumerate(_BYTE_TOKENS, len(tokens))} | vocabulary
    prefix = {"type": "Prepend", "prepend": _SPACE}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [prefix, spaces] if prefixed else [spaces]},
        "model": {"type": "BPE", "vocab": padded, "merges": merges, "byte_fallback": True},
    }


def _build(stages: _Stages, added: dict[str, int]) -> Any:
    """Through the format of `tokenizer.json`, which is the same before and after the library's 1.0. Its API is not."""
    exactly = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    entries = [{"id": id, "content": token, **exactly} for token, id in added.items() if token]
    core = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": entries, **stages}))
    return core.compile() if hasattr(core, "compile") else core  # From 1.0, only a compiled one encodes.
