"""Converters for onnxruntime's linear attention, and for the conv and the gates around it."""

from functools import reduce
from operator import add

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.microsoft import total_of
from graphkiln.frontends.onnx.options import choice, of_rank, supporting
from graphkiln.frontends.ops.arrays import full_like, narrow, repeat
from graphkiln.frontends.ops.basic import like, silu
from graphkiln.frontends.ops.linear_attention import recall
from graphkiln.frontends.ops.norms import rms_norm
from graphkiln.frontends.slicing import with_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape

_RULES = ("linear", "gated", "delta", "gated_delta")
_L2_EPSILON = 1e-12
_MAX_TAPS = 64  # Each is a term of one sum. Models have four or fewer.


def _attend(
    call: OnnxNode, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, rate: Tensor | None, memory: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The memory is [batch, heads, key size, value size], and the others are [batch, time, heads, size]."""
    (batch, time, _, key_size), (heads, value_size) = q.shape, v.shape[2:]
    askers = dims.maximum(q.shape[2], heads)
    queries = _shared(q, askers).reshape(batch, time, heads, askers // heads, key_size).swapaxes(2, 3)
    qk = ops.concat([queries, _shared(k, heads)[:, :, None]], 2)[..., None]
    shape = batch, heads, key_size, value_size
    y, memory = recall(
        qk,
        v[:, :, :, None],
        None if decay is None else ops.exp(decay)[..., None],
        None if rate is None else rate[..., None],
        full_like(v, 0, shape) if memory is None else _shaped(like(v, memory), shape),
    )
    scale = call.attr("scale", 0.0) or 1 / ops.sqrt(like(y, key_size))
    return y.swapaxes(2, 3).reshape(batch, time, askers, value_size) * scale, memory


def _shared(x: Tensor, heads: Dim) -> Tensor:
    """Each head of [batch, time, heads, size] serves a run of these."""
    if dims.at_most(x.shape[2], 0) or dims.at_most(1, heads % x.shape[2]):
        raise GraphkilnError(f"{heads} heads cannot share {x.shape[2]}")
    return repeat(x, heads // x.shape[2], 2).reshape(with_axis(x.shape, 2, heads))


def _shaped(state: Tensor, shape: Shape) -> Tensor:
    if state.ndim != len(shape):
        raise GraphkilnError(f"its state must have rank {len(shape)}, not be {state}")
    for axis, (given, wanted) in enumerate(zip(state.shape, shape, strict=True)):
        state.builder.assume(given, "==", wanted, f"axis {axis} of its state to have the length {{1}}, not {{0}}")
    return state.reshape(shape)


def _gates(call: OnnxNode) -> tuple[Tensor | None, Tensor | None]:
    """The decay's logarithm and the rate, if the update rule has them."""
    rule = choice(call, "update_rule", _RULES, "gated_delta")
    return total_of(call[4]) if "gated" in rule else None, total_of(call[5]) if "delta" in rule else None


@supporting("chunk_size", "kv_num_heads", "q_num_heads", "scale", "update_rule", inputs=6, outputs=2, state_window=0)
def _linear_attention(call: OnnxNode) -> list[Tensor]:
    """`chunk_size` is only a hint. The keys may have fewer heads than the values."""
    q, k, v = (total_of(of_rank(call, position, 3)) for position in range(3))
    heads, (decay, rate) = call.attr("kv_num_heads"), _gates(call)

    def split(x: Tensor, count: Dim) -> Tensor:
        return x.reshape(*q.shape[:2], count, x.shape[-1] // count)

    queries = split(q, call.attr("q_num_heads"))
    y, memory = _attend(
        call,
        queries,
        split(k, k.shape[2] // queries.shape[3]),
        split(v, heads),
        None if decay is None else split(decay, heads),
        None if rate is None else rate.reshape(*q.shape[:2], rate.shape[-1], 1),
        call.optional(3),
    )
    y = like(call[0], y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]))
    return [y, like(y if call.optional(3) is None else call[3], memory)]


@supporting(
    *("beta_activation", "chunk_size", "gate_activation", "gate_lower_bound", "qk_l2_norm", "scale", "update_rule"),
    inputs=9,
    without=[3],
    outputs=2,
    state_update_capacity=0,
)
def _gated_delta_net(call: OnnxNode) -> list[Tensor]:
    """The tokens lie along one axis or two, and the state has its values before its keys."""
    state, is_packed = of_rank(call, 6, 4), call.optional(1) is None
    batch, heads, value_size, key_size = state.shape
    tokens = call[0].shape[: -1 if is_packed else -2]
    time = tokens[1] if len(tokens) == 2 else dims.product(tokens) // batch

    def split(x: Tensor, size: Dim) -> Tensor:
        return total_of(x).reshape(batch, time, dims.product(x.shape[len(tokens) :]) // size, size)

    if is_packed:
        width = (call[0].shape[-1] - heads * value_size) // 2
        q, k, v = narrow(call[0], -1, 0, width), narrow(call[0], -1, width, width), call[0][..., 2 * width :]
    else:
        q, k, v = call[0], call[1], call[2]
    q, k, v = split(q, key_size), split(k, key_size), split(v, value_size)
    if call.attr("qk_l2_norm", 0):
        q, k = (x * (1 / ops.sqrt((x * x).sum(-1, keepdims=True) + _L2_EPSILON)) for x in (q, k))
    decay, rate = _gates(call)
    if decay is not None:
        decay = _activated_decay(call, split(decay, 1 if decay.ndim == len(tokens) + 1 else key_size))
    if rate is not None:
        is_raw = choice(call, "beta_activation", ("none", "sigmoid"), "none") == "sigmoid"
        rate = split(ops.sigmoid(rate) if is_raw else rate, 1)
    y, memory = _attend(call, q, k, v, decay, rate, state.swapaxes(2, 3))
    return [like(call[0], y.reshape(*tokens, *y.shape[2:])), like(state, memory.swapaxes(2, 3))]


def _activated_decay(call: OnnxNode, x: Tensor) -> Tensor:
    activation = choice(call, "gate_activation", ("none", "softplus", "qwen", "sigmoid", "kda"), "none")
    if activation == "none":
        return x
    heads = x.shape[2]
    speed = ops.exp(like(x, call[7])).reshape(heads, 1)
    shifted = x + like(x, call[8]).reshape(heads, dims.product(call[8].shape) // heads)
    if activation in ("softplus", "qwen"):
        return -speed * ops.softplus(shifted)
    return ops.sigmoid(speed * shifted) * float(call.attr("gate_lower_bound", -5.0))


@supporting(
    *("activation", "channels_last", "dilation"),
    inputs=4,
    outputs=2,
    ndim=1,
    input_channel_offset=0,
    input_channels=0,
    state_channels_last=-1,
    state_length=0,
    state_update_capacity=0,
    state_window=0,
)
def _causal_conv(call: OnnxNode) -> list[Tensor]:
    """Each channel with its own past. The state is the end of that."""
    is_last, dilation = call.attr("channels_last", 0), call.attr("dilation", 1)
    if dilation < 1:
        raise GraphkilnError(f"dilation must be positive, not {dilation}")
    x, axis = (call[0], 1) if is_last else (of_rank(call, 0, 3), 2)
    channels, time = x.shape[2:] if is_last else (x.shape[1], 1), x.shape[axis]
    if not isinstance(taps := of_rank(call, 1, 3).shape[2], int) or not 0 < taps <= _MAX_TAPS:
        raise GraphkilnError(f"its weights need a fixed number of taps, from 1 to {_MAX_TAPS}, but are {call[1]}")
    kept = with_axis(x.shape, axis, (taps - 1) * dilation)
    window = ops.concat([full_like(x, 0, kept) if call.optional(3) is None else _shaped(call[3], kept), x], axis)
    weights = total_of(call[1]).reshape(*channels, taps)
    y = reduce(add, (total_of(narrow(window, axis, tap * dilation, time)) * weights[..., tap] for tap in range(taps)))
    y = total_of(y, None if call.optional(2) is None else call[2].reshape(channels))
    if choice(call, "activation", ("none", "silu", "swish"), "none") != "none":
        y = silu(y)
    return [like(x, y), narrow(window, axis, time, kept[axis])]


@supporting(inputs=4, outputs=2)
def _gate(call: OnnxNode) -> list[Tensor]:
    decay = like(call[0], ops.softplus(total_of(call[0], call[1])) * total_of(call[2]))
    return [decay, ops.sigmoid(call[3])] if any(call.proto.output[1:]) else [decay]


@supporting("activation", "epsilon", inputs=3)
def _gated_norm(call: OnnxNode) -> Tensor:
    x, (size,), gate = total_of(call[0]), of_rank(call, 1, 1).shape, total_of(call[2])
    heads = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
    y = rms_norm(heads, call[1], eps=call.attr("epsilon", 1e-5)).reshape(x.shape)
    is_sigmoid = choice(call, "activation", ("silu", "swish", "sigmoid"), "silu") == "sigmoid"
    return like(call[0], y * (ops.sigmoid(gate) if is_sigmoid else silu(gate)))


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.CausalConvWithState": _causal_conv,
    "com.microsoft.GatedAdd": supporting(inputs=3)(lambda call: call[0] + call[1] * call[2]),
    "com.microsoft.GatedDeltaNet": _gated_delta_net,
    "com.microsoft.GatedRMSNorm": _gated_norm,
    "com.microsoft.LinearAttention": _linear_attention,
    "com.microsoft.LinearAttentionGate": _gate,
}
