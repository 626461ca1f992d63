"""A kernel's function while it is being written: its lines, its variables and its scratch memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from graphkiln.backends.common import volume
from graphkiln.backends.cpu.micro_kernels import MicroKernel
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.backends.writer import Writer, variable
from graphkiln.base.digest import digest
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Symbol, Variable
from graphkiln.ir.dtypes import INT64, DType, kind
from graphkiln.ir.expr import Load
from graphkiln.ir.kernel import Kernel, Loops
from graphkiln.ir.plan import ALIGNMENT, abi
from graphkiln.ir.plan.backend import Emitted
from graphkiln.ir.plan.source import Source

_CUT = Symbol("cut")


def offset(pointer: str, by: Dim) -> str:
    return pointer if by == 0 else f"{pointer} + {by}"


class CpuFunction(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._scratch: Dim = 0
        self._finest_cut: Dim = 1
        self._micro_kernels: dict[Source, None] = {}
        self._flushing = self._gives_way = False

    @contextmanager
    def loop(self, name: str, start: Dim, stop: Dim, step: Dim = 1) -> Iterator[Dim]:
        bounds = [stop] if start == 0 else [start, stop]
        if step != 1:
            bounds = [start, stop, step]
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
            digit = number // volume(axes[position + 1 :])
            self.line(f"{axis} = {digit % axis.extent if position else digit}")

    def cut(self, finest: Dim) -> Dim:
        """The number of pieces that each task is cut into. The runtime chooses it, to give all its threads work."""
        self._finest_cut = dims.maximum(finest, 1)
        if self._finest_cut == 1:
            return 1
        self.line(f"{_CUT} = status[{abi.CUT}]")
        return dims.of(_CUT)

    def share(self, name: str, block: Axis, units: Dim) -> tuple[Dim, Dim]:
        """Shares some units evenly among blocks, and returns where this block's share starts and stops."""
        if block.extent == 1:
            return 0, units
        start = self.let(f"{name}_start", units * variable(block.name) // block.extent)
        stop = self.let(f"{name}_stop", units * (variable(block.name) + 1) // block.extent)
        return start, stop

    @contextmanager
    def each_point(self, axes: Sequence[Axis], per_task: Dim, run: str = "task") -> Iterator[Dim]:
        """A loop over one run of the points of `axes`, which the variable `run` numbers. It yields the number of runs.

        Only the first point takes divisions. From there the axes are counted on, like the wheels of an odometer.
        """
        points, task = volume(axes), variable(run)
        if not axes or per_task == 1:
            self.split(task, axes)
            yield points
            return
        count = self.let("per_task", per_task)
        self.split(task * count, axes if len(axes) > 1 else ())
        name = axes[0].name if len(axes) == 1 else "point"
        with self.loop(name, task * count, dims.minimum(task * count + count, points)), ExitStack() as carries:
            yield dims.ceil_div(points, per_task)
            for axis in axes[:0:-1]:
                self.line(f"{axis} += 1")
                carries.enter_context(self.block(f"if {axis} == {axis.extent}"))
                self.line(f"{axis} = 0")
            if len(axes) > 1:
                self.line(f"{axes[0]} += 1")

    def scratch(self, name: str, dtype: DType, elements: Dim) -> str:
        """Sets aside memory of this thread's own."""
        self.line(f"{name} = {TYPE_NAMES[dtype.name]}({offset('scratch', self._scratch)})")
        self._scratch += dims.ceil_div(elements * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        return name

    def alias(self, name: str, dtype: DType, pointer: str, why: str) -> None:
        self.line(f"{name} = {TYPE_NAMES[dtype.name]}({pointer})  # {why}")

    def tag_scratch(self) -> None:
        """Sets aside a tag that says what scratch holds: a word for `unless_tagged`, and one for the kernel."""
        assert self._scratch == 0
        self.scratch("tag", INT64, 2)

    @contextmanager
    def unless_tagged(self, what: Dim) -> Iterator[None]:
        """A block that fills scratch for all tasks with the same `what`. It is skipped if scratch holds that."""
        with self.block(f"if tag[0] != {what}"):
            self.line(f"tag[0] = {what}")
            yield

    @contextmanager
    def in_first_task(self) -> Iterator[None]:
        """A block that fills scratch for all of a thread's tasks. It must come before any `unless_tagged`."""
        with self.block("if tag[0] == -1"):
            self.line("tag[0] = -2")
            yield

    def prefetch(self, load: Load, along: Axis, count: int, at: Mapping[Variable, Dim]) -> None:
        """Asks for `count` elements that `load` will read once some axes are `at` other places, if they are a run."""
        if not load.indirect and dims.stride(load.offset, along) == 1:
            self.line(f"prefetch({offset(f'x{load.param}', dims.substitute(load.offset, at))}, {count})")

    def prefetch_output(self, along: Axis, count: int, at: Mapping[Variable, Dim]) -> None:
        if dims.stride(self.kernel.offset, along) == 1:
            self.line(f"prefetch_to_write({offset('out', dims.substitute(self.kernel.offset, at))}, {count})")

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Part of a product, in which denormals count as zero. No fused op may be computed within it.

        Each call of a micro-kernel is such a part. One that spans a loop of calls saves changes of mode.
        """
        if self._flushing or isinstance(self.kernel, Loops):
            yield
            return
        self.line("flush_denormals(True)")
        self._flushing = True
        yield
        self._flushing = False
        self.line("flush_denormals(False)")

    @contextmanager
    def keeping_denormals(self) -> Iterator[None]:
        """Fused ops, which may be amid a part that flushes them."""
        if not self._flushing:
            yield
            return
        self.line("flush_denormals(False)")
        self._flushing = False
        yield
        self._flushing = True
        self.line("flush_denormals(True)")

    @contextmanager
    def set_up_for(self, micro: MicroKernel) -> Iterator[None]:
        """The part of a task in which a micro-kernel may be called."""
        if micro.on_tiles:
            self.line(f"set_up_tiles(True, {micro.name})")
        yield
        if micro.on_tiles:
            self.line(f"set_up_tiles(False, {micro.name})")

    def status_to_give_way(self) -> tuple[DType, str]:
        """The argument with which a micro-kernel can give way."""
        self._gives_way = True
        return INT64, "status"

    def give_way(self) -> None:
        self.line(f"status[{abi.STATUS}] = {abi.NON_FINITE}  # The plain program runs instead.")
        self._gives_way = True

    def call(self, name: str, body: str, **args: tuple[DType | None, Dim | str]) -> None:
        """Calls a micro-kernel. Each argument is a pointer with its dtype, or an integer with None.

        A micro-kernel is compiled once for all its callers. If it were inlined, it would lose registers to the
        constants that LLVM hoists out of an epilogue, and spill its sums.
        """
        params = tuple("length" if dtype is None else dtype.name for dtype, _ in args.values())
        rest = f"({', '.join(args)}):\n    {body}\n"
        name = f"{abi.MICRO_KERNEL}{name}_{digest(rest, *params)[:6]}"
        self._micro_kernels[Source(name, f"def {name}{rest}", params)] = None
        has_floats = any(dtype is not None and kind(dtype) in "fs" for dtype, _ in args.values())
        with self.flushing_denormals() if has_floats else nullcontext():
            self.line(f"{name}({', '.join(str(value) for _, value in args.values())})")

    def call_kernel(self, source: Source, *args: str) -> None:
        """Calls one task of another kernel, which is compiled as a micro-kernel for that."""
        name = abi.MICRO_KERNEL + source.name
        text, params = source.text.replace(source.name, name, 1), (*source.params, "length", "uint8", "int64")
        self._micro_kernels |= dict.fromkeys([replace(source, name=name, text=text, params=params), *source.calls])
        self.line(f"{name}({', '.join(args)})")

    def finish(self, tasks: Dim, work: Dim) -> Emitted:
        """`tasks` are those before any cut."""
        source = replace(self.source(), calls=tuple(self._micro_kernels), gives_way=self._gives_way)
        uncut = dims.substitute(tasks, {_CUT: 1})
        return Emitted(source, uncut, work, self._scratch, finest_cut=self._finest_cut)
