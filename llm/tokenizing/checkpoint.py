"""The tokenizer of a checkpoint: `tokenizer.json`, and what the files beside it say of chats and of generating."""

from collections.abc import Iterator, Mapping
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import parse_json, reading
from graphkiln.frontends.checkpoints import names
from graphkiln.llm.tokenizing.conventions import ending_ids
from graphkiln.llm.tokenizing.description import BYTE_TOKENS, SPACE, Description, Kind, Script, Stages

Files = Mapping[str, str]  # Their texts, by their names.
_Object = dict[str, Any]

_MAX_ID = 1 << 22
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")
_DECODERS = ("ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip")
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}


def describe(files: Files) -> Description:
    if names.TOKENIZER not in files:
        raise GraphkilnError(
            f"the checkpoint has no {names.TOKENIZER}; load its tokenizer in transformers, whose save_pretrained"
            " writes one"
        )
    whole, settings = _parsed(files, names.TOKENIZER), _parsed(files, names.TOKENIZER_CONFIG)
    older = _parsed(files, names.SPECIAL_TOKENS)
    special = _special_tokens(older) | _special_tokens(settings)
    declared = {*special.values(), *_further_special_tokens(older), *_further_special_tokens(settings)}
    with reading(names.TOKENIZER_CONFIG):
        of_settings = _added_in_settings(settings)
    with reading(names.TOKENIZER):
        model = _model(whole.get("model"))
        added = _with_settings(_added(whole.get("added_tokens") or []), of_settings)
        added = _declared_only(declared, model["vocab"]) | added
        model["vocab"] |= {entry["content"]: id for id, entry in added.items()}
        tokens, kinds = _tokens(model, added, special)
        script, prefixed = _script(whole)
        opening = _opening(whole.get("post_processor"), len(tokens))
    controls = {token: id for id, token in enumerate(tokens) if kinds[id] == Kind.CONTROL}
    ends = ending_ids(controls, {}) | _stated_ends(files)
    if special.get("eos_token") in model["vocab"]:
        ends.add(model["vocab"][special["eos_token"]])
    templates = _templates(files, settings)
    return Description(
        tokens,
        kinds,
        {"normalizer": whole.get("normalizer"), "pre_tokenizer": whole.get("pre_tokenizer"), "model": model},
        script,
        prefixed,
        opening,
        opens_chats=False,
        ends=ends,
        special=special,
        template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        matching={id: {key: bool(entry.get(key)) for key in _MATCHING} for id, entry in added.items()},
    )


def sampling(files: Files) -> dict[str, Any]:
    given = _parsed(files, names.GENERATION)
    if given.get("do_sample") is False:
        given["temperature"] = 0
    return {name: given[key] for key, name in _SAMPLING_KEYS.items() if given.get(key) is not None}


def _parsed(files: Files, name: str) -> _Object:
    with reading(name):
        content: _Object = parse_json(files.get(name, "{}"))
    return content


def _is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < _MAX_ID


def _model(model: Any) -> _Object:
    """With its merges as pairs. The oldest files do not name its type."""
    if not isinstance(model, dict):
        raise GraphkilnError("it has no model")
    kind = model.setdefault("type", "BPE" if "merges" in model else None)
    if kind not in ("BPE", "WordLevel"):
        raise GraphkilnError(f"a model of the type {kind!r:.40} is not supported; graphkiln has BPE and WordLevel")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise GraphkilnError("tokens that mark the middle or the end of a word are not supported")
    vocabulary, merges = model.get("vocab"), model.get("merges", [])
    if not isinstance(vocabulary, dict) or not all(map(_is_id, vocabulary.values())):
        raise GraphkilnError(f"its vocab must map tokens to ids below {_MAX_ID}")
    if not isinstance(merges, list) or not all(map(_is_merge, merges)):
        raise GraphkilnError("its merges must be a list of pairs of tokens")
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    return model | {"merges": pairs, "dropout": None}


def _is_merge(merge: object) -> bool:
    match merge:
        case str() | [str(), str()]:
            return True
    return False


def _added(entries: Any) -> dict[int, _Object]:
    for entry in entries if isinstance(entries, list) else [entries]:
        if not (isinstance(entry, dict) and _is_id(entry.get("id")) and isinstance(entry.get("content"), str)):
            raise GraphkilnError(f"an added token must have an id and a content, not be {entry!r:.80}")
    return {entry["id"]: entry for entry in entries}


def _added_in_settings(settings: _Object) -> dict[int, _Object]:
    listed = settings.get("added_tokens_decoder") or {}
    try:
        return _added([{**entry, "id": int(id)} for id, entry in listed.items()])
    except (AttributeError, TypeError, ValueError):
        raise GraphkilnError("added_tokens_decoder must map ids to tokens") from None


def _with_settings(added: dict[int, _Object], of_settings: dict[int, _Object]) -> dict[int, _Object]:
    """As in transformers, the settings add tokens, and decide how those of `tokenizer.json` are found."""
    ids, merged = {entry["content"]: id for id, entry in added.items()}, added.copy()
    for number, entry in of_settings.items():
        if (id := ids.get(entry["content"])) is None:
            merged.setdefault(number, entry)
        else:
            merged[id] = added[id] | entry | {"special": added[id].get("special") or entry.get("special")}
    return merged


