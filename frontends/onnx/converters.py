"""The table of converters. An op outside the standard domain is keyed as `domain.Op`."""

from graphkiln.frontends.onnx import (
    activations,
    control,
    convolution,
    lengths,
    math,
    movement,
    noise,
    recurrent,
    sequences,
    spatial,
)
from graphkiln.frontends.onnx.call import Converter

_FAMILIES = (activations, control, convolution, lengths, math, movement, noise, recurrent, sequences, spatial)
CONVERTERS: dict[str, Converter] = {op: convert for family in _FAMILIES for op, convert in family.CONVERTERS.items()}
