"""What a session says of its model: the inputs, the outputs and the metadata, in onnxruntime's terms."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Length = int | str | None

_NO_VERSION = 2**63 - 1
_MAX_SHAPE_BYTES = 1024  # A larger constant is no shape, so inference does not read it.


class NodeArg:
    def __init__(self, name: str, type: str, shape: Sequence[Length]) -> None:
        self.name, self.type, self._shape = name, type, tuple(shape)

    @property
    def shape(self) -> list[Length]:
        """A new list each time, since callers fill in its lengths."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    initializers: list[NodeArg]  # Those that a call may override.
    metadata: ModelMetadata

    def with_lengths(self, lengths: Mapping[Any, int]) -> "Description":
        def fixed(args: list[NodeArg]) -> list[NodeArg]:
            return [NodeArg(x.name, x.type, [lengths.get(length, length) for length in x.shape]) for x in args]

        return Description(fixed(self.inputs), fixed(self.outputs), fixed(self.initializers), self.metadata)

    def to_json(self) -> bytes:
        return json.dumps(self, default=lambda arg: (arg.name, arg.type, arg.shape)).encode()


def from_json(data: bytes) -> Description:
    *groups, metadata = json.loads(data)
    inputs, outputs, initializers = ([NodeArg(*arg) for arg in group] for group in groups)
    return Description(inputs, outputs, initializers, ModelMetadata(*metadata))


def of_session(session: Any) -> Description:
    """A copy of what onnxruntime says, whose own objects would keep the session alive."""
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    inputs, outputs, initializers = ([NodeArg(x.name, x.type, x.shape) for x in group] for group in groups)
    metadata = session.get_modelmeta()
    return Description(
        inputs, outputs, initializers, ModelMetadata(*(getattr(metadata, n) for n in ModelMetadata._fields))
    )


def of_model(model: Any) -> Description:
    """This drops the model's large weights."""
    graph, constants = model.graph, {tensor.name for tensor in model.graph.initializer}
    overridable = constants if model.ir_version >= 4 else set()  # Before that, every constant had to be an input.
    return Description(
        [_declared(info) for info in graph.input if info.name not in constants],
        _outputs(model),
        [_declared(info) for info in graph.input if info.name in overridable],
        ModelMetadata(
            producer_name=_text(model.producer_name),
            graph_name=_text(graph.name),
            graph_description=_text(graph.doc_string),
            domain=_text(model.domain),
            description=_text(model.doc_string),
            version=model.model_version if model.HasField("model_version") else _NO_VERSION,
            custom_metadata_map={_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        ),
    )


def _outputs(model: Any) -> list[NodeArg]:
    """As the file declares them. Like onnxruntime, this adds the lengths that ONNX's shape inference finds."""
    from onnx import checker, shape_inference

    declared = [_declared(info) for info in model.graph.output]
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > _MAX_SHAPE_BYTES:
            tensor.ClearField("raw_data")
    values = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    dims = [dim for info in values for dim in info.type.tensor_type.shape.dim]
    for dim in dims:
        if dim.dim_value < 0:
            dim.Clear()
    names = {dim.dim_param for dim in dims}
    try:
        inferred = shape_inference.infer_shapes(model).graph.output
    except (shape_inference.InferenceError, checker.ValidationError):
        return declared
    found = []
    for own, other in zip(declared, map(_declared, inferred), strict=True):
        shape = [length if isinstance(length, int) or length in names else None for length in other.shape]
        found.append(NodeArg(own.name, other.type, shape or own.shape))
    return found


def _declared(info: Any) -> NodeArg:
    from onnx import TensorProto

    tensor = info.type.tensor_type
    return NodeArg(
        info.name,
        f"tensor({TensorProto.DataType.Name(tensor.elem_type).lower()})",
        list(map(_length, tensor.shape.dim)),
    )


def _length(dim: Any) -> Length:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return _text(dim.dim_param) or None


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
