"""Reads and checks the attributes and inputs that many ops have in common."""

import functools
from collections.abc import Callable, Collection, Sequence, Sized

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.onnx.call import Converter, OnnxNode, Value
from graphkiln.frontends.onnx.files import element_type
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import DType


def choice(call: OnnxNode, name: str, choices: Collection[str], default: str = "") -> str:
    if (value := str(call.attr(name, "") or default)) not in choices:
        raise GraphkilnError(f"{name} {value!r:.40} is not supported; use one of {', '.join(choices)}")
    return value


def dtype_attr(call: OnnxNode, name: str, default: DType) -> DType:
    return element_type(code) if (code := call.attr(name, 0)) else default


def of_rank(call: OnnxNode, position: int, *ranks: int) -> Tensor:
    if (x := call[position]).ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise GraphkilnError(f"input {call.proto.input[position]!r} must have rank {wanted}, not be {x}")
    return x


def distinct_axes(x: Tensor, given: Sequence[int]) -> list[int]:
    """All of them, if none is given."""
    axes = [resolve_axis(axis, x.ndim) for axis in given or range(x.ndim)]
    if len(set(axes)) < len(axes):
        raise GraphkilnError(f"the axes {given} repeat")
    return axes


def expect_entries(name: str, values: Sized, count: int) -> None:
    if len(values) != count:
        raise GraphkilnError(f"{name} needs {count} entries, not {len(values)}")


def supporting(
    *attributes: str, inputs: int, without: Collection[int] = (), outputs: int = 1, **defaults: object
) -> Callable[[Converter], Converter]:
    """For ops that gain options without a new version: refuses all that a converter does not name here.

    It reads `attributes`, and the first `inputs` but for those `without`. Other attributes must have their `defaults`.
    """

    def checked(convert: Converter, call: OnnxNode) -> Value | Sequence[Value]:
        node = call.proto
        for name in (each.name for each in node.attribute if each.name not in attributes):
            allowed = defaults.get(name, ())
            if call.attr(name) not in (allowed if isinstance(allowed, tuple) else (allowed,)):
                raise GraphkilnError(f"{name}={call.attr(name)!r:.40} is not supported")
        for side, names, count, gaps in (("input", node.input, inputs, without), ("output", node.output, outputs, ())):
            for position, name in enumerate(names):
                if name and (position >= count or position in gaps):
                    raise GraphkilnError(f"{side} {position} ({name!r}) is not supported")
        return convert(call)

    return lambda convert: functools.partial(checked, convert)
