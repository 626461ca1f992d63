"""`gk.ops`: functions on tensors. Each composite is written once, here, and shared by all front ends."""

from graphkiln.frontends.ops.basic import (
    argmax,
    argmin,
    attention,
    ceil,
    concat,
    cos,
    erf,
    exp,
    floor,
    gelu,
    isinf,
    isnan,
    layer_norm,
    log,
    log_softmax,
    maximum,
    minimum,
    relu,
    rint,
    scatter,
    sigmoid,
    sign,
    sin,
    softmax,
    sqrt,
    take,
    tanh,
    trunc,
    where,
)
from graphkiln.frontends.ops.convolution import conv, conv_transpose

__all__ = [
    "argmax", "argmin", "attention", "ceil", "concat", "conv", "conv_transpose", "cos", "erf", "exp", "floor",
    "gelu", "isinf", "isnan", "layer_norm", "log", "log_softmax", "maximum", "minimum", "relu", "rint", "scatter",
    "sigmoid", "sign", "sin", "softmax", "sqrt", "take", "tanh", "trunc", "where",
]  # fmt: skip
