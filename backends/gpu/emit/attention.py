"""Prints flash attention: a program takes a block of queries, and meets the keys a block at a time."""

from graphkiln.backends.common import ZERO_IF
from graphkiln.backends.gpu.arithmetic import Arithmetic
from graphkiln.backends.gpu.emit.function import Function
from graphkiln.backends.gpu.emit.values import Values, cast
from graphkiln.backends.gpu.schedules import BlockSchedule
from graphkiln.ir import dims
from graphkiln.ir.dims import Axis
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Load
from graphkiln.ir.kernel import Attention
from graphkiln.ir.plan.backend import Emitted


def emit_attention(kernel: Attention, block: BlockSchedule, arithmetic: Arithmetic) -> Emitted:
    function = Function(kernel, block)
    values, line = Values(function), function.line
    query, key, depth, channel = kernel.query, kernel.key, kernel.depth, kernel.channel
    channels = block.channels
    shallow = dims.at_most(depth.extent, block.depth)  # Then the queries are loaded once.

    def along(axis: Axis, start: str, size: int, shape: str) -> None:
        values.lay_out(axis, f"{start}{function.arange(size, shape)}")

    def along_keys(shape: str) -> None:
        values.lay_out(key, f"first + {function.arange(block.columns, shape)}", end=end)

    def load_queries(start: str) -> None:
        if kernel.q:
            across = Axis("d", depth.extent)  # Triton wants a variable that outlives a loop to keep its shape.
            along(across, start, block.depth, "[None, :]")
            offset = dims.substitute(kernel.q.offset, {depth: dims.of(across)})
            line(f"queries = {values.load(Load(kernel.q.dtype, kernel.q.param, offset, None, None), [query, across])}")

    def widened(load: Load, *axes: Axis) -> str:
        return cast(values.load(load, axes), load.dtype, FLOAT32)

    def multiply(start: str) -> None:
        if kernel.k:
            along(depth, start, block.depth, "[:, None]")
            line(f"keys = {widened(kernel.k, depth, key)}")
            line(f"scores = {arithmetic.dot('queries', 'keys', 'scores')}")

    grid = (
        *kernel.axes,
        Axis("down", dims.ceil_div(query.extent, block.rows)),
        Axis("across", dims.ceil_div(channel.extent, channels)),
    )
    function.split(function.program(), grid)
    along(query, f"down * {block.rows} + ", block.rows, "[:, None]")
    along(channel, f"across * {channels} + ", channels, "[None, :]")
    if shallow:
        load_queries("")
    line(f'peak = tl.full(({block.rows}, 1), float("-inf"), tl.float32)')
    line(f"total = tl.zeros(({block.rows}, 1), tl.float32)")
    line(f"sums = tl.zeros(({block.rows}, {channels}), tl.float32)")
    values.hoist([kernel.score, *(x.indirect for x in (kernel.k, kernel.v) if x and x.indirect)], [key])

    begin, end = "0", function.index(key.extent)
    if kernel.limit:
        line(f"limit = tl.where(query_valid, tl.minimum({values.operand(kernel.limit)}, {end}), 0)")
        line(f"{(end := 'end')} = tl.max(limit)")
    if kernel.window:
        line(f"oldest = tl.maximum(tl.min(tl.where(query_valid, limit, end)) - {kernel.window}, 0)")
        line(f"{(begin := 'begin')} = oldest // {block.columns} * {block.columns}")
    with values.nested(), function.block(f"for first in range({begin}, {end}, {block.columns})"):
        along_keys("[None, :]")
        line(f"scores = tl.zeros(({block.rows}, {block.columns}), tl.float32)")
        if shallow:
            multiply("")
        else:
            with function.block(f"for start in range(0, {function.index(depth.extent)}, {block.depth})"):
                load_queries("start + ")
                multiply("start + ")
        values.define_product(kernel.score, "scores")
        seen = "key < limit" if kernel.limit else "query_valid & key_valid"
        line(f'scores = tl.where({seen}, {values.operand(kernel.score)}, float("-inf"))')
        line("higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))")
        line('shift = tl.where(higher == float("-inf"), 0.0, higher)  # -inf - -inf would be NaN.')
        line("weights, decay = tl.exp(scores - shift), tl.exp(peak - shift)")
        line("peak, total = higher, total * decay + tl.sum(weights, 1, keep_dims=True)")
        along_keys("[:, None]")
        line(f"values = {widened(kernel.v, key, channel)}")
        line(f"sums = {arithmetic.dot('weights', 'values', 'sums * decay')}")

    if not dims.at_most(1, key.extent):
        line(f"total = tl.where({function.index(key.extent)} == 0, 1.0, total)")
    zero_if = ZERO_IF.get(kernel.zero_rows)
    values.define_product(kernel.value, f"tl.where({zero_if}, 0.0, sums / total)" if zero_if else "sums / total")
    values.store([query, channel])
    return function.finish(dims.product(axis.extent for axis in grid))
