"""The table of converters. An op outside the standard domain is keyed as `domain.Op`."""

from graphkiln.frontends.onnx import activations, convolution, lengths, math, movement, noise, recurrent, spatial
from graphkiln.frontends.onnx.call import Converter

_FAMILIES = (activations, convolution, lengths, math, movement, noise, recurrent, spatial)
CONVERTERS: dict[str, Converter] = {op: convert for family in _FAMILIES for op, convert in family.CONVERTERS.items()}
