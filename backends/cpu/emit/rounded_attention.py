"""Prints attention over a cache of float16, with products in int16. `tile.halves` has the arithmetic.

A task with a few queries rounds each key as it reads it. One with more rounds a block into panels first.
"""

from typing import NamedTuple

from graphkiln.backends.common import padded
from graphkiln.backends.cpu.emit.attention import Panels, ScoreTile
from graphkiln.backends.cpu.emit.cached_attention import CachedAttention
from graphkiln.backends.cpu.emit.panels import Matrix, dot, odd_lines
from graphkiln.backends.cpu.micro_kernels import Arithmetic
from graphkiln.backends.cpu.schedules import MOST_THIN_ROWS, AttentionSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT16, DType
from graphkiln.ir.kernel import Attention


class _Block(NamedTuple):
    """The keys or the values of one block: a row of `depth` for each key."""

    name: str
    rows: Matrix
    depth: int
    eighths: range  # Of the next block, which its passes prefetch. That for the scales takes the first.


class RoundedAttention(CachedAttention):
    def __init__(self, kernel: Attention, schedule: AttentionSchedule) -> None:
        super().__init__(kernel, schedule)
        self.depth, self.channels = dims.fixed(kernel.depth.extent), dims.fixed(kernel.channel.extent)
        self.of_keys, self.of_values = (
            Arithmetic(schedule.micro, INT16, dims.fixed(padded(depth, self.span)), scaled=True)
            for depth in (self.depth, schedule.block_keys)
        )
        for name in ("key", "value"):
            self.function.scratch(f"{name}_scales", self.dtype, 2 * schedule.block_keys)
        self.function.line(f"is_thin = {self.bottom - self.top} <= {min(MOST_THIN_ROWS, self.tile.rows)}")

    def queries(self) -> Matrix:
        assert self.q
        codes = self._codes("queries", self.schedule.block_queries, self.of_keys)
        self.function.call(
            "round_queries",
            f"round_queries((codes, codes_stride), (q, q_stride), rows, {self.depth}, {self.tile.lanes})",
            **codes.passed_as("codes"),
            **self.q.at(self.top, 0).passed_as("q"),
            rows=(None, self.bottom - self.top),
        )
        return codes.at(-self.top, 0)

    def pack(self, key0: Dim, keys: Dim) -> tuple[Panels, Panels]:
        self.next_block(key0, keys)
        k = self.rounded_panels("key_codes", self.of_keys, self.schedule.block_keys)
        v = self.rounded_panels("value_codes", self.of_values, self.width)
        with self.function.block("if not is_thin"), self.function.flushing_denormals():
            for block, panels in (self._keys(key0), k), (self._values(key0), v):
                self._find_scales(block, keys)
                first = f"(panels, {panels(self.tile.columns).start - panels(0).start})"
                shape = f", columns={self.tile.columns}"
                self._call(f"pack_{block.name}s", block, keys, f"{first}, ", shape, panels=(INT16, panels(0).address))
        return k, v

    def multiply_keys(self, q: Matrix, k: Panels, tile: ScoreTile) -> None:
        function, q = self.function, q.at(tile.row0, 0)
        with function.block("if is_thin"):
            self._find_scales(self._keys(tile.key0), tile.keys)
            self._thin("thin_scores", self._keys(tile.key0), self.scores, q, tile)
        with function.block("else"), function.loop("col0", 0, tile.keys, self.tile.columns) as col0:
            dot(function, self.scores.at(0, col0), q, k(col0), tile.rows, self.of_keys.block, self.tile, self.of_keys)

    def multiply_values(self, v: Panels, tile: ScoreTile) -> None:
        function, sums = self.function, self.running.sums.at(tile.row0, 0)
        codes = self._codes("shares", self.tile.rows, self.of_values)
        with function.block("if is_thin"):
            self._find_scales(self._values(tile.key0), tile.keys)
        function.call(
            "round_weights",
            f"round_weights((codes, codes_stride), (weights, weights_stride), scales, rows, keys, {self.tile.lanes})",
            **codes.passed_as("codes"),
            **self.weights.passed_as("weights"),
            scales=(self.dtype, "value_scales"),
            rows=(None, tile.rows),
            keys=(None, tile.keys),
        )
        with function.block("if is_thin"):
            self._thin("thin_values", self._values(tile.key0), sums, codes, tile)
        with function.block("else"), function.loop("col0", 0, self.width, self.tile.columns) as col0:
            depth = padded(tile.keys, self.span)
            dot(function, sums.at(0, col0), codes, v(col0), tile.rows, depth, self.tile, self.of_values, add="True")

    def _codes(self, name: str, rows: int, how: Arithmetic) -> Matrix:
        """Room for a left operand."""
        pitch = odd_lines(how.row_length(how.block), INT16)
        return Matrix(self.function.scratch(name, INT16, rows * pitch), INT16, how.row_header, pitch)

    def _keys(self, key0: Dim) -> _Block:
        assert self.k
        rows = Matrix(self.k.pointer, self.k.dtype, self.k.at(0, key0).start, self.k.column_stride)
        return _Block("key", rows, self.depth, range(4))

    def _values(self, key0: Dim) -> _Block:
        return _Block("value", self.v.at(key0, 0), self.channels, range(4, 8))

    def _find_scales(self, block: _Block, keys: Dim) -> None:
        self._call("find_scales", block, keys)

    def _thin(self, name: str, block: _Block, results: Matrix, left: Matrix, tile: ScoreTile) -> None:
        operands = results.passed_as("c") | left.passed_as("a") | {"rows": (None, tile.rows)}
        first = "(c, c_stride), (a, a_stride), rows, "
        self._call(name, block, tile.keys, first, f", micro={self.schedule.micro.name}", **operands)

    def _call(
        self,
        name: str,
        block: _Block,
        keys: Dim,
        first: str = "",
        last: str = "",
        **args: tuple[DType | None, Dim | str],
    ) -> None:
        """Calls a pass over a block. `first` and `last` are its own arguments, around those that all passes have."""
        eighths = block.eighths[:1] if name == "find_scales" else block.eighths[1:]
        eighth = min(self.depth, self.channels) // 8
        k, v = (of(variable("next0")).rows.at(0, keys * eighths.start * eighth) for of in (self._keys, self._values))
        operands = f"(scales, scales + {self.schedule.block_keys}), (source, {block.rows.row_stride}), keys, (k, v)"
        shape = f"pace={len(eighths) * eighth}, depth={block.depth}, lanes={self.tile.lanes}"
        self.function.call(
            name,
            f"{name}({first}{operands}, {shape}{last})",
            **args,
            scales=(self.dtype, f"{block.name}_scales"),
            source=(block.rows.dtype, block.rows.address),
            keys=(None, keys),
            k=(k.dtype, k.address),
            v=(v.dtype, v.address),
        )
