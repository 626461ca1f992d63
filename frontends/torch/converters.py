"""The tables of converters, by the names of ATen's overloads: `relu`, `add.Tensor`."""

import torch

from graphkiln.frontends.torch import (
    creation,
    indexing,
    layers,
    movement,
    ordering,
    pointwise,
    recurrent,
    reductions,
    spatial,
    spectra,
)
from graphkiln.frontends.torch.call import Converter

_FAMILIES = (creation, indexing, layers, movement, ordering, pointwise, recurrent, reductions, spatial)
CONVERTERS: dict[str, Converter] = {op: convert for family in _FAMILIES for op, convert in family.CONVERTERS.items()}
COMPLEX_CONVERTERS = spectra.CONVERTERS  # For the nodes that take or give a complex tensor.


def op_name(target: object) -> str:
    if isinstance(target, torch._ops.OperatorBase):
        return str(target.name()).removeprefix("aten::")
    return getattr(target, "__name__", str(target))


def overload(name: str) -> torch._ops.OpOverload:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")
