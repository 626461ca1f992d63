"""The tokenizer that a GGUF file's metadata describes."""

import re
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.tokenizing.conventions import ENDING_ROLES, PRE_TOKENIZERS, PreTokenizer, ending_ids
from graphkiln.llm.tokenizing.description import BYTE_TOKENS, SPACE, Description, Kind, Script, Stages

_MAX_PIECE = 1024  # Characters. Trying each cut of a piece takes quadratic time.
_PHI3 = re.compile(r"phi-?3|\bphi 3", re.IGNORECASE)
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


def describe(metadata: dict[str, Any]) -> Description:
    """`metadata` has the file's keys that start with `tokenizer.`, without that, and the `model_name`."""
    if (model := metadata.get("ggml.model")) not in ("gpt2", "llama", "gemma4"):
        raise GraphkilnError(f"tokenizer {model!r:.60} is not supported; graphkiln has gpt2, llama and gemma4")
    tokens: list[str] = _list(metadata, "tokens", str)
    kinds: list[int] = [Kind.NORMAL] * len(tokens)
    if metadata.get("ggml.token_type"):
        kinds = _list(metadata, "token_type", int, len(tokens))
    vocabulary = {token: id for id, token in enumerate(tokens)}
    defaults = {"bos": 1, "eos": 2} if model == "llama" else {}
    given = {role: metadata.get(f"ggml.{role}_token_id", defaults.get(role)) for role in ("bos", *ENDING_ROLES)}
    ids = {role: id for role, id in given.items() if isinstance(id, int) and 0 <= id < len(tokens)}

    prefixed = model != "gpt2" and bool(metadata.get("ggml.add_space_prefix", model == "llama"))
    if model == "gpt2":
        pre = _pre_tokenizer(metadata)
        stages, adds_bos = _byte_level(pre, vocabulary, _merges(metadata)), metadata.get("ggml.add_bos_token", pre.bos)
    elif model == "llama":
        stages = _pieces(tokens, vocabulary, _merges_by_score(metadata, tokens, vocabulary), prefixed)
        adds_bos = metadata.get("ggml.add_bos_token", True)
    else:  # The first files of Gemma 4 wrongly say that it takes no BOS.
        stages, adds_bos = _pieces(tokens, vocabulary, _merges(metadata), prefixed), True
    return Description(
        tokens,
        kinds,
        stages,
        script=Script.BYTES if model == "gpt2" else Script.PIECES,
        prefixed=prefixed,
        opening=[ids["bos"]] if adds_bos and "bos" in ids else [],
        opens_chats=True,
        ends=ending_ids(vocabulary, ids),
        special={f"{role}_token": tokens[id] for role, id in ids.items()},
        template=metadata.get("chat_template"),
        tool_template=metadata.get("chat_template.tool_use"),
        matching=_matching(metadata, tokens, kinds),
    )


def sampling(metadata: dict[str, Any]) -> dict[str, Any]:
    given = metadata.get("sampling", {})
    return {name: given[key] for key, name in _SAMPLING_KEYS.items() if key in given}


def _list(metadata: dict[str, Any], name: str, kind: Any, length: int | None = None) -> list[Any]:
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


def _matching(metadata: dict[str, Any], tokens: list[str], kinds: list[int]) -> dict[int, dict[str, bool]]:
    """Phi-3's added tokens take along the blanks after them. GGUF cannot say so, so the model's name must tell."""
    if not _PHI3.search(str(metadata.get("model_name"))):
        return {}
    added = (id for id, kind in enumerate(kinds) if kind in (Kind.CONTROL, Kind.USER_DEFINED, Kind.UNKNOWN))
    return {id: {"rstrip": True} for id in added if tokens[id] not in ("<unk>", "<s>", "<|endoftext|>")}


def _pre_tokenizer(metadata: dict[str, Any]) -> PreTokenizer:
    name = str(metadata.get("ggml.pre") or "default")
    if name not in PRE_TOKENIZERS:
        raise GraphkilnError(f"pre-tokenizer {name!r:.60} is not supported; graphkiln has {', '.join(PRE_TOKENIZERS)}")
    return PRE_TOKENIZERS[name]


def _merges(metadata: dict[str, Any]) -> list[list[str]]:
    return [merge.split(" ") for merge in _list(metadata, "merges", str)]


def _merges_by_score(metadata: dict[str, Any], tokens: list[str], vocabulary: dict[str, int]) -> list[list[str]]:
    """SentencePiece joins the neighbours that make the piece with the best score, so each cut of a piece is a merge."""
    if (longest := max(map(len, tokens), default=0)) > _MAX_PIECE:
        raise GraphkilnError(f"the file's tokenizer has a token of {longest} characters, and the limit is {_MAX_PIECE}")
    cuts = (
        (-score, -cut, cut - len(token), [token[:cut], token[cut:]])
        for token, score in zip(tokens, _list(metadata, "scores", int | float, len(tokens)), strict=True)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    )
    return [cut[-1] for cut in sorted(cuts)]


def _byte_level(pre: PreTokenizer, vocabulary: dict[str, int], merges: list[list[str]]) -> Stages:
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in pre.patterns]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if pre.composed else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre.whole_words},
    }


def _pieces(tokens: list[str], vocabulary: dict[str, int], merges: list[list[str]], prefixed: bool) -> Stages:
    # The library wants a token for every byte. Those that the file lacks get ids past its own, which `encode` drops.
    padded = {token: id for id, token in enumerate(BYTE_TOKENS, len(tokens))} | vocabulary
    prefix = {"type": "Prepend", "prepend": SPACE}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [prefix, spaces] if prefixed else [spaces]},
        "model": {"type": "BPE", "vocab": padded, "merges": merges, "byte_fallback": True},
    }
