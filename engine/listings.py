"""What the names of a repository's files tell: which GGUF file a tag means, and what to open in place of a folder."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from graphkiln.base.errors import GraphkilnError
from graphkiln.engine.addresses import Address
from graphkiln.frontends.checkpoints.names import CONFIG, INDEX, WEIGHTS

_PART = re.compile(r"-(\d{5})-of-\d{5}$")
_COMPANION = re.compile(r"mmproj|^imatrix|^(mtp|eagle3|dflash|dspark)-")  # These lie beside a model, and are none.
_QUANTIZATION = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?16|FP?32|[MN][XV]FP4\w*))(?=$|[-./])", re.I)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")
_SHOWN = 30


def file_with_tag(address: Address, names: Iterable[str]) -> str:
    """The GGUF file, or its first part, that has the address's tag as a whole word of its path, in either case."""
    models, tag = _gguf_models(names), str(address.tag)
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    found = [name for name in models if word.search(name)]
    # `Q4_K_M` is not `UD-Q4_K_M` where both are there, and a model may be there both whole and in parts.
    found = [name for name in found if _tag_of(name) == tag.upper()] or found
    found = [name for name in found if _stem(name) + ".gguf" == name or _stem(name) + ".gguf" not in found]
    if len(found) == 1:
        return found[0]
    if found:
        raise GraphkilnError(f"{address} fits several files; name one, as in {address / found[0]}: {_some(found)}")
    if models:
        raise GraphkilnError(f"{address} fits no file; the repository has {_some(_tags_or_names(models))}")
    raise GraphkilnError(f"{address} fits no file: the repository has no GGUF model; leave out :{tag}")


def no_checkpoint(folder: Path | Address, names: Sequence[str]) -> GraphkilnError:
    """Says what the folder has in the place of one."""
    lacks = f"{folder} has no {WEIGHTS if CONFIG in names else CONFIG}"
    if inner := [name.removesuffix(f"/{CONFIG}") for name in names if _is_inner_checkpoint(name, names)]:
        return GraphkilnError(f"{lacks}; name a folder that has one, as in {folder / inner[0]}: {_some(inner)}")
    if models := _gguf_models(names):
        choices = _tags_or_names(models)
        if isinstance(folder, Address) and not folder.path.parts and choices != models:
            usual = "Q4_K_M" if "Q4_K_M" in choices else choices[0]
            return GraphkilnError(f"{lacks}; choose a GGUF file, as in {folder}:{usual}. It has {_some(choices)}")
        return GraphkilnError(f"{lacks}; name a GGUF file, as in {folder / models[0]}. It has {_some(models)}")
    if files := [name for name in names if name.lower().endswith((".onnx", ".kiln", ".gkir"))]:
        return GraphkilnError(
            f"{lacks}; name a model's file, as in {folder / min(files, key=len)}. It has {_some(files)}"
        )
    if "adapter_config.json" in names:
        return GraphkilnError(f"{lacks}: it holds an adapter, which must first be merged into its base model")
    if CONFIG in names and (pickles := [name for name in names if name.endswith(_PICKLES) and "model" in name]):
        return GraphkilnError(
            f"{lacks}, and {pickles[0]} is not read; load the model in transformers, whose save_pretrained writes one"
        )
    if not names:
        return GraphkilnError(f"{folder}: there is no such file, nor a folder with files")
    return GraphkilnError(f"{lacks}, so it is not a checkpoint. It has {_some(names)}")


def _is_inner_checkpoint(name: str, names: Sequence[str]) -> bool:
    folder, _, file = name.rpartition("/")
    return bool(folder) and file == CONFIG and (f"{folder}/{WEIGHTS}" in names or f"{folder}/{INDEX}" in names)


def _gguf_models(names: Iterable[str]) -> list[str]:
    def is_model(name: str) -> bool:
        file = name.rpartition("/")[2].lower()
        part = _PART.search(file.removesuffix(".gguf"))
        return file.endswith(".gguf") and not _COMPANION.search(file) and (not part or int(part[1]) == 1)

    return list(filter(is_model, names))


def _stem(name: str) -> str:
    return _PART.sub("", name[: -len(".gguf")])


def _tag_of(name: str) -> str | None:
    tags = _QUANTIZATION.findall(_stem(name))
    return tags[-1].upper() if tags else None


def _tags_or_names(models: list[str]) -> list[str]:
    return list(dict.fromkeys(_tag_of(name) or name for name in models))


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + rest
