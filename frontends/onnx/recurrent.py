"""Converters for ONNX's recurrent ops. Each direction is one native loop, after one product with all the inputs."""

from dataclasses import dataclass, replace

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.activations import ACTIVATIONS
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import choice, of_rank, supporting
from graphkiln.frontends.onnx.quantize import dequantize, dynamic_quantize
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.ops.recurrent import Activation, Cell, GruCell, LstmCell, RnnCell, recur
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import compute_type

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Recurrence:
    kind: type[Cell]
    gates: tuple[str, ...]
    states: int
    activations: list[str]
    rounded: Activation = lambda x: x  # What the products see of the input and of the hidden state.

    def convert(self, call: OnnxNode) -> list[Tensor]:
        backwards = _BACKWARDS[choice(call, "direction", _BACKWARDS, "forward")]
        x = of_rank(call, 0, 3)
        swapped, ways = call.attr("layout", 0), len(backwards)
        x = (x.swapaxes(0, 1) if swapped else x).astype(compute_type(x.dtype))
        (_, batch, depth), size = x.shape, call.attr("hidden_size", call[2].shape[-1])

        def given(position: int, *shape: Dim) -> Tensor:
            """Zeros, if it is left out."""
            if (tensor := call.optional(position)) is None:
                return like(x, 0).broadcast_to(shape)
            fixed = (pair for pair in zip(tensor.shape, shape, strict=True) if set(map(type, pair)) == {int})
            if tensor.ndim != len(shape) or any(a != b for a, b in fixed):
                raise GraphkilnError(f"input {call.proto.input[position]!r} must be {list(shape)}, not {tensor}")
            return like(x, tensor).reshape(shape)

        width, functions = len(self.gates) * size, self._functions(call, ways)
        w, r, b = given(1, ways, width, depth), given(2, ways, width, size), given(3, ways, 2 * width)
        initial = [
            given(5 + n, batch, ways, size).swapaxes(0, 1) if swapped else given(5 + n, ways, batch, size)
            for n in range(self.states)
        ]
        results = []
        for way, backward in enumerate(backwards):
            peepholes = None if call.optional(7) is None else given(7, ways, 3 * size)[way]
            cell, bias = self._cell(call, functions[way], r[way].transpose(), b[way].reshape(2, width), peepholes)
            driven = self.rounded(x) @ w[way].transpose()
            driven = driven if call.optional(3) is None else driven + bias
            states, collects = [state[way] for state in initial], bool(call.proto.output[0])
            results.append(recur(cell, driven, states, backward=backward, lengths=call.optional(4), collects=collects))
        y, *last = (ops.concat([x[..., None, :, :] for x in each], -3) for each in zip(*results, strict=True))
        outputs = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)] if swapped else [y, *last]
        return [like(call[0], output) for output in outputs]

    def _cell(
        self, call: OnnxNode, functions: list[Activation], weights: Tensor, biases: Tensor, peepholes: Tensor | None
    ) -> tuple[Cell, Tensor]:
        """With the bias to add before the loop. That is the sum of both, unless a reset gate scales the second."""
        if (limit := call.attr("clip", None)) is not None:  # An LSTM's cell state is not clipped.
            functions = [*(_clipped(function, limit) for function in functions[:2]), *functions[2:]]
        shared = self.gates, functions, weights
        if self.kind is LstmCell:
            coupled = bool(call.attr("input_forget", 0))
            return LstmCell(*shared, rounded=self.rounded, peepholes=peepholes, coupled=coupled), biases.sum(0)
        if self.kind is RnnCell:
            return RnnCell(*shared), biases.sum(0)
        if call.attr("linear_before_reset", 0):
            return GruCell(*shared, bias=biases[1]), biases[0]
        return GruCell(*shared, resets_first=True), biases.sum(0)

    def _functions(self, call: OnnxNode, ways: int) -> list[list[Activation]]:
        """For each direction. Each function that has an alpha or a beta takes the next from a list."""
        count = len(self.activations)
        names = [name.decode(errors="replace") for name in call.attr("activations", ())] or self.activations * ways
        known = {name.lower(): activation for name, activation in ACTIVATIONS.items()}
        if len(names) < count * ways or any(name.lower() not in known for name in names):
            raise GraphkilnError(f"it needs {count * ways} activations from {', '.join(ACTIVATIONS)}, not {names}")
        lists = {name: iter(call.attr(f"activation_{name}", ())) for name in ("alpha", "beta")}
        functions = [known[name.lower()].given(lambda which, default: next(lists[which], default)) for name in names]
        return [functions[way * count : (way + 1) * count] for way in range(ways)]


def _clipped(function: Activation, limit: float) -> Activation:
    return lambda x: function(ops.minimum(ops.maximum(x, -limit), limit))


_LSTM = _Recurrence(LstmCell, ("input", "output", "forget", "candidate"), 2, ["Sigmoid", "Tanh", "Tanh"])


@supporting(
    *("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "input_forget"),
    inputs=12,
    outputs=3,
)
def _dynamic_quantize_lstm(call: OnnxNode) -> list[Tensor]:
    """The input is quantized as a whole, and the hidden state at each time. The weights come transposed."""

    def weights(position: int, parameters: int) -> Tensor:
        codes = of_rank(call, position, 3)
        scale, zero = (call[parameters + n].reshape(codes.shape[0], 1, -1) for n in range(2))
        return dequantize(codes, scale, zero).swapaxes(1, 2)

    quantized = replace(_LSTM, rounded=lambda x: dequantize(*dynamic_quantize(x)))
    return quantized.convert(replace(call, inputs=[call[0], weights(1, 8), weights(2, 10), *call.inputs[3:8]]))


CONVERTERS: dict[str, Converter] = {
    "GRU": _Recurrence(GruCell, ("update", "reset", "candidate"), 1, ["Sigmoid", "Tanh"]).convert,
    "LSTM": _LSTM.convert,
    "RNN": _Recurrence(RnnCell, ("candidate",), 1, ["Tanh"]).convert,
    "com.microsoft.DynamicQuantizeLSTM": _dynamic_quantize_lstm,
}
