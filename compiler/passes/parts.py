"""Builds the nodes that a rule puts in the place of one."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphkiln.compiler.passes.simplify import rules
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Node, make
from graphkiln.ir.ops import Op


class Maker:
    """Makes simplified nodes that stand for parts of one."""

    def __init__(self, whole: Node) -> None:
        self.whole = whole

    def __call__(self, op: Op, *args: Node, **attrs: Any) -> Node:
        return rules(make(op, *args, origin=self.whole.origin, **attrs))

    def reshape(self, x: Node, *shape: Dim) -> Node:
        return self(Op.RESHAPE, x, shape=shape)

    def permute(self, x: Node, *axes: int) -> Node:
        return self(Op.PERMUTE, x, axes=axes)

    def cast(self, x: Node, dtype: DType) -> Node:
        return self(Op.CAST, x, dtype=dtype)

    def constant(self, value: ArrayLike, dtype: DType | None = None) -> Node:
        return make(Op.CONSTANT, value=np.asarray(value, dtype, order="C"), origin=self.whole.origin)
