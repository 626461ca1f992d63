"""Reads ONNX files, and the tensors in and beside them."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto, numpy_helper

from graphkiln.base.digest import digest
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder
from graphkiln.ir.dtypes import Array, DType, as_dtype


def parse_model(data: bytes) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        model.Clear()
    if not model.HasField("graph") or not model.opset_import:
        if data.startswith(b"version https://git-lfs"):
            raise GraphkilnError("this is a Git LFS pointer, not the model; run `git lfs pull`")
        raise GraphkilnError(
            "this is not an ONNX model, or it is truncated or nested too deeply; download or export it again"
        )
    return model


def digest_model(model: ModelProto) -> str:
    """Part by part, because a model with its external data loaded may be too large to serialise whole."""
    graph = model.graph
    sections = (model.opset_import, model.functions, graph.input, graph.output, graph.node, graph.initializer)
    return digest(graph.name, *(digest(*(digest(part.SerializeToString()) for part in parts)) for parts in sections))


def element_type(code: int) -> DType:
    try:
        return as_dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, GraphkilnError):
        known = code in TensorProto.DataType.values()
        raise GraphkilnError(f"type {TensorProto.DataType.Name(code) if known else code} is not supported") from None


def external_digests(model: ModelProto, folder: Folder) -> dict[str, str]:
    """Of the files that hold the model's external data, by their names in `folder`."""
    locations = {_locate(tensor, folder)[0] for tensor in _tensors(model) if _is_external(tensor)}
    return {location: folder.digest_of(location) for location in sorted(locations)}


def external_locations(model: ModelProto) -> list[str]:
    """The names of those files, whether they are there or not."""
    return sorted({_location(tensor) for tensor in _tensors(model) if _is_external(tensor)})


def read_tensor(tensor: TensorProto, folder: Folder | None) -> Array:
    dtype = element_type(tensor.data_type)
    try:
        if any(dim < 0 for dim in tensor.dims):
            raise ValueError("it has a negative dimension")
        if not _is_external(tensor):
            return numpy_helper.to_array(tensor).view(dtype)
        if folder is None:
            raise ValueError("its data is in another file; pass the model's path, or load it with onnx.load")
        location, offset = _locate(tensor, folder)
        count = int(np.prod(tensor.dims, dtype=object))
        if (folder.path / location).stat().st_size < offset + count * dtype.itemsize:
            raise ValueError(f"{location} is truncated")
        values = np.fromfile(folder.path / location, dtype, count, offset=offset)
        folder.digest_of(location)  # It raises if the file has changed.
        return values.reshape(tensor.dims)
    except (OSError, ValueError, TypeError) as error:
        raise GraphkilnError(f"cannot read tensor {tensor.name!r}: {error}") from None


def read_packed(tensor: TensorProto, bits: int, folder: Folder | None) -> Array:
    """The bytes of a tensor whose elements are narrower than one."""
    packed = TensorProto()
    packed.CopyFrom(tensor)
    packed.data_type = TensorProto.UINT8
    packed.dims[:] = [min(tensor.dims) if min(tensor.dims, default=0) < 0 else -(-math.prod(tensor.dims) * bits // 8)]
    return read_tensor(packed, folder)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    for attribute in attributes:  # It grows by those of each inner graph.
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.g.initializer
        attributes += [inner for node in attribute.g.node for inner in node.attribute]


def _is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _location(tensor: TensorProto) -> str:
    location = _entries(tensor).get("location", "")
    if Path(location).is_absolute() or ".." in Path(location).parts or "\0" in location:
        raise GraphkilnError(f"tensor {tensor.name!r} has its data in {location!r}, outside the model's folder")
    return location


def _locate(tensor: TensorProto, folder: Folder) -> tuple[str, int]:
    location, offset = _location(tensor), _entries(tensor).get("offset", "0")
    if not (folder.path / location).is_file():
        raise GraphkilnError(f"tensor {tensor.name!r} has its data in {location!r}, which is not beside the model")
    if not offset.isdecimal():
        raise GraphkilnError(f"tensor {tensor.name!r} has its data at offset {offset!r}, which is no position")
    return location, int(offset)
