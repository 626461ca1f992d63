"""The tokenizer that a GGUF file's metadata describes."""

import codecs
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from tokenizers.models import BPE

from graphkiln.base.errors import GraphkilnError


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the pieces of the one before.
    whole_words: bool = False  # A piece that is in the vocabulary is one token, whatever the merges say.
    bos: bool = False  # Unless the file says.


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = f"(?i:{_ENDINGS})" + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), PreTokenizer((_GPT4 % 3,), whole_words=True, bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_GPT4 % 1,))),
}

# Many files name only one of the tokens that end a turn or a text.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>")
_SPACE = "\u2581"  # As SentencePiece writes it.
_MAX_PIECE = 1024  # Characters. Trying each cut of a piece takes quadratic time.
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}

# Byte-level BPE writes a visible byte as itself, and the others, in order, as the characters from 256 up.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTES = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + place): bytes([byte]) for place, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE)))
}


class Tokenizer:
    def __init__(self, metadata: dict[str, Any]) -> None:
        """`metadata` has the file's keys that start with `tokenizer.`, without that."""
        model, tokens = metadata.get("ggml.model"), metadata.get("ggml.tokens")
        if model not in ("gpt2", "llama"):
            raise GraphkilnError(f"tokenizer {model!r:.60} is not supported; graphkiln has gpt2 and llama")
        self._byte_level = model == "gpt2"
        self._prefixed = not self._byte_level and metadata.get("ggml.add_space_prefix", True)
        try:
            self._kinds = bytes(iter(metadata.get("ggml.token_type") or [Kind.NORMAL] * len(metadata["ggml.tokens"])))
            self._core, bos = _byte_level(metadata) if self._byte_level else (_pieces(metadata, self._prefixed), True)
            whole = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
            kinds = zip(tokens or (), self._kinds, strict=True)
            self._core.add_tokens([AddedToken(token, normalized=False) for token, kind in kinds if kind in whole])
        except GraphkilnError:
            raise
        except KeyError as error:
            raise GraphkilnError(f"metadata key 'tokenizer.{error.args[0]}' is missing") from None
        except Exception as error:  # The library raises nothing narrower.
            raise GraphkilnError(f"the file's tokenizer is damaged: {error}") from None
        defaults = {} if self._byte_level else {"bos": 1, "eos": 2}
        given = {
            role: metadata.get(f"ggml.{role}_token_id", defaults.get(role)) for role in ("bos", "eos", "eot", "eom")
        }
        ids = {role: id for role, id in given.items() if isinstance(id, int) and 0 <= id < len(self._kinds)}
        self._bos: int | None = ids.get("bos") if metadata.get("ggml.add_bos_token", bos) else None
        named = {id for id in map(self._core.token_to_id, _ENDS) if id is not None and self._kinds[id] != Kind.NORMAL}
        self.ends = named | {id for role, id in ids.items() if role != "bos"}
        self.special = {f"{role}_token": self._core.id_to_token(id) or "" for role, id in ids.items()}
        self.template: str | None = metadata.get("chat_template")

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except (AttributeError, UnicodeError):
            raise GraphkilnError(f"cannot tokenize {text!r:.60}: it is not Unicode text") from None
        ids: list[int] = self._core.encode(text).ids
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]

    def decode(self, ids: Iterable[int], special: bool = False, first: bool = True) -> Iterator[str]:
        """Text, as soon as its characters are whole. With `first`, the ids start a text, and do not continue one."""
        decoder, prefixed = codecs.getincrementaldecoder("utf-8")("replace"), first and self._prefixed
        for id in ids:
            if text := decoder.decode(self._spelling(id, special)):
                yield text.removeprefix(" ") if prefixed else text
                prefixed = False
        if rest := decoder.decode(b"", final=True):
            yield rest

    def _spelling(self, id: int, special: bool) -> bytes:
        """A model may have more rows of logits than there are tokens."""
        token: str = self._core.id_to_token(id) or ""
        match self._kinds[id] if token else Kind.UNUSED:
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


def _byte_level(metadata: dict[str, Any]) -> tuple[tokenizers.Tokenizer, bool]:
    """Also says whether texts start with BOS by default."""
    if (pre := PRE_TOKENIZERS.get(name := str(metadata.get("ggml.pre")))) is None:
        raise GraphkilnError(f"pre-tokenizer {name!r:.60} is not supported; graphkiln has {', '.join(PRE_TOKENIZERS)}")
    vocabulary = {token: id for id, token in enumerate(metadata["ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in metadata["ggml.merges"]]
    for merge in merges:
        if "".join(merge) not in vocabulary:  # The library would panic.
            raise ValueError(f"the merge {' '.join(merge)!r:.60} makes no token")
    core = tokenizers.Tokenizer(BPE(vocabulary, merges, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return core, pre.bos


def _pieces(metadata: dict[str, Any], prefixed: bool) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the piece with the best score, so each cut of a piece is a merge."""
    vocabulary = {token: id for id, token in enumerate(metadata["ggml.tokens"])}
    if (longest := max(map(len, vocabulary))) > _MAX_PIECE:
        raise GraphkilnError(f"the file's tokenizer has a token of {longest} characters, and the limit is {_MAX_PIECE}")
    cuts = (
        (-score, -cut, cut - len(token), (token[:cut], token[cut:]))
        for token, score in zip(metadata["ggml.tokens"], metadata["ggml.scores"], strict=True)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    core = tokenizers.Tokenizer(BPE(vocabulary, [cut[-1] for cut in sorted(cuts)], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    )
    return core
