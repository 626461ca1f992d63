"""A checkpoint as transformers saves it: `config.json`, and one or more safetensors files."""

import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.mapping import check_files
from graphkiln.base.reading import reading
from graphkiln.frontends.checkpoints.checkpoint import Checkpoint, Locate, Matrix, Naming, squeezed
from graphkiln.frontends.checkpoints.config import JsonConfig
from graphkiln.frontends.checkpoints.names import CONFIG, INDEX, WEIGHTS
from graphkiln.frontends.checkpoints.tensor_file import Stored, map_tensors, parse_object
from graphkiln.ir.dtypes import Array
from graphkiln.ir.quantized import GGUF_FORMATS, dequantize

_ROLE = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<stem>.*?)(?P<suffix>\.weight|\.bias|)")
_SHARD = re.compile(r"[\w.+=-]+\.safetensors", re.ASCII)


def open_folder(locate: Locate) -> "FolderCheckpoint":
    """Only the config is located at once, so a model that is refused for it is not downloaded.

    For a file that the model lacks, `locate` raises `FileNotFoundError` or gives a path at which there is none.
    """
    if not (path := _find(locate, CONFIG)):
        raise GraphkilnError(f"there is no {CONFIG}, so this is not a checkpoint of transformers")
    with reading(CONFIG):
        whole = JsonConfig(parse_object(path.read_bytes()))
    return FolderCheckpoint(whole, cache(partial(_map_shards, locate)), Naming({}))


