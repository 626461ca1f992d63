"""The table of converters. An op outside the standard domain is keyed as `domain.Op`."""

from graphkiln.frontends.onnx import (
    activations,
    attention,
    control,
    convolution,
    experts,
    fused,
    grouped_attention,
    indexing,
    integer_products,
    legacy,
    lengths,
    linear_attention,
    math,
    microsoft,
    movement,
    noise,
    packed_weights,
    qlinear,
    quantize,
    recurrent,
    resize,
    sequences,
    spatial,
    spectra,
    vision,
)
from graphkiln.frontends.onnx.call import Converter

_FAMILIES = (
    activations, attention, control, convolution, experts, fused, grouped_attention, indexing, integer_products, legacy,
    lengths, linear_attention, math, microsoft, movement, noise, packed_weights, qlinear, quantize, recurrent, resize,
    sequences, spatial, spectra, vision,
)  # fmt: skip
CONVERTERS: dict[str, Converter] = {op: convert for family in _FAMILIES for op, convert in family.CONVERTERS.items()}