def _declared_only(declared: set[str], vocabulary: Mapping[str, int]) -> dict[int, _Object]:
    """A token that the settings call special may be an ordinary one in `tokenizer.json`. Texts need each character."""
    found = (token for token in declared if token in vocabulary and len(token) > 1)
    return {vocabulary[token]: {"content": token, "special": True} for token in found}


def _special_tokens(settings: _Object) -> dict[str, str]:
    """By their roles. Those of one family, such as `image_token`, may be in an object of their own."""
    own = settings.get("extra_special_tokens")
    entries = (own if isinstance(own, dict) else {}) | settings
    return {key: token for key, entry in entries.items() if key.endswith("_token") and (token := _spelling(entry))}


def _further_special_tokens(settings: _Object) -> list[str]:
    lists = (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    return [_spelling(entry) for entries in lists if isinstance(entries, list) for entry in entries]


def _spelling(entry: object) -> str:
    match entry:
        case str(token) | {"content": str(token)}:
            return token
    return ""


def _tokens(model: _Object, added: dict[int, _Object], special: dict[str, str]) -> tuple[list[str], list[int]]:
    count = max(model["vocab"].values(), default=-1) + 1
    tokens, kinds = [""] * count, [int(Kind.UNUSED)] * count
    for token, id in model["vocab"].items():
        tokens[id] = token
        kinds[id] = Kind.BYTE if model.get("byte_fallback") and token in BYTE_TOKENS else Kind.NORMAL
    named = set(special.values())
    for id, entry in added.items():
        if id < count:
            kinds[id] = Kind.CONTROL if entry.get("special") or entry["content"] in named else Kind.USER_DEFINED
    return tokens, kinds


def _steps(stage: Any, key: str) -> Iterator[_Object]:
    """Those of a stage that may be a sequence of others, which it lists under `key`."""
    if isinstance(stage, dict) and isinstance(stage.get(key), list):
        for inner in stage[key]:
            yield from _steps(inner, key)
    elif isinstance(stage, dict):
        yield stage


def _script(whole: Stages) -> tuple[Script, bool]:
    """Also whether a text's first space is dropped. The library's decoder cannot give the bytes of one token."""
    steps = list(_steps(whole.get("decoder"), "decoders"))
    for step in steps:
        replaces_other = step.get("type") == "Replace" and step.get("pattern") != {"String": SPACE}
        if step.get("type") not in _DECODERS or replaces_other or step.get("replacement", SPACE) != SPACE:
            raise GraphkilnError(f"the decoder {step!r:.100} is not supported")
    steps = steps or list(_steps(whole.get("pre_tokenizer"), "pretokenizers"))
    by_type = {str(step.get("type")): step for step in steps}
    if "ByteLevel" in by_type:
        return Script.BYTES, False
    if metaspace := by_type.get("Metaspace"):
        return Script.PIECES, metaspace.get("prepend_scheme") != "never" and metaspace.get("add_prefix_space", True)
    if whole.get("decoder"):
        return Script.PIECES, bool(by_type.get("Strip", {}).get("start"))
    return Script.WORDS, True


def _opening(processor: Any, count: int) -> list[int]:
    """What the post-processor puts before a text. A prompt is to be continued, so nothing comes after it."""
    ids: list[int] = []
    try:
        for step in _steps(processor, "processors"):
            if "cls" in step:
                ids = [step["cls"][1], *ids]
            elif "single" in step:
                text = ["Sequence" in piece for piece in step["single"]].index(True)
                tokens = [step["special_tokens"][piece["SpecialToken"]["id"]] for piece in step["single"][:text]]
                ids = [id for token in tokens for id in token["ids"]] + ids
    except (LookupError, TypeError, ValueError):
        raise GraphkilnError("its post_processor is malformed") from None
    if not all(_is_id(id) and id < count for id in ids):
        raise GraphkilnError(f"its post_processor adds {ids!r:.60}, which are not all ids of its tokens")
    return ids


def _stated_ends(files: Files) -> set[int]:
    """The first file that names any has them all."""
    config = _parsed(files, names.CONFIG)
    places = [
        (names.GENERATION, _parsed(files, names.GENERATION)),
        (names.CONFIG, config),
        (names.CONFIG, config.get("text_config") or {}),
    ]
    for name, settings in places:
        if (given := settings.get("eos_token_id")) is not None:
            ids = given if isinstance(given, list) else [given]
            if not all(type(id) is int for id in ids):
                raise GraphkilnError(f"{name}: eos_token_id must be an id or a list of them, not {given!r:.60}")
            return set(filter(_is_id, ids))
    return set()


def _templates(files: Files, settings: _Object) -> dict[str, str]:
    """By name. As in transformers, files of their own replace those in the settings, and line ends do not count."""
    own = {"default": names.TEMPLATE, "tool_use": names.TOOL_TEMPLATE}
    if found := {name: files[file].replace("\r\n", "\n") for name, file in own.items() if file in files}:
        return found
    if settings.get("chat_template"):
        return _named(settings["chat_template"], names.TOKENIZER_CONFIG)
    return _named(_parsed(files, names.PROCESSOR_TEMPLATE).get("chat_template") or {}, names.PROCESSOR_TEMPLATE)


def _named(templates: Any, file: str) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates}
    if not isinstance(templates, dict) or not all(isinstance(text, str) for text in templates.values()):
        raise GraphkilnError(f"{file}: chat_template must be a template, or a list of names and templates")
    return templates
