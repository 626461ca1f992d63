"""ONNX's activations: ops of their own, and what its recurrent ops call by name."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.ops.basic import rounds_once
from graphkiln.frontends.ops.elementary import expm1
from graphkiln.frontends.tensor import Operand, Tensor


@dataclass(frozen=True)
class Activation:
    function: Callable[..., Tensor]
    defaults: Mapping[str, float] = field(default_factory=dict)  # Of its parameters.

    def given(self, parameter: Callable[[str, float], float]) -> Callable[[Tensor], Tensor]:
        values = {name: parameter(name, default) for name, default in self.defaults.items()}
        return rounds_once(functools.partial(self.function, **values))

    def convert(self, call: OnnxNode) -> Tensor:
        return self.given(call.attr)(call[0])


def _leaky_relu(x: Tensor, alpha: Operand) -> Tensor:
    return ops.where(x < 0, x * alpha, x)


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return ops.minimum(ops.maximum(x * alpha + beta, 0), 1)


ACTIVATIONS = {
    "Affine": Activation(lambda x, alpha, beta: x * alpha + beta, {"alpha": 1, "beta": 0}),
    "Elu": Activation(lambda x, alpha: ops.where(x < 0, expm1(x) * alpha, x), {"alpha": 1}),
    "HardSigmoid": Activation(_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": Activation(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "LeakyRelu": Activation(_leaky_relu, {"alpha": 0.01}),
    "Mish": Activation(lambda x: x * ops.tanh(ops.softplus(x))),
    "Relu": Activation(ops.relu),
    "ScaledTanh": Activation(lambda x, alpha, beta: ops.tanh(x * beta) * alpha, {"alpha": 1, "beta": 1}),
    "Sigmoid": Activation(ops.sigmoid),
    "Softplus": Activation(ops.softplus),
    "Softsign": Activation(lambda x: x / (abs(x) + 1)),
    "Tanh": Activation(ops.tanh),
    "ThresholdedRelu": Activation(lambda x, alpha: ops.where(x <= alpha, 0, x), {"alpha": 1}),
}

# onnxruntime also fuses these into a conv or a product.
FUSED_ACTIVATIONS = {
    "Clip": Activation(lambda x, min, max: ops.minimum(ops.maximum(x, min), max), {"min": -math.inf, "max": math.inf}),
    "ParametricSoftplus": Activation(lambda x, alpha, beta: ops.softplus(x * beta) * alpha, {"alpha": 1, "beta": 1}),
    "Selu": Activation(
        lambda x, alpha, gamma: ACTIVATIONS["Elu"].function(x, alpha) * gamma, {"alpha": 1.6732632, "gamma": 1.050701}
    ),
}

CONVERTERS: dict[str, Converter] = {
    **{name: each.convert for name, each in ACTIVATIONS.items() if name not in ("Affine", "ScaledTanh")},
    "PRelu": lambda call: _leaky_relu(call[0], call[1]),
}
