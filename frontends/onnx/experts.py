"""Converters for onnxruntime's mixtures of experts. Weights are stacks of [experts, outputs, inputs]."""

import math
from collections.abc import Callable
from functools import partial

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.microsoft import total_of
from graphkiln.frontends.onnx.narrow_types import unpacked
from graphkiln.frontends.onnx.options import choice, of_rank, supporting
from graphkiln.frontends.onnx.packed_weights import as_blocks, format_on_integers
from graphkiln.frontends.ops.arrays import full_like, narrow, take_along
from graphkiln.frontends.ops.basic import like, silu
from graphkiln.frontends.ops.experts import Tiles, route
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64, UINT8

_Layer = Callable[[Tensor, Tiles], Tensor]  # Of [tiles, height, inputs], by each tile's expert.

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": ops.relu,
    "gelu": partial(ops.gelu, approximate=True),
    "silu": silu,
    "identity": lambda x: x,
}
_ATTRIBUTES = (
    "activation_alpha", "activation_beta", "activation_type", "k", "normalize_routing_weights", "swiglu_fusion",
    "swiglu_limit",
)  # fmt: skip


def _mix(
    call: OnnxNode, layers: list[_Layer], shares: Callable[[Tensor, Tensor], Tensor], *, decodes: bool = False
) -> Tensor:
    """`layers` are the first, the second, and any third, which is beside the first.

    `shares` weighs the chosen experts, given all the scores and the choice.
    """
    x, scores, used = total_of(of_rank(call, 0, 2, 3)), total_of(of_rank(call, 1, 2)), call.attr("k", 1)
    tokens, experts, width = dims.product(x.shape[:-1]), call[2].shape[0], x.shape[-1]
    if not isinstance(experts, int) or not 0 < used <= experts:
        raise GraphkilnError(f"k must be from 1 to a fixed number of experts, but is {used} for the weights {call[2]}")
    call.builder.assume(scores.shape[1], "==", experts, "a score for each of its {1} experts, not {0} scores")
    scores = scores.reshape(tokens, experts)
    chosen, tiles = route(scores, used, tall=decodes, last_wins=True)
    inputs = ops.take(x.reshape(tokens, width), tiles.tokens)
    first, second, *third = layers
    hidden = _activated(call, first(inputs, tiles), third[0](inputs, tiles) if third else None)
    return like(call[0], tiles.mixed(second(hidden, tiles), shares(scores, chosen)).reshape(x.shape))


def _activated(call: OnnxNode, gate: Tensor, up: Tensor | None) -> Tensor:
    name, fusion = choice(call, "activation_type", [*_ACTIVATIONS, "swiglu"], "relu"), call.attr("swiglu_fusion", 0)
    if name != "swiglu":
        return _ACTIVATIONS[name](gate) if up is None else _ACTIVATIONS[name](gate) * up
    if fusion not in ((1, 2) if up is None else (0,)):
        raise GraphkilnError(f"swiglu_fusion must be 0 with a third layer, and else 1 or 2, not {fusion}")
    if up is None:
        half = gate.shape[2] // 2
        pairs = gate.reshape(*gate.shape[:2], *((half, 2) if fusion == 1 else (2, half)))
        gate, up = (pairs[..., part] if fusion == 1 else pairs[:, :, part] for part in range(2))
    limit = call.attr("swiglu_limit", math.inf)
    gate, up = ops.minimum(gate, limit), ops.minimum(ops.maximum(up, -limit), limit)
    alpha, beta = float(call.attr("activation_alpha", 1.0)), float(call.attr("activation_beta", 0.0))
    return gate * ops.sigmoid(gate * alpha) * (up + beta)


def _with_bias(y: Tensor, biases: Tensor | None, tiles: Tiles) -> Tensor:
    return y if biases is None else total_of(y, ops.take(biases, tiles.experts)[:, None])


def _normalized(call: OnnxNode, shares: Tensor) -> Tensor:
    if not call.attr("normalize_routing_weights", 0):
        return shares
    total = shares.sum(-1, keepdims=True)
    return ops.where(total == 0, 0, shares / total)


@supporting(*_ATTRIBUTES, inputs=8, swiglu_limit_after_activation=0, use_sparse_mixer=0)
def _mixture(call: OnnxNode) -> Tensor:
    def layer(position: int, x: Tensor, tiles: Tiles) -> Tensor:
        stack = like(x, of_rank(call, position, 3)).swapaxes(1, 2)
        return _with_bias(x @ ops.take(stack, tiles.experts), call.optional(position + 1), tiles)

    def shares(scores: Tensor, chosen: Tensor) -> Tensor:
        return _normalized(call, take_along(ops.softmax(scores), chosen, -1))

    positions = (2, 4) if call.optional(6) is None and call.optional(7) is None else (2, 4, 6)
    return _mix(call, [partial(layer, position) for position in positions], shares)


