"""The GPU's implementation of the Backend protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphkiln.backends import workers
from graphkiln.backends.gpu import loop_schedules, schedules
from graphkiln.backends.gpu.arithmetic import MAX_BYTE_DEPTH, Arithmetic, arithmetic_of
from graphkiln.backends.gpu.blocks import pack_blocks
from graphkiln.backends.gpu.emit import conv
from graphkiln.backends.gpu.emit.attention import emit_attention
from graphkiln.backends.gpu.emit.matmul import block_layout, emit_matmul, padded_matrix
from graphkiln.backends.gpu.emit.sorting import emit_sort
from graphkiln.backends.gpu.emit.split_rows import emit_loops
from graphkiln.backends.gpu.loop_schedules import LoopSchedule
from graphkiln.backends.gpu.size_classes import Tile, TiledSchedule
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, Array, kind
from graphkiln.ir.graph import Node
from graphkiln.ir.kernel import Attention, Chain, Conv, Kernel, Loops, MapReduce, Matmul, Scan, Scatter, Sort
from graphkiln.ir.ops import ANCHORS, Op
from graphkiln.ir.plan.backend import Capabilities, Emitted, Schedule
from graphkiln.ir.plan.driver import Image
from graphkiln.ir.plan.source import Source
from graphkiln.ir.plan.target import GpuTarget
from graphkiln.ir.plan.tuning import Knobs

_ATOMICS = {Op.ADD: "iuf", Op.MIN: "iu", Op.MAX: "iu"}  # Triton's float minimum and maximum lose NaN.


@dataclass(frozen=True)
class GpuBackend:
    # It shares no kernels, because constants in the source are what allows 32-bit indices and wide loads.
    capabilities: ClassVar[Capabilities] = Capabilities(
        has_device_memory=True, multiplies_halves=True, splits_reductions=True
    )
    codegen: ClassVar[str] = "graphkiln.backends.gpu.codegen"
    runtime_sources: ClassVar[tuple[Source, ...]] = ()

    target: GpuTarget
    processes: int = 1

    def refusal(self, node: Node) -> str | None:
        if "sums" in node.attrs:
            short = dims.at_most(dims.product(node.args[1].shape[:-1]), MAX_BYTE_DEPTH)
            return None if short else f"a sum of over {MAX_BYTE_DEPTH:,} products of bytes could saturate on the GPU"
        if node.op in ANCHORS and node.dtype != FLOAT32:
            return f"the GPU back end has no {node.op.value} of {node.dtype}"
        if node.op is Op.SCATTER and (combine := node.attrs.get("combine")):
            supported = kind(node.dtype) in _ATOMICS.get(combine, "") and node.dtype.itemsize >= 4
            return None if supported else f"the GPU has no atomic {combine.value} of {node.dtype}"
        return None

    def schedule(self, kernel: Kernel, knobs: Knobs) -> Schedule:
        if isinstance(kernel, Loops):
            return loop_schedules.choose(kernel, knobs, self.target.multiprocessors)
        assert not isinstance(kernel, Chain)
        return schedules.choose(kernel, knobs, self.target.multiprocessors)

    def emit(self, kernel: Kernel, schedule: Schedule) -> list[Emitted]:
        match kernel, schedule:
            case MapReduce() | Scan() | Scatter(), LoopSchedule():
                return emit_loops(kernel, schedule)
            case Sort(), LoopSchedule():
                return emit_sort(kernel, schedule)
            case Matmul(), TiledSchedule():
                return emit_matmul(kernel, schedule, self._arithmetic(kernel))
            case Conv(), TiledSchedule() | Tile():
                return conv.emit_conv(kernel, schedule, self._arithmetic(kernel))
            case Attention(), TiledSchedule():
                return emit_attention(kernel, schedule, self._arithmetic(kernel))
        raise TypeError(f"a {type(kernel).__name__} cannot run under a {type(schedule).__name__}")

    def pack(self, kernel: Kernel, schedule: Schedule, param: int, weight: Array) -> Array:
        """The depth of plain weights goes last, which tensor cores read without a transposition."""
        match kernel, schedule:
            case Matmul(format=""), TiledSchedule():
                return self._arithmetic(kernel).pack(weight.T, padded_matrix(kernel, schedule), depth_axes=1)
            case Matmul(), TiledSchedule():
                return pack_blocks(weight, block_layout(kernel, schedule))
            case Conv(), TiledSchedule():
                shape = conv.packed_shape(kernel, schedule)
                transposed = weight.reshape(shape[2], weight.shape[-2], shape[0], -1).transpose(2, 3, 0, 1)
                return self._arithmetic(kernel).pack(transposed, shape, depth_axes=2)
        return weight

    def _arithmetic(self, kernel: Matmul | Conv | Attention) -> Arithmetic:
        return arithmetic_of(kernel, self.target.precision)

    def build(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        if self.target.simulated:
            return ((s, Image.of(s, 0, 0, s.text.encode()).to_bytes()) for s in sources)
        return workers.build(self.codegen, "object_code", sources, self.target, self.processes)

    def disassemble(self, sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
        return workers.build(self.codegen, "assembly", sources, self.target, self.processes)
