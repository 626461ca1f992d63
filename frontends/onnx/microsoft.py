"""Converters for the fused ops that onnxruntime's optimiser writes, other than attention and the quantized ones."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.onnx.call import Converter, OnnxNode
from graphkiln.frontends.onnx.options import expect_entries, of_rank, supporting
from graphkiln.frontends.ops.arrays import from_start, full_like, narrow
from graphkiln.frontends.ops.basic import like
from graphkiln.frontends.ops.norms import inverse_rms, rms_norm
from graphkiln.frontends.ops.rotary import rope, rope_tables
from graphkiln.frontends.slicing import resolve_axis
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import INT32, INT64, compute_type

_BERT_EPSILON = 1e-12


def total_of(first: Tensor, *rest: Tensor | None) -> Tensor:
    """Of those that are given, in the type that arithmetic uses."""
    total = first.astype(compute_type(first.dtype))
    return sum((like(total, x) for x in rest if x is not None), total)


def _gelu(inputs: int, approximate: bool) -> Converter:
    return supporting(inputs=inputs)(
        lambda call: like(call[0], ops.gelu(total_of(call[0], call.optional(1)), approximate))
    )


@supporting("alpha", inputs=1)
def _quick_gelu(call: OnnxNode) -> Tensor:
    x = total_of(call[0])
    return like(call[0], x * ops.sigmoid(x * call.attr("alpha", 1.702)))


@supporting("axis", "epsilon", inputs=2, outputs=2, stash_type=1)
def _simplified_norm(call: OnnxNode) -> list[Tensor]:
    x, eps = total_of(call[0]), call.attr("epsilon", 1e-5)
    axes = range(resolve_axis(call.attr("axis", -1), x.ndim), x.ndim)
    return [like(call[1], rms_norm(x, call[1], axes, eps)), inverse_rms(x, axes, eps)]


def _skip_norm(centres: bool) -> Converter:
    """Only the norm that centres has a beta, so the other's bias comes one input earlier."""

    @supporting("epsilon", inputs=4 + centres, outputs=4)
    def convert(call: OnnxNode) -> list[Tensor]:
        total = total_of(call[0], call[1], call.optional(3 + centres))
        mean = total.mean(-1, keepdims=True) if centres else full_like(total, 0, [*total.shape[:-1], 1])
        x, eps = total - mean if centres else total, call.attr("epsilon", _BERT_EPSILON)
        y = total_of(rms_norm(x, call[2], eps=eps), call.optional(3) if centres else None)
        return [like(call[0], y), mean, inverse_rms(x, -1, eps), like(call[0], total)]

    return convert


def embed_norm(call: OnnxNode) -> list[Tensor]:
    (batch, length), mask = of_rank(call, 0, 2).shape, call.optional(7)

    def rows(table: int, ids: int) -> Tensor:
        return ops.take(of_rank(call, table, 2), from_start(call[ids]))

    places = narrow(call[3], 0, 0, length) if call.optional(8) is None else rows(3, 8)
    total = total_of(rows(2, 0), places, None if call.optional(1) is None else rows(4, 1))
    y = ops.layer_norm(total, call[5], call[6], eps=call.attr("epsilon", _BERT_EPSILON))
    words = call.builder.constant(0, INT32).broadcast_to([batch]) if mask is None else (mask == 1).astype(INT32).sum(1)
    return [like(call[2], y), words, like(call[2], total)]


@supporting("alpha", "transA", "transB", "transBatchA", "transBatchB", inputs=2)
def _fused_matmul(call: OnnxNode) -> Tensor:
    def operand(x: Tensor, name: str) -> Tensor:
        x = x.transpose(*range(1, x.ndim - 1), 0, -1) if call.attr(f"transBatch{name}", 0) else x
        return total_of(x.swapaxes(-1, -2) if call.attr(f"trans{name}", 0) and x.ndim > 1 else x)

    return like(call[0], (operand(call[0], "A") @ operand(call[1], "B")) * call.attr("alpha", 1.0))


def rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE on as much of each head of [batch, heads, time, size] as the tables span. `places` is [batch, time]."""
    cos, sin = (total_of(ops.take(table, from_start(places)))[:, None] for table in (cos, sin))
    return rope(x, *rope_tables(cos, sin, interleaved), interleaved)


def _rotary_operands(call: OnnxNode) -> tuple[Tensor, Tensor, Tensor]:
    """The heads, and as much of the two tables as rotates them."""
    x, width = of_rank(call, 0, 3, 4), call.attr("rotary_embedding_dim", 0)
    cos, sin = (narrow(of_rank(call, n, 2), 1, 0, width // 2) if width else of_rank(call, n, 2) for n in (2, 3))
    if x.ndim == 3:
        x = split_heads(x, call.attr("num_heads") if width else x.shape[2] // (2 * cos.shape[1]))
    return x, cos, sin


_ROTARY = ("interleaved", "num_heads", "rotary_embedding_dim")


@supporting(*_ROTARY, inputs=4, is_packed_batching=0, scale=1.0)
def _rotary_embedding(call: OnnxNode) -> Tensor:
    (x, cos, sin), places = _rotary_operands(call), call[1].astype(INT64)
    if places.ndim < 2:  # The first position.
        places = places.reshape(1, 1) + call.builder.arange(x.shape[2])
    y = rotated(x, places, cos, sin, bool(call.attr("interleaved", 0)))
    return y if call[0].ndim == 4 else join_heads(y)


@supporting(*_ROTARY, "mrope_layout", "mrope_section", inputs=4, is_packed_batching=0, scale=1.0)
def _multimodal_rotary_embedding(call: OnnxNode) -> Tensor:
    """A token has a time, a row and a column. Each pair of values is rotated by one of those."""
    (x, cos, sin), sections = _rotary_operands(call), call.attr("mrope_section")
    expect_entries("mrope_section", sections, 3)
    if min(sections) < 0 or (layout := call.attr("mrope_layout", 0)) not in (0, 1):
        raise GraphkilnError("mrope_section cannot be negative, and mrope_layout must be 0 or 1")
    call.builder.assume(sum(sections), "==", cos.shape[1], "mrope_section to add up to {1}, not {0}")
    pair = call.builder.arange(sum(sections))
    if layout == 0:
        owners = (pair >= sections[0]).astype(INT64) + (pair >= sections[0] + sections[1]).astype(INT64)
    else:  # They take turns, and time has those that are left.
        owners = ops.where(pair // 3 < ops.take(sections, pair % 3), pair % 3, 0)
    places = ops.take(of_rank(call, 1, 3).astype(INT64).transpose(1, 2, 0), owners, axis=2)
    cos, sin = (total_of(ops.take(table, from_start(places), pair))[:, None] for table in (cos, sin))
    interleaved = bool(call.attr("interleaved", 0))
    y = rope(x, *rope_tables(cos, sin, interleaved), interleaved)
    return y if call[0].ndim == 4 else join_heads(y)


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """From [batch, time, width] to [batch, heads, time, size]."""
    if x.ndim != 3 or dims.at_most(heads, 0) or dims.at_most(1, x.shape[2] % heads):
        raise GraphkilnError(f"cannot split {x} in {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, time, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, time, heads * size)


CONVERTERS: dict[str, Converter] = {
    "SimplifiedLayerNormalization": _simplified_norm,  # onnxruntime puts this one in the standard domain.
    "com.microsoft.BiasGelu": _gelu(inputs=2, approximate=False),
    "com.microsoft.EmbedLayerNormalization": supporting("epsilon", "mask_index_type", inputs=9, outputs=3)(embed_norm),
    "com.microsoft.FastGelu": _gelu(inputs=2, approximate=True),
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.Gelu": _gelu(inputs=1, approximate=False),
    "com.microsoft.MRotaryEmbedding": _multimodal_rotary_embedding,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
    "com.microsoft.SkipLayerNormalization": _skip_norm(centres=True),
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_norm(centres=False),
    "com.microsoft.TransposeMatMul": _fused_matmul,
}
