"""One ATen node, as the function that converts it sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.torch.scalars import Scalars
from graphkiln.frontends.torch.tensors import dtype_of
from graphkiln.ir.dims import Shape
from graphkiln.ir.dtypes import BOOL, UINT8, DType, Scalar, compute_type

Number: TypeAlias = Tensor | Scalar  # What a schema calls a Tensor may be a number, and a Scalar may be computed.


@dataclass(frozen=True)
class AtenNode:
    node: torch.fx.Node
    builder: Builder
    scalars: Scalars
    values: Mapping[torch.fx.Node, Any]

    @property
    def example(self) -> torch.Tensor:
        """PyTorch's own account of the first result."""
        value = self.node.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @property
    def dtype(self) -> DType:
        return dtype_of(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return self.scalars.shape(self.example.shape)

    def common_type(self) -> DType:
        """To which the first two arguments are promoted, for an op whose result does not show it."""
        examples = (arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg for arg in self.node.args[:2])
        kinds = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}  # Asking for their values would fix them.
        return dtype_of(torch.result_type(*(kinds.get(type(x), x) for x in examples)))

    def cast(self, x: Number, dtype: DType | None = None) -> Tensor:
        """To the result's dtype, by default. An integer that does not fit wraps, as in PyTorch."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(x, Tensor):
            return x.astype(dtype)
        with np.errstate(all="ignore"):
            return self.builder.adopt(np.array(x).astype(dtype))

    def operand(self, x: Number) -> Tensor:
        """In the type that PyTorch computes the result in. Bools count as bytes."""
        return self.cast(x, UINT8 if self.dtype == BOOL else compute_type(self.dtype))

    def full(self, value: Number) -> Tensor:
        return self.cast(value).broadcast_to(self.shape)


# A converter takes the AtenNode, and then the op's arguments in the order of its schema, with the defaults filled in,
# but for those in `IMPLIED`. Lengths and axes are Dims. Its results are then cast and reshaped to PyTorch's types, so a
# reduction need not mind `keepdim`, nor arithmetic round to float16.
Converter: TypeAlias = Callable[..., Any]
IMPLIED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "keepdim", "generator"}


def table(rows: Mapping[str, Converter]) -> dict[str, Converter]:
    """A row's key lists the overloads that it converts."""
    return {name: converter for names, converter in rows.items() for name in names.split()}


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a scalar have an axis 0."""
    return x.reshape(x.shape or (1,))
