"""The CPU's implementation of the Backend protocol."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from graphkiln.backends import workers
from graphkiln.backends.cpu import heuristics
from graphkiln.backends.cpu.blocks import BlockLayout, pack_blocks
from graphkiln.backends.cpu.emit.attention import BlockAttention
from graphkiln.backends.cpu.emit.blocks import BlockProduct
from graphkiln.backends.cpu.emit.cached_attention import CachedAttention
from graphkiln.backends.cpu.emit.chain import emit_chain
from graphkiln.backends.cpu.emit.columns import emit_columns
from graphkiln.backends.cpu.emit.conv import emit_conv
from graphkiln.backends.cpu.emit.depthwise import emit_depthwise
from graphkiln.backends.cpu.emit.loops import emit_loops
from graphkiln.backends.cpu.emit.matmul import DenseProduct
from graphkiln.backends.cpu.emit.movement import emit_interleaved, emit_transposed
from graphkiln.backends.cpu.emit.planes import emit_planes
from graphkiln.backends.cpu.emit.rounded_attention import RoundedAttention
from graphkiln.backends.cpu.emit.sliding import emit_sliding
from graphkiln.backends.cpu.emit.sorting import emit_sort
from graphkiln.backends.cpu.micro_kernels import FMA, MicroKernel, usable
from graphkiln.backends.cpu.packing import pack_conv, pack_depthwise, pack_matrix, pack_stack
from graphkiln.backends.cpu.schedules import (
    AttentionSchedule,
    ChainSchedule,
    ColumnSchedule,
    ConvSchedule,
    DepthwiseSchedule,
    InterleavedSchedule,
    LoopSchedule,
    MatmulSchedule,
    PlaneSchedule,
    SlidingSchedule,
    SortSchedule,
    TransposedSchedule,
    micro_kernels_of,
)
from graphkiln.base.versions import require_version
from graphkiln.ir import dims
from graphkiln.ir.dtypes import Array, as_dtype
from graphkiln.ir.graph import Node
from graphkiln.ir.kernel import Attention, Chain, Conv, Kernel, MapReduce, Matmul, Scan, Scatter, Sort
from graphkiln.ir.plan import abi
from graphkiln.ir.plan.backend import Capabilities, Emitted, Schedule
from graphkiln.ir.plan.options import DEFAULTS, Options
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import Target
from graphkiln.ir.plan.tuning import Knobs
from graphkiln.ir.quantized import FORMATS


@dataclass(frozen=True)
class CpuBackend:
    codegen: ClassVar[str] = "graphkiln.backends.cpu.native.codegen"
    runtime_sources: ClassVar[tuple[Source, ...]] = (
        Source(abi.DISPATCHER, "", ()),
    )  # The code generator has its text.

    target: Target
    processes: int = 1
    options: Options = DEFAULTS
    passes: Callable[[MicroKernel], bool] = field(default=lambda row: True, compare=False)  # Its check on this CPU.

    @cached_property
    def capabilities(self) -> Capabilities:
        faster = any(row.stands_in_for_float32 for row in usable(self.target))
        favours_dense = faster and bool(self.options.winograd)
        return Capabilities(
            shares_kernels=True,
            runs_chains=True,
            stages_rows=True,
            convolves_planes=True,
            writes_views=True,
            favours_dense_weights=favours_dense,
            compresses=True,
            narrows_weights=True,
            rounds_activations=True,
        )

    def schedule(self, kernel: Kernel, knobs: Knobs) -> Schedule:
        """A micro-kernel is checked when it is first chosen. If it fails, the choice is made again without it."""
        target = self.target
        if isinstance(kernel, Chain):
            # Winograd's tiles would start where a band does, and so results would depend on the thread count.
            stages = tuple(self.schedule(stage.kernel, Knobs({"points": 0})) for stage in kernel.stages)
            return heuristics.choose_chain(kernel, knobs, target, stages)
        while True:
            schedule = heuristics.choose(kernel, knobs, target, self.options)
            failed = [row.name for row in micro_kernels_of(schedule) if row.twin and not self.passes(row)]
            if not failed:
                return schedule
            target = replace(target, faulty=",".join([target.faulty, *failed]))

    def refusal(self, node: Node) -> str | None:
        return None

    def emit(self, kernel: Kernel, schedule: Schedule) -> list[Emitted]:
        match kernel, schedule:
            case MapReduce() | Scan() | Scatter(), LoopSchedule():
                return [emit_loops(kernel, schedule)]
            case MapReduce(), TransposedSchedule():
                return [emit_transposed(kernel, schedule)]
            case MapReduce(), InterleavedSchedule():
                return [emit_interleaved(kernel, schedule)]
            case MapReduce(), SlidingSchedule():
                return [emit_sliding(kernel, schedule)]
            case MapReduce(), ColumnSchedule():
                return [emit_columns(kernel, schedule)]
            case Sort(), SortSchedule():
                return [emit_sort(kernel, schedule)]
            case Matmul(), MatmulSchedule():
                return [(BlockProduct if schedule.arithmetic.form else DenseProduct)(kernel, schedule).emit()]
            case Conv(), ConvSchedule():
                return [emit_conv(kernel, schedule)]
            case Conv(), DepthwiseSchedule():
                return [emit_depthwise(kernel, schedule)]
            case Conv(), PlaneSchedule():
                return [emit_planes(kernel, schedule)]
            case Attention(), AttentionSchedule(parts=0):
                return [BlockAttention(kernel, schedule).emit()]
            case Attention(), AttentionSchedule():
                return (CachedAttention if schedule.micro is FMA else RoundedAttention)(kernel, schedule).launches()
            case Chain(), ChainSchedule():
                stages = zip(kernel.stages, schedule.stages, strict=True)
                return [emit_chain(kernel, schedule, [self.emit(each.kernel, how)[0] for each, how in stages])]
        raise TypeError(f"a {type(kernel).__name__} cannot run under a {type(schedule).__name__}")

    def pack(self, kernel: Kernel, schedule: Schedule, param: int, weight: Array) -> Array:
        match kernel, schedule:
            case Chain(), ChainSchedule():
                stage, how = next(
                    pair for pair in zip(kernel.stages, schedule.stages, strict=True) if param in pair[0].args
                )
                return self.pack(stage.kernel, how, stage.args.index(param), weight)
            case Matmul(), _ if weight.ndim == 3:
                return pack_stack(weight, partial(self.pack, kernel, schedule, param))
            case Conv(), ConvSchedule():
                return pack_conv(weight, dims.fixed(kernel.n.extent), schedule)
            case Conv(), PlaneSchedule():
                return np.ascontiguousarray(weight)
            case Conv(), DepthwiseSchedule():
                return pack_depthwise(weight, schedule)
            case Matmul(), MatmulSchedule(arithmetic=how) if how.form:
                return pack_blocks(weight, BlockLayout(how.form, how.micro), schedule.tile.columns)
            case Matmul(), MatmulSchedule():
                if kernel.format:
                    weight = np.ascontiguousarray(weight).view(as_dtype(FORMATS[kernel.format].dtype)).T
                return pack_matrix(weight, schedule.tile.columns, schedule.arithmetic)
        raise TypeError(f"a {type(kernel).__name__} has no weights to pack")

    def build(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        if sources:
            require_version("numba")
        return workers.build(self.codegen, "object_code", sources, self.target, self.processes)

    def disassemble(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        return workers.build(self.codegen, "assembly", sources, self.target, self.processes)
