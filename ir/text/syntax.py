"""Dims as text. They print as Python expressions, and are read back from Python's syntax tree, never executed."""

import ast
import keyword
import operator
import re
import threading
from collections.abc import Callable
from contextlib import suppress

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.forks import fork_safe
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import DType

UNREADABLE = (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError)
_parsing = fork_safe(threading.RLock())
_OPERATORS: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: dims.FUNCTIONS["//"],
    ast.Mod: dims.FUNCTIONS["%"],
}


def symbol_name(text: str) -> str:
    """The nearest thing to `text` that can name a symbol."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


def format_shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def format_type(dtype: DType, shape: Shape) -> str:
    return f"{dtype}{format_shape(shape) if shape else ''}"


def parse_python(text: str) -> list[ast.stmt]:
    with _parsing:  # Before Python 3.11.8, two threads that build a tree at once corrupt its count of the depth.
        return ast.parse(text.strip()).body


def parse_dim(text: str) -> Dim:
    with suppress(*UNREADABLE):
        match parse_python(text):
            case [ast.Expr(tree)]:
                return read_dim(tree)
    raise GraphkilnError(f"{text[:200]!r} is not a dimension; write a name, or arithmetic on names and integers")


def read_dim(tree: ast.expr) -> Dim:
    match tree:
        case ast.Constant(int(value)) if not isinstance(value, bool):
            return value
        case ast.Name(name) if name == symbol_name(name):
            return dims.symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -read_dim(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](read_dim(left), read_dim(right))
        case ast.Call(ast.Name(function), [_, *_] as args, []) if function in dims.FUNCTIONS:
            return dims.FUNCTIONS[function](*map(read_dim, args))
    raise GraphkilnError(f"{ast.unparse(tree)[:60]!r} is not a dimension")
