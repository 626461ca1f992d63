"""Prints flash attention: a program takes a tile of queries, and meets all or a part of the keys a block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from graphkiln.backends.common import ZERO_IF, has_mask, volume
from graphkiln.backends.gpu.arithmetic import Arithmetic
from graphkiln.backends.gpu.emit.operands import converted, loaded
from graphkiln.backends.gpu.emit.parts import Parts, function_for, launches
from graphkiln.backends.gpu.emit.values import Values, cast
from graphkiln.backends.gpu.schedules import MIN_DOT, head_step
from graphkiln.backends.gpu.size_classes import SizeClass, TiledSchedule
from graphkiln.backends.writer import enclosed
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis, Dim
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Load
from graphkiln.ir.kernel import Attention
from graphkiln.ir.plan.backend import Emitted


def emit_attention(kernel: Attention, schedule: TiledSchedule, arithmetic: Arithmetic) -> list[Emitted]:
    return launches(schedule, partial(_Attention, kernel, arithmetic))


class _Attention:
    """For each query, `total` and `sums` are sums over the keys so far, of weights that are relative to its `peak`."""

    def __init__(self, kernel: Attention, arithmetic: Arithmetic, size: SizeClass) -> None:
        self.kernel, self.arithmetic, self.tile = kernel, arithmetic, size.tile
        self.function = function_for(kernel, size)
        self.values, self.line = Values(self.function), self.function.line
        self.parts = Parts(self.values, size)
        rows = (*kernel.axes, kernel.query)
        # Programs that differ only in their channels store the same peaks and totals.
        self.state = {"sums": (*rows, kernel.channel), "peak": rows, "total": rows}
        self.head_step = head_step(kernel)
        self.shallow = dims.at_most(kernel.depth.extent, self.head_step)  # Then the queries are loaded once.

    def multiply(self) -> Emitted:
        kernel, function, values, keys = self.kernel, self.function, self.values, self.tile.depth
        programs = self._start((*self.parts.axes, *kernel.axes))
        if self.shallow:
            self._load_queries("")
        values.hoist(
            [kernel.score, *(x.indirect for x in (kernel.q, kernel.k, kernel.v) if x and x.indirect)], [kernel.key]
        )
        end, steps = self._keys()
        with self._each_step(steps):
            values.lay_out(kernel.key, f"first + {function.arange(keys, '[None, :]')}", end=end)
            self._score()
            self._raise_peak("tl.max(scores, 1, keep_dims=True)", "scores")
            self.line("total = total * decay + tl.sum(weights, 1, keep_dims=True)")
            values.lay_out(kernel.key, f"first + {function.arange(keys, '[:, None]')}", end=end)
            self.line(f"values = {loaded(values, kernel.v, [kernel.key, kernel.channel], self.arithmetic)}")
            weights = converted("weights", FLOAT32, self.arithmetic)
            self.line(f"sums = {self.arithmetic.dot(weights, 'values', 'sums * decay')}")
        if has_mask(kernel):
            with values.nested(), function.block('if tl.min((tl.abs(sums) < float("inf")).to(tl.int32)) == 0'):
                self._again_key_by_key(end, steps)
        self.parts.end(self._finish, **self.state)
        return self.parts.launch(programs)

    @contextmanager
    def _each_step(self, steps: str) -> Iterator[None]:
        """A loop over this part's blocks of keys, which defines the `first` of each."""
        with self.values.nested(), self.function.block(f"for step in range({self.parts.share(steps)})"):
            self.line(f"first = {'begin + ' if self.kernel.window else ''}step * {self.tile.depth}")
            yield

    def _again_key_by_key(self, end: str, steps: str) -> None:
        """A masked key has the weight 0, but 0 times a NaN is NaN. So this leaves its values out of the sums.

        It uses no `tl.dot`, whose registers would count against the usual pass too.
        """
        kernel, function, values = self.kernel, self.function, self.values

        def widened(load: Load, *axes: Axis) -> str:
            return enclosed(cast(values.load(load, axes), load.dtype, FLOAT32))

        self._clear()
        with (
            self._each_step(steps),
            function.block(f"for at in range(first, tl.minimum(first + {self.tile.depth}, {end}))"),
        ):
            values.lay_out(kernel.key, "at + tl.zeros((1, 1), tl.int32)", end=end)
            self.line(f"scores = tl.zeros(({self.tile.rows}, 1), tl.float32)")
            if kernel.q and kernel.k:
                with function.block(f"for start in range(0, {function.index(kernel.depth.extent)}, {MIN_DOT})"):
                    self._along(kernel.depth, "start + ", MIN_DOT, "[None, :]")
                    q, k = widened(kernel.q, kernel.query, kernel.depth), widened(kernel.k, kernel.key, kernel.depth)
                    self.line(f"scores += tl.sum({q} * {k}, 1, keep_dims=True)")
            self._mask_scores()
            self._raise_peak("scores", "scores")
            self.line(f"terms = weights * {widened(kernel.v, kernel.key, kernel.channel)}")
            self.line('sums = sums * decay + tl.where(scores == float("-inf"), 0.0, terms)')
            self.line("total = total * decay + weights")

    def join(self) -> Emitted:
        """A part counts as one key, whose score is its peak."""
        programs = self._start(self.kernel.axes)
        with self.parts.each(**self.state) as part:
            self.line(f"score = {part['peak']}")
            self._raise_peak("score", "score")
            for name in ("total", "sums"):
                self.line(f"{name} = {name} * decay + weights * {part[name]}")
        self._finish()
        return self.parts.launch(programs)

    def _start(self, outer: tuple[Axis, ...]) -> Dim:
        """Finds this program's tile, and returns the number of programs."""
        kernel, rows, channels = self.kernel, self.tile.rows, self.tile.columns
        down = Axis("down", dims.ceil_div(kernel.query.extent, rows))
        grid = (*outer, down, Axis("across", dims.ceil_div(kernel.channel.extent, channels)))
        self.function.split(self.function.program(), grid)
        self._along(kernel.query, f"down * {rows} + ", rows, "[:, None]")
        self._along(kernel.channel, f"across * {channels} + ", channels, "[None, :]")
        self._clear()
        return volume(grid)

    def _clear(self) -> None:
        rows, channels = self.tile.rows, self.tile.columns
        self.line(f'peak = tl.full(({rows}, 1), float("-inf"), tl.float32)')
        self.line(f"total = tl.zeros(({rows}, 1), tl.float32)")
        self.line(f"sums = tl.zeros(({rows}, {channels}), tl.float32)")

    def _along(self, axis: Axis, start: str, size: int, shape: str) -> None:
        self.values.lay_out(axis, f"{start}{self.function.arange(size, shape)}")

    def _keys(self) -> tuple[str, str]:
        """Where the keys that the tile sees end, and how many steps they take. The parts share only those."""
        kernel, keys, end = self.kernel, self.tile.depth, self.function.index(self.kernel.key.extent)
        if not kernel.limit:
            return end, self.function.index(dims.ceil_div(kernel.key.extent, keys))
        self.line(f"limit = tl.where(query_valid, tl.minimum({self.values.operand(kernel.limit)}, {end}), 0)")
        self.line("end = tl.maximum(tl.max(limit), 0)")
        if kernel.window:
            self.line(f"oldest = tl.maximum(tl.min(tl.where(query_valid, limit, end)) - {kernel.window}, 0)")
            self.line(f"begin = oldest // {keys} * {keys}")
        self.line(f"steps = (end{' - begin' if kernel.window else ''} + {keys - 1}) // {keys}")
        return "end", "steps"

    def _load_queries(self, start: str) -> None:
        if q := self.kernel.q:
            # Triton wants a variable that outlives a loop to keep its shape.
            across = Axis("d", self.kernel.depth.extent)
            self._along(across, start, self.head_step, "[None, :]")
            q = Load(
                q.dtype, q.param, dims.substitute(q.offset, {self.kernel.depth: dims.of(across)}), q.indirect, None
            )
            self.line(f"queries = {loaded(self.values, q, [self.kernel.query, across], self.arithmetic)}")

    def _multiply_keys(self, start: str) -> None:
        if k := self.kernel.k:
            self._along(self.kernel.depth, start, self.head_step, "[:, None]")
            self.line(f"keys = {loaded(self.values, k, [self.kernel.depth, self.kernel.key], self.arithmetic)}")
            self.line(f"scores = {self.arithmetic.dot('queries', 'keys', 'scores')}")

    def _score(self) -> None:
        kernel, function = self.kernel, self.function
        self.line(f"scores = tl.zeros(({self.tile.rows}, {self.tile.depth}), tl.float32)")
        if self.shallow:
            self._multiply_keys("")
        else:
            with function.block(f"for start in range(0, {function.index(kernel.depth.extent)}, {self.head_step})"):
                self._load_queries("start + ")
                self._multiply_keys("start + ")
        self._mask_scores()

    def _mask_scores(self) -> None:
        kernel = self.kernel
        self.values.define_product(kernel.score, "scores")
        seen = "key < limit" if kernel.limit else "query_valid & key_valid"
        self.line(f'scores = tl.where({seen}, {self.values.operand(kernel.score)}, float("-inf"))')

    def _raise_peak(self, highest: str, scores: str) -> None:
        """Defines the `weights` of new scores, and the `decay` of the old ones."""
        self.line(f"higher = tl.maximum(peak, {highest})")
        self.line('shift = tl.where(higher == float("-inf"), 0.0, higher)  # -inf - -inf would be NaN.')
        self.line(f"weights, decay, peak = tl.exp({scores} - shift), tl.exp(peak - shift), higher")

    def _finish(self) -> None:
        kernel = self.kernel
        if kernel.limit and kernel.zero_rows not in ZERO_IF:
            self.line(f"total = tl.where({self.values.operand(kernel.limit)} <= 0, 1.0, total)")
        if not dims.at_most(1, kernel.key.extent):
            self.line(f"total = tl.where({self.function.index(kernel.key.extent)} == 0, 1.0, total)")
        if kernel.sink:
            sunk = f"tl.exp({self.values.operand(kernel.sink, bare=False)} - peak)"
            self.line(f'total = tl.where(peak == float("-inf"), total, total + {sunk})')
        zero_if = ZERO_IF.get(kernel.zero_rows)
        self.values.define_product(
            kernel.value, f"tl.where({zero_if}, 0.0, sums / total)" if zero_if else "sums / total"
        )
        self.values.store([kernel.query, kernel.channel])
