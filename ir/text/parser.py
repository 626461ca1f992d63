"""Reads `.gkir` text. Each line has Python's syntax, and is taken apart as a syntax tree, never executed."""

import ast
import base64
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dims import Dim, Shape, subformulas, terms_of
from graphkiln.ir.dims.guards import RELATIONS, Guard
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, DType, as_dtype
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.infer import MAX_RANK
from graphkiln.ir.ops import Op
from graphkiln.ir.signature import TensorSpec, as_input
from graphkiln.ir.text.printer import VERSION
from graphkiln.ir.text.syntax import UNREADABLE, format_type, parse_python, read_dim
from graphkiln.ir.verify import verify_interface

_MAX_LINE = 1 << 21  # Characters, apart from base64. A syntax tree takes hundreds of bytes for each.
_BASE64 = re.compile(r"""\bvalue *= *(['"])([A-Za-z0-9+/=]*)\1""")
_FROM_TYPE = {
    **dict.fromkeys((Op.INPUT, Op.STATE), ("dtype", "shape")),
    **dict.fromkeys((Op.CAST, Op.BITCAST), ("dtype",)),
    **dict.fromkeys((Op.RESHAPE, Op.BROADCAST, Op.SLICE, Op.WINDOWS, Op.CONV), ("shape",)),
}
Decode = Callable[[str], bytes | memoryview]


def from_text(text: str, decode: Decode | None = None) -> Graph:
    """`decode` gives the bytes that a constant's string stands for. By default, the string is their base64."""
    parser = _Parser(decode or partial(base64.b64decode, validate=True))
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            for statement in _statements(line):
                parser.read(statement)
        except GraphkilnError as error:
            raise GraphkilnError(f"line {number}: {error}") from None
        except UNREADABLE:
            raise GraphkilnError(f"line {number}: cannot read {line.strip()[:60]!r}") from None
    if parser.name is None or not parser.ended:
        raise GraphkilnError("the text stops before its `end()` line, so it is truncated")
    inputs = tuple(node for node in parser.nodes.values() if node.op is Op.INPUT)
    graph = Graph(
        parser.name, inputs, parser.outputs, parser.updates, parser.names, tuple(parser.assumed), {}, parser.lengths
    )
    verify_interface(graph)
    return graph


def _statements(line: str) -> list[ast.stmt]:
    if len(line) <= _MAX_LINE:
        return parse_python(line) if line else []
    if (weight := _BASE64.search(line)) and len(line) - len(weight[2]) <= _MAX_LINE:
        match statements := _statements(line[: weight.start(2)] + line[weight.end(2) :]):
            case [ast.AnnAssign(value=ast.Call(keywords=keywords))]:
                for keyword in keywords:
                    match keyword:
                        case ast.keyword("value", ast.Constant("")):
                            keyword.value = ast.Constant(weight[2])
                            return statements
    raise GraphkilnError(f"the line has more than {_MAX_LINE} characters; write a large constant in base64")


@dataclass
class _Parser:
    decode: Decode
    name: str | None = None
    ended: bool = False
    nodes: dict[str, Node] = field(default_factory=dict)
    names: dict[str, Node] = field(default_factory=dict)
    outputs: dict[str, Node] = field(default_factory=dict)
    updates: dict[Node, Node] = field(default_factory=dict)
    lengths: dict[str, Node] = field(default_factory=dict)
    assumed: list[Guard] = field(default_factory=list)

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Call(ast.Name("gkir"), [version, name], [])) if self.name is None:
                if _integer(version) != VERSION:
                    raise GraphkilnError(f"this is format {_integer(version)}, not {VERSION}; upgrade graphkiln")
                self.name = _string(name)
            case _ if self.name is None:
                raise GraphkilnError(f"this is not gkir text, which starts with `gkir({VERSION}, 'name')`")
            case _ if self.ended:
                raise GraphkilnError("there is more after `end()`")
            case ast.AnnAssign(ast.Name(target), annotation, ast.Call(ast.Name(op), args, keywords)):
                self.define(target, *_type(annotation), _op(op), args, {k.arg or "": k.value for k in keywords})
            case ast.Expr(ast.Call(ast.Name("require"), [left, ast.Constant(str(how)), right, *words], [])) if (
                how in RELATIONS and len(words) in (1, 2)
            ):
                self.assumed.append(Guard(read_dim(left), how, read_dim(right), *map(_string, words)))
            case ast.Expr(ast.Call(ast.Name("length"), [ast.Name() as name, value], [])):
                if str(read_dim(name)) in self.lengths:
                    raise GraphkilnError(f"the length {name.id} is given twice")
                self.lengths[name.id] = self.node(value)
            case ast.Expr(ast.Call(ast.Name("update"), [state, value], [])):
                self.updates[self.node(state)] = self.node(value)
            case ast.Expr(ast.Call(ast.Name("output"), [name, value], [])):
                if _string(name) in self.outputs:
                    raise GraphkilnError(f"output {_string(name)!r} is given twice")
                self.outputs[_string(name)] = self.node(value)
            case ast.Expr(ast.Call(ast.Name("end"), [], [])):
                self.ended = True
            case _:
                raise ValueError

    def node(self, tree: ast.expr) -> Node:
        if not isinstance(tree, ast.Name) or tree.id not in self.nodes:
            raise GraphkilnError(f"{ast.unparse(tree)[:60]} is not a value defined above")
        return self.nodes[tree.id]

    def define(
        self, target: str, dtype: DType, shape: Shape, op: Op, args: list[ast.expr], keywords: dict[str, ast.expr]
    ) -> None:
        if target in self.nodes:
            raise GraphkilnError(f"{target} is defined twice")
        attrs: dict[str, Any] = {key: {"dtype": dtype, "shape": shape}[key] for key in _FROM_TYPE.get(op, ())}
        for key, tree in keywords.items():
            if key != "value" and key not in _ATTRS:
                raise GraphkilnError(f"{key!r} is not an attribute")
            attrs[key] = (
                _array(tree, TensorSpec(target, dtype, shape), self.decode) if key == "value" else _ATTRS[key](tree)
            )
        names = attrs.pop("names", ())
        node = self.nodes[target] = make(op, *map(self.node, args), **attrs)
        if (node.dtype, node.shape) != (dtype, shape):
            raise GraphkilnError(f"{target} is {format_type(node.dtype, node.shape)}, not {format_type(dtype, shape)}")
        self.names.update(dict.fromkeys(names, node))


