"""Prints scalar expressions as operations on tiles."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from graphkiln.backends.common import INFIX, literal
from graphkiln.backends.cpu.access import MAX_STEP, is_dense
from graphkiln.backends.cpu.emit.codes import Quantizing, find_quantizing, find_tables
from graphkiln.backends.cpu.emit.function import CpuFunction, offset
from graphkiln.backends.cpu.emit.lanes import Lanes, Segments
from graphkiln.backends.cpu.emit.names import PREFIX, applied, typed
from graphkiln.backends.cpu.type_names import TYPE_NAMES
from graphkiln.backends.writer import Scope, enclosed, variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim, Poly
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import (
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Reduce,
    Reinterpreted,
    bounds_tests,
    conjuncts,
    const,
    tested,
    walk,
)
from graphkiln.ir.ops import Op


class Values(Scope):
    function: CpuFunction

    def __init__(self, function: CpuFunction) -> None:
        super().__init__(function)
        self.lanes: Lanes | None = None
        self._assumed: frozenset[Expr] = frozenset()  # Bounds tests that hold at this point of the function.
        self.tables: dict[Expr, tuple[str, Expr]] = {}  # What is looked up, with its table and its code.

    def prepare_epilogue(self, root: Expr, lanes: int) -> None:
        """Computes its tables and its scalars, ahead of all loops. Scratch must have a tag."""
        self._tabulate(root, lanes)
        self.hoist([root], root.axes)

    def _tabulate(self, root: Expr, lanes: int) -> None:
        """Each thread computes the functions of a byte within `root` for every byte, once."""
        function, found = self.function, find_tables(root)
        if not found:
            return
        names = {expr: function.scratch(self.fresh("table"), expr.dtype, 256) for expr in found}
        with function.in_first_task(), function.loop("code", 0, 256, lanes):
            for expr, code in found.items():
                with self.nested():
                    self.define(code, f"{TYPE_NAMES[code.dtype.name]}(arange(code, {lanes}))")
                    function.line(f"store({names[expr]} + code, {self.operand(expr)})")
        self.tables = {expr: (names[expr], code) for expr, code in found.items()}

    def _operands(self, expr: Expr) -> Sequence[Expr]:
        if expr in self.tables:
            return [self.tables[expr][1]]
        found = self._quantizing(expr)
        return (found.steps, found.zero) if found else expr.operands

    @contextmanager
    def loop(
        self,
        axis: Axis,
        start: Dim = 0,
        stop: Dim | None = None,
        width: int | None = None,
        over: Sequence[Expr] = (),
        inner: Collection[Axis] = (),
        aligned: bool = True,
    ) -> Iterator[None]:
        """A loop over an axis. With a `width` it goes by tiles, in the segments that suit the expressions `over`.

        If it is `aligned`, then `start` is a multiple of the width, and so is `stop` unless it is the axis's end.
        """
        outer, stop, function = self.lanes, axis.extent if stop is None else stop, self.function
        lanes = Lanes(axis, width or 1, None, aligned)
        with self.nested(), ExitStack() as blocks:
            cut = Segments(lanes, over, inner, self._assumed) if lanes.width > 1 and over else None
            if cut and cut.worthwhile:
                start, stop = blocks.enter_context(self._segments(cut, start, stop))
                lanes = replace(lanes, aligned=False, steady=cut.steady, level=cut.level)
            position = blocks.enter_context(function.loop(axis.name, start, stop, lanes.width))
            if width:
                end = axis.extent if lanes.aligned else stop
                all_tiles_full = lanes.aligned and axis.extent % width == 0
                self.lanes = replace(lanes, left=None if all_tiles_full else function.let("left", end - position))
            yield
        self.lanes = outer

    @contextmanager
    def _segments(self, cut: Segments, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Dim]]:
        function, end = self.function, variable(f"{cut.axis}_stop")
        function.line(f"{cut.start} = {start}")
        with function.block(f"while {cut.start} < {stop}"):
            for formula, name in cut.quotients.items():
                function.line(f"{name} = {formula}")
            function.line(f"{end} = {cut.start} + min({', '.join([str(stop - cut.start), *cut.lengths])})")
            yield cut.start, end
            function.line(f"{cut.start} = {end}")

    @contextmanager
    def assuming(self, tests: Iterable[Expr]) -> Iterator[None]:
        outer, self._assumed = self._assumed, self._assumed.union(tests)
        with self.nested():
            yield
        self._assumed = outer

    def tile(self, expr: Expr, past_end: str | None = None) -> str:
        """Like `operand`, but as wide as the loop's tiles, and with `past_end` in any lanes beyond the axis."""
        text, lanes = self._widened(expr, self.lanes is not None), self.lanes
        return f"keep({text}, {lanes.left}, {past_end})" if lanes and lanes.left is not None and past_end else text

    def store(self, value: str | None = None, at: Dim | None = None) -> None:
        """Writes a tile, by default the kernel's value, to the output."""
        kernel, lanes = self.function.kernel, self.lanes
        value, at = value or self.tile(kernel.value), kernel.offset if at is None else at
        if lanes is None or lanes.stride(at) == 1:
            self.function.line(f"store({offset('out', at)}, {value}{lanes.count if lanes else ''})")
        else:
            self.function.line(f"scatter(out, {self._positions(at)}, {value}{lanes.count})")

    def reload(self, expr: Expr, place: str) -> None:
        """Takes a value from scratch, where an earlier loop left it. Lanes past the end of the axis hold junk."""
        assert self.lanes
        self.define(expr, f"load({place}, {self.lanes.width})")
        self.lanes = replace(self.lanes, reloaded=self.lanes.reloaded | {expr})

    def varies(self, expr: Expr | None) -> bool:
        return expr is not None and self.lanes is not None and self.lanes.varies(expr)

    def _widened(self, expr: Expr, wide: bool) -> str:
        text = self.operand(expr)
        return f"fill({text}, {self.lanes.width})" if wide and self.lanes and not self.varies(expr) else text

    def _is_free(self, expr: Expr) -> bool:
        return super()._is_free(expr) or bool(bounds_tests(expr))

    def _print(self, expr: Expr) -> str:
        if expr in self.tables:
            table, code = self.tables[expr]
            return f"look_up_codes({table}, {self.operand(code)})"
        if found := self._quantizing(expr):
            return f"{found.primitive}({self.operand(found.steps)}, {self.operand(found.zero)})"
        match expr:
            case Apply(op=Op.WHERE) if bounds_tests(expr.args[0]):
                return self._choose(expr, *expr.args)
            case Apply(op=Op.LE) if self.lanes and expr in self.lanes.level:
                return f"b8(0 <= {self.lanes.formula(tested(expr) or 0)})"
            case Apply(op=Op.LE) if (dim := tested(expr)) is not None and self.lanes and self.varies(expr):
                step = self.lanes.stride(dim)
                if isinstance(step, int) and abs(step) < 1 << 20:
                    return f"not_negative({self.lanes.formula(dim)}, {step}, {self.lanes.width})"
                return self._apply(expr)
            case Const():
                return typed(expr.value, expr.dtype)
            case Index():
                return self._positions(expr.dim) if self.varies(expr) else f"i64({expr.dim})"
            case Load():
                return self._load(expr)
            case Checked():
                index, mask = self._widened(expr.index, self.varies(expr)), self._mask(expr.mask, self.varies(expr))
                return f"checked({index}, {expr.length}, status, {expr.check}{mask})"
            case Reinterpreted():
                return f"as_{TYPE_NAMES[expr.dtype.name]}({self.operand(expr.bits)})"
            case Apply(op=Op.CAST):
                return f"{TYPE_NAMES[expr.dtype.name]}({self.operand(expr.args[0])})"
            case Apply(op=Op.EXP) if _is_softmax_weight(expr):
                return f"exp_to_one({self.operand(expr.args[0])})"
            case Apply(op=Op.DIV, args=(weight, total)) if _is_softmax_total(total, weight):
                return f"{self.operand(weight, bare=False)} * (1.0 / {self.operand(total)})"
            case Apply():
                return self._shortcut(expr) or self._apply(expr)
        raise AssertionError(f"{type(expr).__name__} is defined by the kernel's loops")

    def _quantizing(self, expr: Expr) -> Quantizing | None:
        """Its short way is not taken past a part that has a variable or a table."""
        if (found := find_quantizing(expr)) is None:
            return None
        reached = walk(expr, into=lambda each: not (each is found.steps or each in self._names or each in self.tables))
        return found if found.steps in reached else None

    def _tests(self, condition: Expr) -> tuple[list[str], list[Expr]]:
        """The parts of a condition that are not known to hold: the bounds tests that are scalars, and the others."""
        scalars, others, lanes = [], [], self.lanes
        for part in (part for part in conjuncts(condition) if part not in self._assumed):
            if (dim := tested(part)) is not None and not self.varies(part):
                scalars.append(f"0 <= {lanes.formula(dim) if lanes else dim}")
            else:
                others.append(part)
        return scalars, others

    def _choose(self, expr: Expr, condition: Expr, inside: Expr, outside: Expr) -> str:
        """Between the parts of a concat. If all lanes are in the same part, no other is computed."""
        scalars, others = self._tests(condition)
        wide = self.varies(expr)

        def if_inside() -> str:
            if not others:
                return self._widened(inside, wide)
            mask = " & ".join(self.operand(test, bare=len(others) == 1) for test in others)
            return f"where({mask}, {self.operand(inside)}, {self.operand(outside)})"

        if not scalars:
            return if_inside()
        name, function, lazy = self.fresh("v"), self.function, not isinstance(outside, Const)
        function.line(f"{name} = {self._widened(const(0, expr.dtype) if lazy else outside, wide)}")
        with function.block(f"if {' and '.join(scalars)}"), self.assuming(set(conjuncts(condition)) - set(others)):
            function.line(f"{name} = {if_inside()}")
        if lazy:
            with function.block("else"), self.nested():
                function.line(f"{name} = {self._widened(outside, wide)}")
        return name

    def _shortcut(self, expr: Apply) -> str | None:
        """The same bits in fewer instructions, for the ops with a constant that activations are made of."""
        if expr.dtype != FLOAT32:
            return None
        match expr.op, sorted(expr.args, key=lambda arg: isinstance(arg, Const)):
            case Op.MIN | Op.MAX, [x, Const(value=limit)] if abs(limit) > 0 and not isinstance(x, Const):
                name = "smaller" if expr.op is Op.MIN else "larger"
                return f"{name}({literal(limit, FLOAT32)}, {self.operand(x)})"
            case Op.ADD, [Apply(op=Op.EXP, args=(x,)) as power, Const(value=1)] if self._uses[power] == 1:
                return f"one_plus_exp({self.operand(x)})"
        return None

    def _apply(self, expr: Apply) -> str:
        bare = expr.op not in INFIX and expr.op not in PREFIX
        # A plain number takes the dtype of a tile beside it.
        beside_tile = expr.op is not Op.WHERE and not all(isinstance(arg, Const) for arg in expr.args)
        args = (
            literal(arg.value, arg.dtype) if beside_tile and isinstance(arg, Const) else self.operand(arg, bare)
            for arg in expr.args
        )
        return applied(expr.op, *args)

    def _positions(self, dim: Dim) -> str:
        """A formula's value in each lane."""
        assert self.lanes
        axis, width = self.lanes.axis, self.lanes.width
        if (stride := self.lanes.stride(dim)) is not None:
            start = self.lanes.formula(dim)
            if stride in (0, 1):
                return f"arange({start}, {width})" if stride else f"fill(i64({start}), {width})"
            return f"(arange(0, {width}) * ({stride}) + ({start}))"
        tile = Axis(self.fresh("at"), axis.extent)
        self.function.line(f"{tile} = arange({axis}, {width})")
        return f"({dims.substitute(dim, {axis: dims.of(tile)})})"

    def _mask(self, mask: Expr | None, across_lanes: bool) -> str:
        """The optional last argument of a load: how many leading lanes to read if that says it all, or else a mask."""
        scalars, others = self._tests(mask) if mask else ([], [])
        left = self.lanes.left if self.lanes and across_lanes else None
        tests = [f"({test})" for test in scalars]
        if left is not None and not any(map(self.varies, others)):
            tests += [f"holds({self.operand(other)})" for other in others]
            return f", {' * '.join([enclosed(str(left)), *tests])}"
        tests = [*(f"b8{test}" for test in tests), *(self.operand(other, bare=False) for other in others)]
        if self.lanes and left is not None and not any(map(self._fails_past_the_end, others)):
            tests.append(f"first({left}, {self.lanes.width})")
        return f", {' & '.join(tests)}" if tests else ""

    def _fails_past_the_end(self, test: Expr) -> bool:
        """Whether it asks if an index that this loop has checked is good. None is in the lanes past the end."""
        match test:
            case Apply(op=Op.LE, args=(_, Checked() as index)) if self.lanes and self.varies(index):
                return self.lanes.reloaded.isdisjoint([test, index])
        return False

    def _apart(self, total: Expr) -> tuple[list[Expr], list[Expr]]:
        """The terms of a sum that are the same in all lanes, and the others."""
        if not self.varies(total):
            return [total], []
        if not (isinstance(total, Apply) and total.op is Op.ADD):
            return [], [total]
        (level, varying), (more_level, more_varying) = map(self._apart, total.args)
        return level + more_level, varying + more_varying

    def _load(self, load: Load) -> str:
        """Takes the cheapest primitive that suits how the address changes from one lane to the next."""
        base, scattered, lanes = f"x{load.param}", self.varies(load.indirect), self.lanes
        indirect = ""
        if load.indirect:
            level, varying = self._apart(load.indirect)
            base += "".join(f" + {self.operand(term, bare=False)}" for term in level)
            indirect = " + ".join(self.operand(term, bare=False) for term in varying)
        mask = self._mask(load.mask, self.varies(load))
        if not (lanes and self.varies(load)):
            return f"load({offset(base, load.offset)}, 1{mask})"
        step, times = lanes.spacing(load.offset) or (None, 1)
        start = offset(base, lanes.formula(load.offset))
        if scattered and step == 0:
            return f"gather({start}, {indirect}{mask})"
        if step == 1 and times == 1 and not scattered:
            return f"load({start}, {lanes.width}{mask})"
        if step == 0 and not mask:
            return f"fill(load({start}, 1), {lanes.width})"
        if isinstance(step, int) and abs(step) <= MAX_STEP * times and not scattered:
            return f"load_spaced({start}, {step}, {times}, {lanes.width}{mask})"
        if isinstance(step, Poly) and not scattered:
            primitive = "load_stretched" if is_dense(step) else "load_strided"
            return f"{primitive}({start}, {step}, {lanes.width}{mask})"
        return f"gather({base}, {self._positions(load.offset)}{f' + {indirect}' if scattered else ''}{mask})"


def _is_softmax_weight(expr: Expr) -> bool:
    """Whether it is the `exp` of a value less the greatest of its row. One that varies along the row is part of it."""
    match expr:
        case Apply(op=Op.EXP, args=(Apply(op=Op.SUB, args=(value, Reduce(combine=Op.MAX) as greatest)),)):
            return value is greatest.body and not value.axes.isdisjoint(greatest.row)
    return False


def _is_softmax_total(total: Expr, weight: Expr) -> bool:
    """Such a total is at least 1, so its reciprocal is safe."""
    return isinstance(total, Reduce) and total.combine is Op.ADD and total.body is weight and _is_softmax_weight(weight)
