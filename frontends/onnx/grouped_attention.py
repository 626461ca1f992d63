"""The converter for onnxruntime's GroupQueryAttention, which keeps its own KV cache.

Each row of the batch has its own number of earlier positions, at the front of a cache that may be longer. Counts and
positions broadcast to [batch, heads, time, 1].
"""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.attention import Heads
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.microsoft import join_heads, rotated, split_heads
from graphkiln.frontends.onnx.options import of_rank, supporting
from graphkiln.frontends.ops.arrays import from_start, full_like, narrow
from graphkiln.frontends.ops.basic import like, positions
from graphkiln.frontends.ops.norms import rms_norm
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT64


@supporting(
    *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "sliding_window_cache"),
    *("do_rotary", "rotary_interleaved", "smooth_softmax", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
    inputs=17,
    without=[12, 13],
    outputs=3,
    qk_output=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=0,
)
def _group_query_attention(call: OnnxNode) -> list[Tensor]:
    q, k, v = _heads(call)
    (batch, _, time, _), (total,) = q.shape, call.dims(6)
    call.builder.assume(k.shape[2], "==", time, "a new key for each of its {1} queries, not {0} keys")
    ends = call[5].astype(INT64).reshape(batch, 1, 1, 1) + 1
    if call.optional(16) is None:
        earlier = ops.where(like(ends, total) == time, 0, ends - time)  # A prompt is padded on the right.
    else:
        earlier = ends - call[16].astype(INT64).reshape(ends.shape)
    if call.attr("do_rotary", 0):
        at = earlier + positions(q, 2)
        at = at if call.optional(16) is None else ops.minimum(at, ends - 1)  # Padding may lie past the tables.
        places = at.reshape(batch, time) if call.optional(9) is None else call[9]
        q, k = (rotated(x, places, call[7], call[8], bool(call.attr("rotary_interleaved", 0))) for x in (q, k))
    if call.attr("sliding_window_cache", 0):
        return _with_sliding_cache(call, Heads(q, k, v), earlier, ends)
    k, v = _appended(call.optional(3), k, earlier, total), _appended(call.optional(4), v, earlier, total)
    heads = Heads(q, narrow(k, 2, 0, total), narrow(v, 2, 0, total))
    return [_attend(call, heads, call.optional(10), earlier, ends), k, v]


def _heads(call: OnnxNode) -> tuple[Tensor, Tensor, Tensor]:
    x, heads, shared = of_rank(call, 0, 3), call.attr("num_heads"), call.attr("kv_num_heads")
    if call.optional(1) is None:
        packed = split_heads(x, heads + 2 * shared)
        q, k, v = packed[:, :heads], packed[:, heads : heads + shared], packed[:, heads + shared :]
    else:
        q, k, v = split_heads(x, heads), split_heads(call[1], shared), split_heads(call[2], shared)
    if call.optional(14) is not None or call.optional(15) is not None:
        eps = call.attr("qk_norm_epsilon", 1e-6)
        q = rms_norm(q, call[14], eps=call.attr("q_norm_epsilon", eps))
        k = rms_norm(k, call[15], eps=call.attr("k_norm_epsilon", eps))
    return q, k, v


def _appended(past: Tensor | None, new: Tensor, earlier: Tensor, least: Dim) -> Tensor:
    """A cache of at `least` that length, with the new positions after the `earlier` ones."""
    past = narrow(new, 2, 0, 0) if past is None else past
    cache = ops.pad(past, [(0, dims.maximum(least - past.shape[2], 0)), 0])
    cache = ops.where(positions(cache, 2) < earlier, cache, 0)
    at = from_start((earlier + positions(new, 2))[..., 0])
    return ops.scatter(cache, new, *(positions(new, axis)[..., 0] for axis in (0, 1)), at)


def _with_sliding_cache(call: OnnxNode, new: Heads, earlier: Tensor, ends: Tensor) -> list[Tensor]:
    """The cache keeps its length. Whenever it is full, it drops all that the next query's window leaves out."""
    window, capacity = int(call.attr("local_window_size", -1)), of_rank(call, 3, 4).shape[2]
    if window < 1:
        raise GraphkilnError("sliding_window_cache needs a positive local_window_size")
    call.builder.assume(window, "<=", capacity, "a cache that holds its window of {0} positions, not {1}")

    def dropped(count: Tensor) -> Tensor:
        stride = capacity - window + 1
        return ops.maximum(count - window, 0) // stride * stride

    first, length = dropped(earlier), capacity + new.k.shape[2]
    k, v = _appended(call[3], new.k, earlier - first, length), _appended(call[4], new.v, earlier - first, length)
    if (bias := call.optional(10)) is not None:  # Its columns count from the start of the text.
        bias = bias.broadcast_to([first.shape[0], *bias.shape[1:]])
        bias = _picked(bias, ops.minimum(first + call.builder.arange(length), bias.shape[-1] - 1))
    y = _attend(call, Heads(new.q, k, v), bias, earlier - first, ends - first)
    kept = ops.minimum(dropped(ends) - first + positions(call[3], 2), length - 1)
    return [y, _picked(k, kept[..., 0]), _picked(v, kept[..., 0])]


def _picked(x: Tensor, at: Tensor) -> Tensor:
    """Along the axis that is the last of `at`. Its others broadcast to the leading ones of `x`."""
    leading = x.shape[: at.ndim - 1]
    places = (x.builder.arange(n).reshape(n, *[1] * (len(leading) - axis)) for axis, n in enumerate(leading))
    return ops.take(x, *places, at)


def _attend(call: OnnxNode, heads: Heads, bias: Tensor | None, earlier: Tensor, ends: Tensor) -> Tensor:
    """A sink is one more key, before the others, whose value is zeros."""
    sinks, window, is_causal = call.optional(11), call.attr("local_window_size", -1), call.attr("causal", 1)
    if not is_causal and window >= 0:
        raise GraphkilnError("local_window_size needs causal=1")
    if sinks is None and call.attr("smooth_softmax", 0) == 1:
        sinks = full_like(heads.q, 0, [heads.q.shape[1]])
    if bias is not None:  # Its lengths have names of their own, and a broadcast would cut the kernel in two.
        bias = narrow(narrow(bias, -2, 0, heads.q.shape[2]), -1, 0, heads.k.shape[2])
    if sinks is not None:
        heads = Heads(heads.q, ops.pad(heads.k, [(1, 0), 0]), ops.pad(heads.v, [(1, 0), 0]))
        bias, earlier, ends = None if bias is None else ops.pad(bias, [(1, 0)]), earlier + 1, ends + 1
    at = earlier + positions(heads.q, 2)
    recent = call.builder.arange(heads.k.shape[2]) > at - window if window >= 0 else None
    return join_heads(heads.attend(call, [bias, recent], ops.minimum(at + 1, ends) if is_causal else ends, sinks))


CONVERTERS: dict[str, Converter] = {"com.microsoft.GroupQueryAttention": _group_query_attention}