class FolderCheckpoint(Checkpoint):
    """The `config` of a multimodal model is that of its text part, and `whole` is all of the file."""

    config: JsonConfig
    is_gguf = False

    def __init__(self, whole: JsonConfig, tensors: Callable[[], dict[str, Stored]], naming: Naming) -> None:
        self.whole, self._all_tensors, self._naming = whole, tensors, naming
        self.architecture = whole.get("model_type")
        if not isinstance(self.architecture, str):
            raise whole.invalid("model_type", "name the model's architecture")
        text = whole.section("text_config") if whole.get("text_config") else whole
        self.config = JsonConfig({**naming.defaults, **text.values}, text.prefix)
        # The output's weight is no part of the text model, so the whole may tie it too.
        if text is not whole and whole.flag("tie_word_embeddings", True):
            self.config.values["tie_word_embeddings"] = True
        for config in (whole, text):
            if config.get("quantization_config"):
                _check_quantization(config.section("quantization_config"))
            config.require("quantization", "MLX's quantization", None)

    @property
    def quantized(self) -> bool:
        return bool(self.whole.get("quantization_config"))

    def named(self, naming: Naming) -> "FolderCheckpoint":
        return FolderCheckpoint(self.whole, self._all_tensors, naming)

    def has(self, role: str) -> bool:
        return any(name.format(0) in self._unread for name in self._names(role))

    def shape(self, role: str) -> tuple[int, ...]:
        return self._unread[self._name(role).format(0)].shape

    def matrix(self, role: str, *shape: int) -> Matrix:
        name = self._name(role)
        if name.endswith("_blocks"):
            return self._mxfp4(name, shape)
        if "{}" not in name:
            return self._floats(name, shape)
        experts = [self._floats(name.format(number), shape[1:]) for number in range(shape[0])]
        if len({expert.format for expert in experts}) > 1:
            raise GraphkilnError(f"the tensors {name.format('*')!r} differ in type")
        stack = np.stack([expert.blocks for expert in experts])
        check_files(expert.blocks for expert in experts)
        return Matrix(stack, experts[0].format)

    def values(self, role: str, *shape: int) -> Array:
        found = self.shape(role)
        blocks, format = self._floats(self._name(role), found if squeezed(found) == squeezed(shape) else shape)
        return dequantize(blocks, GGUF_FORMATS[format]).reshape(shape)

    def skip(self, role: str) -> None:
        for name in self._names(role):
            self._unread.pop(name, None)

    def unread(self) -> list[str]:
        return [name for name in self._unread if not re.search(self._naming.ignored, name)]

    @cached_property
    def _unread(self) -> dict[str, Stored]:
        return self._all_tensors().copy()

    def _names(self, role: str) -> Iterator[str]:
        """What a role may be called. A name still has `{}` if each expert is a tensor."""
        match = _ROLE.fullmatch(role)
        assert match
        layer, stem, suffix = match.groups()
        stems = self._naming.tensors.get(f"blk.{{}}.{stem}" if layer else stem, ())
        for stem in [stems] if isinstance(stems, str) else stems:
            for prefix in self._naming.prefixes:
                name = prefix + stem.replace("{}", layer or "", 1)
                # A module has a `weight` and a `bias`. A bare parameter has no suffix, but for those of gpt-oss.
                yield name + suffix
                yield from (name + bare for bare in {".weight": ("", "_blocks"), ".bias": ("_bias",)}.get(suffix, ()))

    def _name(self, role: str) -> str:
        for name in self._names(role):
            if name.format(0) in self._unread:
                return name
        raise GraphkilnError(f"tensor {next(self._names(role), role).format(0)!r} is missing")

    def _take(self, name: str, shape: tuple[int, ...], *dtypes: str) -> Stored:
        if (tensor := self._unread.pop(name, None)) is None:
            raise GraphkilnError(f"tensor {name!r} is missing")
        if tensor.dtype not in dtypes:
            raise GraphkilnError(
                f"tensor {name!r} has type {tensor.dtype:.20}, which is not supported; it must be {' or '.join(dtypes)}"
            )
        if tensor.shape != shape:
            raise GraphkilnError(f"tensor {name!r} has shape {[*tensor.shape]}, but the config makes it {[*shape]}")
        return tensor

    def _floats(self, name: str, shape: tuple[int, ...]) -> Matrix:
        tensor = self._take(name, shape, "F32", "F16", "BF16")
        if not len(tensor.data):
            raise GraphkilnError(f"tensor {name!r} is empty")
        return Matrix(tensor.data.reshape(*shape[:-1], -1), tensor.dtype.lower())

    def _mxfp4(self, name: str, shape: tuple[int, ...]) -> Matrix:
        """transformers has neighbours in one byte, and the scales apart. A GGUF block has its scale, and two halves."""
        *rows, columns = shape
        if columns % 32:
            raise GraphkilnError(f"tensor {name!r} cannot have rows of {columns} values in blocks of 32")
        codes = self._take(name, (*rows, columns // 32, 16), "U8").data.reshape(rows[0], -1, 16)
        scales = self._take(name.removesuffix("blocks") + "scales", (*rows, columns // 32), "U8").data
        blocks = np.empty((*codes.shape[:-1], 17), np.uint8)
        blocks[..., 0] = scales.reshape(codes.shape[:-1])
        for source, target in zip(codes, blocks, strict=True):  # By experts, which keeps the temporaries small.
            first, second = source[:, :8], source[:, 8:]
            target[:, 1::2] = first & 0x0F | second << 4
            target[:, 2::2] = first >> 4 | second & 0xF0
        check_files([codes, scales])
        return Matrix(blocks.reshape(*rows, -1), "mxfp4")


def _check_quantization(config: JsonConfig) -> None:
    if (method := config.get("quant_method")) != "mxfp4":
        raise GraphkilnError(
            f"the weights are quantized by {method!r:.40}, which is not supported ({config.spelled('quant_method')});"
            " use the unquantized checkpoint or a GGUF file"
        )


def _find(locate: Locate, name: str) -> Path | None:
    try:
        path = locate(name)
    except FileNotFoundError:
        return None
    return path if path.exists() else None


def _map_shards(locate: Locate) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in weight_files(locate):
        if not (path := _find(locate, name)):
            raise GraphkilnError(f"{name} is missing, though {INDEX} lists it")
        with reading(name):
            shard = map_tensors(path)
            if repeated := shard.keys() & tensors.keys():
                raise GraphkilnError(f"this is a shard of another model: an earlier one has {min(repeated)!r:.200} too")
        tensors |= shard
    return tensors


def weight_files(locate: Locate) -> list[str]:
    if _find(locate, WEIGHTS):
        return [WEIGHTS]
    if not (path := _find(locate, INDEX)):
        raise GraphkilnError(f"there is neither {WEIGHTS} nor {INDEX}; weights in other formats are not read")
    with reading(INDEX):
        names = JsonConfig(parse_object(path.read_bytes())).section("weight_map").values.values()
        for name in names:
            if not isinstance(name, str) or not _SHARD.fullmatch(name):
                raise GraphkilnError(f"{name!r:.80} is not the name of a safetensors file in the model's folder")
    return sorted(set(names))
