"""Writes a kernel as a Python function, in either back end's dialect. No text from a model is ever part of it."""

import itertools
from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from graphkiln.base.digest import digest
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.expr import Apply, Const, Expr, Load, Product, Reduce, is_costly, walk
from graphkiln.ir.graph import post_order
from graphkiln.ir.kernel import Kernel, MapReduce, Matmul, expressions, symbols
from graphkiln.ir.plan.source import Source

_MAX_INLINE = 48  # Characters. A longer subexpression gets a variable.


def variable(name: str) -> Dim:
    """An integer variable of the generated function, for use in index arithmetic. It must never be negative."""
    return dims.symbol(name)


class Writer:
    trailing_params = "task, scratch, status"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lengths = symbols(kernel)
        self.dtypes = [*(param.dtype for param in kernel.params), kernel.value.dtype]
        self._lines: list[str] = []
        self._depth = 1
        self.numbers = itertools.count(1)  # Of its variables, whichever scope makes them.

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def source(self, variant: str = "", warps: int = 0, stages: int = 0) -> Source:
        lengths = self.lengths
        names = [*(f"x{number}" for number in range(len(self.kernel.params))), "out", *map(str, lengths)]
        params = (*(dtype.name for dtype in self.dtypes), *["length"] * len(lengths))
        rest = f"({', '.join(names)}, {self.trailing_params}):\n" + "".join(f"{line}\n" for line in self._lines)
        kind, *words = _description(self.kernel)
        name = "_".join(filter(None, [kind, variant, *words, digest(rest, *params, f"{warps} {stages}")[:12]]))
        return Source(name, f"def {name}{rest}", params, warps, stages)


def _description(kernel: Kernel) -> list[str]:
    """The kind of kernel, and a few words by which to tell it from others."""
    exprs = walk(kernel.value)
    words = ["gather" for expr in exprs if isinstance(expr, Load) and expr.indirect]
    words += [expr.combine.value for expr in exprs if isinstance(expr, Reduce)]
    words += [expr.op.value for expr in sorted(exprs, key=is_costly, reverse=True) if isinstance(expr, Apply)]
    kind = ("reduce" if kernel.row else "map") if isinstance(kernel, MapReduce) else type(kernel).__name__.lower()
    return [kind, *([kernel.format] if isinstance(kernel, Matmul) else []), *list(dict.fromkeys(words))[:3]]


class Scope(ABC):
    """Prints expressions, and knows which of them already have a variable at this point of the function."""

    def __init__(self, function: Writer) -> None:
        self.function = function
        self._names: ChainMap[Expr, str] = ChainMap()
        self._uses = Counter(operand for expr in expressions(function.kernel) for operand in expr.operands)

    @abstractmethod
    def _print(self, expr: Expr) -> str: ...

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self.function.numbers)}"

    def define(self, expr: Expr, text: str) -> str:
        self._names[expr] = name = text if text.isidentifier() else self.fresh("v")
        if name != text:
            self.function.line(f"{name} = {text}")
        return name

    def define_product(self, root: Expr, text: str) -> None:
        """Says what the anchor's `Product` is, within `root`."""
        for expr in walk(root):
            if isinstance(expr, Product):
                self.define(expr, text)

    def named(self, expr: Expr) -> str:
        return self.define(expr, self.text(expr))

    def hoist(self, roots: Iterable[Expr], inner: Collection[Axis]) -> None:
        """Computes now what will not change in the loops over `inner`. LLVM cannot: a store might alias any load."""

        def needed(expr: Expr) -> Sequence[Expr]:
            return () if expr in self._names or expr.axes.isdisjoint(inner) else self._operands(expr)

        for expr in post_order(roots, needed):
            if expr.axes.isdisjoint(inner) and not self._is_free(expr):
                self.named(expr)

    def _operands(self, expr: Expr) -> Sequence[Expr]:
        """Those that its text is made of."""
        return expr.operands

    def _is_free(self, expr: Expr) -> bool:
        return isinstance(expr, Const)

    def text(self, expr: Expr) -> str:
        if expr in self._names:
            return self._names[expr]
        text = self._print(expr)
        return self.define(expr, text) if self._uses[expr] > 1 and not isinstance(expr, Const) else text

    def operand(self, expr: Expr, bare: bool = True) -> str:
        """Text to put inside a larger expression. Unless that takes it `bare`, it is safe beside any operator."""
        text = self.text(expr)
        if len(text) > _MAX_INLINE:
            return self.define(expr, text)
        return text if bare else enclosed(text)


def enclosed(text: str) -> str:
    """Adds parentheses, if there is an operator outside all others."""
    depth = 0
    for char in text:
        depth += {"(": 1, "[": 1, ")": -1, "]": -1}.get(char, 0)
        if depth == 0 and (char in " ~" or text[0] == "-"):
            return f"({text})"
    return text
