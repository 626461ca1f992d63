"""A kernel's function while it is being written: its lines, its variables and its scratch memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphkiln.backends.cpu.emit.names import TYPE_NAMES
from graphkiln.ir import dims
from graphkiln.ir.backend import Lowered, Source
from graphkiln.ir.digest import digest
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import DType
from graphkiln.ir.expr import Apply, Load, Reduce, is_costly, walk
from graphkiln.ir.kernel import Kernel, symbols
from graphkiln.ir.plan import ALIGNMENT


def variable(name: str) -> Dim:
    """An integer variable of the generated function, for use in index arithmetic. It must never be negative."""
    return dims.symbol(name)


def offset(pointer: str, by: Dim) -> str:
    text = str(by)
    return pointer if by == 0 else f"{pointer} - {text[1:]}" if text.startswith("-") else f"{pointer} + {text}"


class Function:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._lines: list[str] = []
        self._depth = 1
        self._scratch: Dim = 0

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, name: str, start: Dim, stop: Dim, step: int = 1) -> Iterator[Dim]:
        bounds = [start, stop, step] if step != 1 else [start, stop] if start != 0 else [stop]
        with self.block(f"for {name} in range({', '.join(map(str, bounds))})"):
            yield variable(name)

    def let(self, name: str, value: Dim) -> Dim:
        """Gives a formula a name, unless it is as short as one."""
        if " " not in str(value):
            return value
        self.line(f"{name} = {value}")
        return variable(name)

    def split(self, number: Dim, axes: Sequence[Axis]) -> None:
        """Defines each axis as a digit of `number`, the last one varying fastest."""
        for position, axis in enumerate(axes):
            digit = number // dims.product(inner.extent for inner in axes[position + 1 :])
            self.line(f"{axis} = {digit % axis.extent if position else digit}")

    def scratch(self, name: str, dtype: DType, elements: Dim) -> str:
        """Sets aside memory of this thread's own."""
        self.line(f"{name} = {TYPE_NAMES[dtype.name]}({offset('scratch', self._scratch)})")
        self._scratch += dims.ceil_div(elements * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        return name

    def finish(self, kind: str, tasks: Dim, work: Dim) -> Lowered:
        kernel, lengths = self.kernel, symbols(self.kernel)
        names = [*(f"x{number}" for number in range(len(kernel.params))), "out", *map(str, lengths)]
        params = (*(p.dtype.name for p in kernel.params), kernel.value.dtype.name, *["length"] * len(lengths))
        rest = f"({', '.join(names)}, task, scratch, status):\n" + "".join(f"{line}\n" for line in self._lines)
        name = "_".join([kind, *_highlights(kernel), digest(rest, *params)[:12]])
        return Lowered(Source(name, f"def {name}{rest}", params), tasks, work, self._scratch)


def _highlights(kernel: Kernel) -> list[str]:
    """A few words by which to tell kernels apart."""
    exprs = walk(kernel.value)
    words = ["gather" for expr in exprs if isinstance(expr, Load) and expr.indirect]
    words += [expr.combine.value for expr in exprs if isinstance(expr, Reduce)]
    words += [expr.op.value for expr in sorted(exprs, key=is_costly, reverse=True) if isinstance(expr, Apply)]
    return list(dict.fromkeys(words))[:3]
