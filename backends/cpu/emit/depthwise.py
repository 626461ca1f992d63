"""Prints depthwise convs. A task stages only its own channels, as float32, in which sums of bytes are exact too."""

import math

from graphkiln.backends.cpu.emit.function import offset
from graphkiln.backends.cpu.emit.panels import Matrix
from graphkiln.backends.cpu.emit.staging import Block, strides_of, weighted
from graphkiln.backends.cpu.schedules import DepthwiseSchedule
from graphkiln.backends.writer import variable
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64
from graphkiln.ir.kernel import Conv
from graphkiln.ir.plan.backend import Emitted

_COST = 4  # Of a tap, in a dense product's multiply-adds.


def emit_depthwise(kernel: Conv, schedule: DepthwiseSchedule) -> Emitted:
    block = Block(kernel, schedule.tiling, schedule.width, schedule.lanes)
    function, tiling, width, line = block.function, schedule.tiling, schedule.width, schedule.tiling[block.line]
    function.dtypes[kernel.weights] = FLOAT32
    dtype, taps = FLOAT32 if kernel.source.dtype == FLOAT32 else INT32, math.prod(kernel.taps)
    runs = [tiled.taps // schedule.run if tiled is line else tiled.taps for tiled in tiling]
    block.lay_out(FLOAT32, width, spare=schedule.outputs * line.stride)
    function.scratch("starts", INT64, math.prod(runs))
    sums = Matrix(function.scratch("sums", dtype, (line.tiles + schedule.outputs) * width), dtype, 0, width)

    block.stage(block.col0, block.col0 + block.columns)
    with block.loops("tap", runs) as index:
        reach = [
            at * tiled.dilation * (schedule.run if tiled is line else 1)
            for at, tiled in zip(index, tiling, strict=True)
        ]
        function.line(f"starts[{weighted(index, strides_of(runs, 1))}] = {weighted(reach, block.strides)}")
    with block.loops("t", [1 if tiled is line else n for tiled, n in zip(tiling, block.counts, strict=True)]) as index:
        read = [at * tiled.stride for at, tiled in zip(index, tiling, strict=True)]
        shape = f"outputs={schedule.outputs}, run={schedule.run}, stride={line.stride}, lanes={schedule.lanes}"
        function.call(
            f"slide_{schedule.run}",
            f"slide(sums, line, weights, starts, runs, length, {width}, {shape})",
            sums=(dtype, "sums"),
            line=(FLOAT32, offset("staged", weighted(read, block.strides))),
            weights=(FLOAT32, offset(f"x{kernel.weights}", variable("chunk") * taps * width)),
            starts=(INT64, "starts"),
            runs=(None, math.prod(runs)),
            length=(None, block.counts[block.line]),
        )
        with block.loops("p", [block.counts[block.line]]) as (position,):
            index[block.line] = position
            block.finish([first + at for first, at in zip(block.firsts, index, strict=True)], sums.at(position, 0))
    return function.finish(block.tasks, block.work(taps * _COST))
