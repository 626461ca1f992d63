"""Keeps float32 between the float16 ops of a model, as onnxruntime does on a CPU. Only a `Cast` rounds on the way."""

from typing import Any

from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dtypes import FLOAT32, kind
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import VIEWS, Op

_MOVES = {*VIEWS, Op.CONCAT, Op.WHERE, Op.WHEN, Op.EITHER, Op.GATHER}


class UnroundedBuilder(Builder):
    """A value of a storage type that was computed in float32 has that as a twin, which later arithmetic reads."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._twins: dict[Node, Tensor] = {}

    def rounded(self, x: Tensor) -> Tensor:
        """The same value, without a twin."""
        node, args = x.node, (Tensor(self, arg) for arg in x.node.args)
        return Builder.make_as_is(self, node.op, *args, **node.attrs) if node in self._twins else x

    def make_as_is(self, op: Op, *args: Tensor, **attrs: Any) -> Tensor:
        if op is Op.CAST and attrs["dtype"] == FLOAT32 and args[0].node in self._twins:
            return self._twins[args[0].node]
        result = super().make_as_is(op, *args, **attrs)
        if op is Op.CAST and args[0].dtype == FLOAT32 and kind(result.dtype) == "s":
            self._twins[result.node] = args[0]
        elif self._twins and op in _MOVES and any(arg.node in self._twins for arg in args):
            wide = (self.make_as_is(Op.CAST, arg, dtype=FLOAT32) if arg.dtype == result.dtype else arg for arg in args)
            self._twins[result.node] = super().make_as_is(op, *wide, **attrs)
        return result