class _QuantizedLayer:
    """The first layer of a QMoE or the second. Its codes are [experts, outputs, blocks, bytes of a block]."""

    def __init__(self, call: OnnxNode, number: int) -> None:
        position = 3 * number - 1
        bits = int(call.attr(f"fc{number}_expert_weight_bits", call.attr("expert_weight_bits", 4)))
        if bits not in (2, 4, 8) or call[position].dtype != UINT8:
            raise GraphkilnError(f"codes must have 2, 4 or 8 bits and lie in uint8, not {bits} and {call[position]}")
        rows, scale, zero = of_rank(call, position, 3), of_rank(call, position + 1, 2, 3), call.optional(10 + number)
        experts, outputs, nbytes = rows.shape
        blocks = 1 if scale.ndim == 2 else scale.shape[2]
        size = nbytes * 8 // bits // blocks
        if blocks != 1 and size != call.attr("block_size"):
            raise GraphkilnError(f"the scales {scale} do not fit the weights {rows} in blocks of block_size")
        if zero is not None:
            zero = unpacked(zero, bits)[..., : scale.shape[-1]].reshape(experts, outputs, blocks, 1)
        self._rows = rows.reshape(experts, outputs, blocks, nbytes // blocks)
        self._scale, self._zero = scale.astype(FLOAT32).reshape(experts, outputs, blocks, 1), zero
        self._bits, self._biases = bits, call.optional(position + 2)
        self.format = format_on_integers(call, bits, size, position, position + 1, 10 + number)

    def __call__(self, x: Tensor, tiles: Tiles) -> Tensor:
        y = self._on_integers(x, tiles, self.format) if self.format else self._on_floats(x, tiles)
        return _with_bias(y, self._biases, tiles)

    def _on_integers(self, x: Tensor, tiles: Tiles, form: str) -> Tensor:
        experts, outputs, blocks, nbytes = self._rows.shape
        stack = as_blocks(form, self._rows, self._scale, self._zero, dims.fixed(blocks * nbytes * 8 // self._bits))
        picked = ops.take(stack.reshape(experts, outputs, -1), tiles.experts)
        return x @ ops.dequantize(picked, form).swapaxes(-1, -2)

    def _on_floats(self, x: Tensor, tiles: Tiles) -> Tensor:
        """Tiles of one row decode the weights as they sum. Taller ones take turns, and decode one matrix each."""
        (count, height, _), (_, outputs, blocks, nbytes) = x.shape, self._rows.shape
        x = x.reshape(count, height, blocks, nbytes, 8 // self._bits).swapaxes(3, 4)  # In the order of `_decoded`.
        depth, last_row = dims.product(x.shape[2:]), tiles.places.max()

        def step(tile: Tensor, carried: list[Tensor]) -> list[Tensor]:
            matrix = self._decoded(ops.take(tiles.experts, tile)).reshape(outputs, depth)
            product = matrix @ ops.take(x, tile).reshape(height, depth).transpose()  # A left operand is not packed.
            goes_on = (tile + 1) * height <= last_row
            return [ops.scatter(carried[0], product, tile), goes_on.astype(INT64)]

        def in_turns() -> list[Tensor]:
            initial = [full_like(x, 0, (count, outputs, height)), x.builder.constant(1)]
            return [x.builder.loop(count, initial, step, flag=1)[0].swapaxes(1, 2)]

        def at_once() -> list[Tensor]:
            sums = (narrow(x, 1, 0, 1) * self._decoded(tiles.experts)).sum((2, 3, 4))
            return [sums[:, None].broadcast_to((count, height, outputs))]

        return x.builder.either(dims.minimum(height - 1, 1), in_turns, at_once)[0]

    def _decoded(self, experts: Tensor) -> Tensor:
        """A block is [codes in a byte, bytes], so that neighbouring values come from neighbouring bytes."""
        shifts = (experts.builder.arange(8 // self._bits) * self._bits).astype(INT32)[:, None]
        codes = ops.take(self._rows, experts)[..., None, :].astype(INT32) >> shifts & (1 << self._bits) - 1
        zero = 1 << self._bits - 1 if self._zero is None else ops.take(self._zero, experts)[..., None].astype(FLOAT32)
        return (codes.astype(FLOAT32) - zero) * ops.take(self._scale, experts)[..., None]


@supporting(
    *_ATTRIBUTES,
    *("accuracy_level", "block_size", "expert_weight_bits", "fc1_expert_weight_bits", "fc2_expert_weight_bits"),
    inputs=15,
    without=[8, 9, 10, 13],
    quant_type="int",
    weights_prepacked=(-1, 0),
    swiglu_limit_after_activation=0,
    use_sparse_mixer=0,
)
def _quantized_mixture(call: OnnxNode) -> Tensor:
    def shares(scores: Tensor, chosen: Tensor) -> Tensor:
        if call.optional(14) is None:  # onnxruntime's CPU kernel normalises these, whatever the attribute says.
            return ops.softmax(take_along(scores, chosen, -1))
        return _normalized(call, take_along(total_of(call[14]).reshape(scores.shape), chosen, -1))

    first, second = _QuantizedLayer(call, 1), _QuantizedLayer(call, 2)
    return _mix(call, [first, second], shares, decodes=not (first.format and second.format))


CONVERTERS: dict[str, Converter] = {"com.microsoft.MoE": _mixture, "com.microsoft.QMoE": _quantized_mixture}