def _literal(expected: type) -> Callable[[ast.expr], Any]:
    def read(tree: ast.expr) -> Any:
        if type(value := ast.literal_eval(tree)) is not expected:
            raise ValueError
        return value

    return read


def _list_of(item: Callable[[ast.expr], Any]) -> Callable[[ast.expr], tuple[Any, ...]]:
    def read(tree: ast.expr) -> tuple[Any, ...]:
        if not isinstance(tree, ast.List):
            raise ValueError
        return tuple(map(item, tree.elts))

    return read


def _dim(tree: ast.expr) -> Dim:
    """Kernels count in 64 bits."""
    dim = read_dim(tree)
    if not all(-(2**63) <= number < 2**63 for part in subformulas(dim) for _, number in terms_of(part)):
        raise GraphkilnError(f"{ast.unparse(tree)[:60]} does not fit 64 bits")
    return dim


def _integer(tree: ast.expr) -> int:
    if not isinstance(value := _dim(tree), int):
        raise ValueError
    return value


def _op(name: str) -> Op:
    try:
        return Op(name)
    except ValueError:
        raise GraphkilnError(f"{name[:60]!r} is not an op") from None


def _type(tree: ast.expr) -> tuple[DType, Shape]:
    match tree:
        case ast.Name(dtype):
            return as_dtype(dtype), ()
        case ast.Subscript(ast.Name(dtype), shape):
            if len(axes := shape.elts if isinstance(shape, ast.Tuple) else [shape]) > MAX_RANK:
                raise GraphkilnError(f"a value can have {MAX_RANK} axes, not {len(axes)}")
            return as_dtype(dtype), tuple(map(_dim, axes))
    raise ValueError


def _number(tree: ast.expr) -> Any:
    text = ast.unparse(tree)
    return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(tree)


def _array(tree: ast.expr, spec: TensorSpec, decode: Decode) -> Array:
    if not all(isinstance(dim, int) and dim >= 0 for dim in spec.shape):
        raise GraphkilnError("a constant needs a fixed shape")
    match tree:
        case ast.Constant(str(encoded)):
            flat = np.frombuffer(decode(encoded), spec.dtype)
        case ast.Constant(value) if value is Ellipsis:
            raise GraphkilnError("this weight was left out; `graphkiln dump --output FILE` writes a complete graph")
        case _:
            flat = as_input(spec, [_number(item) for item in (tree.elts if isinstance(tree, ast.List) else [tree])])
    shape = Sizes({}).shape(spec.shape)
    if flat.size != math.prod(shape):
        raise GraphkilnError(f"{spec.name} has {flat.size} values, but its shape holds {math.prod(shape)}")
    return flat.reshape(shape)


_string = _literal(str)
_ATTRS: dict[str, Callable[[ast.expr], Any]] = {
    "name": _string,
    "origin": _string,
    **dict.fromkeys(("names", "placed_by"), _list_of(_string)),
    **dict.fromkeys(("start", "size", "condition"), _dim),
    **dict.fromkeys(("starts", "lengths", "finals", "pads", "initial"), _list_of(_dim)),
    **dict.fromkeys(("axis", "stride", "dilation", "groups", "loop", "slot", "flag", "window", "keep"), _integer),
    **dict.fromkeys(("axes", "steps", "strides", "dilations", "default"), _list_of(_integer)),
    "combine": lambda tree: _op(ast.unparse(tree)),
    **dict.fromkeys(("zero_rows", "format", "sums", "rounding", "table"), _string),
    **dict.fromkeys(("in_place", "descending"), _literal(bool)),
}
