"""`gk.ops`: functions on tensors. Each composite is written once, here, and shared by all front ends."""

from graphkiln.frontends.ops.basic import (
    argmax,
    argmin,
    attention,
    ceil,
    concat,
    cos,
    dequantize,
    erf,
    exp,
    floor,
    gelu,
    isinf,
    isnan,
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
from graphkiln.frontends.ops.elementary import atan
from graphkiln.frontends.ops.layers import batch_norm, group_norm, snake, softplus
from graphkiln.frontends.ops.noise import random_normal, random_uniform
from graphkiln.frontends.ops.norms import layer_norm
from graphkiln.frontends.ops.resampling import resize
from graphkiln.frontends.ops.windows import avg_pool, max_pool, pad, stft

__all__ = [
    "argmax", "argmin", "atan", "attention", "avg_pool", "batch_norm", "ceil", "concat", "conv", "conv_transpose",
    "cos", "dequantize", "erf", "exp", "floor", "gelu", "group_norm", "isinf", "isnan", "layer_norm", "log",
    "log_softmax", "max_pool", "maximum", "minimum", "pad", "random_normal", "random_uniform", "relu", "resize",
    "rint", "scatter", "sigmoid", "sign", "sin", "snake", "softmax", "softplus", "sqrt", "stft", "take", "tanh",
    "trunc", "where",
]  # fmt: skip
