"""Turns the matmuls and convs of quantized values into those of bytes: uint8 by int8, summed in int32.

With zero points, the sum of `(x - x0) * (w - w0)` is that of `x * w`, less `x0 * sum(w)`, less `w0 * sum(x - x0)`.
The first correction is a constant, unless `x0` is found at run time. The second is there only if `w0` is not 0.
"""

from dataclasses import dataclass

import numpy as np

from graphkiln.compiler.passes.codes import aligned, has_codes, is_dequantized
from graphkiln.compiler.passes.convs import is_depthwise, window_sums
from graphkiln.compiler.passes.cse import merge_duplicates
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.quantized import depth_of
from graphkiln.compiler.passes.rewrite import Rules, known, rewrite
from graphkiln.compiler.passes.selections import select_again, sources
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op

_LARGEST_TERM = 255 * 255
_WHOLE_FLOATS = 2**24  # float32 holds every integer up to this.

rules = Rules()


def multiply_codes(graph: Graph) -> Graph:
    return merge_duplicates(rewrite(graph, rules)) if has_codes(graph) else graph


def _sign_flipped(x: Node) -> Node:
    """The other kind of byte, in the same order: an unsigned one is 128 more than a signed one."""
    new = Maker(x)
    flipped = new(Op.XOR, x, new.constant(128 if x.dtype == UINT8 else -128, x.dtype))
    return new.cast(flipped, INT8 if x.dtype == UINT8 else UINT8)


@rules.on(Op.DEQUANTIZE_LINEAR)
def quantize_to_unsigned_bytes(node: Node) -> Node | None:
    """Products then need no op to flip the signs. The other readers follow, so that all share one result."""
    codes, scale, zero = node.args

    def unsigned(source: Node) -> Node | None:
        if source.op is Op.QUANTIZE:
            return Maker(source)(Op.QUANTIZE, *source.args[:2], _sign_flipped(source.args[2]))
        return _sign_flipped(source) if source.op is Op.CONSTANT else None

    if codes.dtype != INT8 or not any(source.op is Op.QUANTIZE for source in sources(codes)):
        return None
    shifted = select_again(codes, unsigned)
    return shifted and Maker(node)(node.op, shifted, scale, _sign_flipped(zero))


@dataclass(frozen=True)
class _Factor:
    codes: Node
    scale: Node
    zero: Node

    def of_type(self, dtype: DType) -> "_Factor":
        same = self.codes.dtype == dtype
        return self if same else _Factor(_sign_flipped(self.codes), self.scale, _sign_flipped(self.zero))


def _is_bytes(x: Node, summed: slice) -> bool:
    """Whether it is dequantized bytes, with one scale and one zero point along the axes that are summed over."""
    if not is_dequantized(x) or x.args[0].dtype not in (INT8, UINT8):
        return False
    return all(length == 1 for parameter in x.args[1:] for length in aligned(parameter, x)[summed])


def _factors(product: Node, x: Node, w: Node) -> tuple[_Factor, _Factor] | None:
    summed = (slice(-1, None), slice(-2, -1)) if product.op is Op.MATMUL else (slice(None), slice(-1))
    if not all(map(_is_bytes, (x, w), summed)):
        return None
    return _Factor(*x.args).of_type(UINT8), _Factor(*w.args).of_type(INT8)


def _is_packable(product: Node, w: _Factor) -> bool:
    return w.codes.op is Op.CONSTANT and (product.op is Op.CONV or len(w.codes.shape) == 2)


def _sums_fit(product: Node, limit: int) -> bool:
    return dims.at_most(depth_of(product) * _LARGEST_TERM, limit)


@rules.on(Op.MATMUL, Op.CONV)
def multiply_centred_codes(node: Node) -> Node | None:
    """This is how a front end writes an integer product. With no weights to pack, float32 is faster, if it is exact."""
    match node.args:
        case (Node(Op.CAST, (x,)), Node(Op.CAST, (w,))) if node.dtype == INT32 and (found := _factors(node, x, w)):
            if not all(_equals(factor.scale, 1) for factor in found):
                return None
            if _is_packable(node, found[1]):
                return _sums(node, *found)
            new = Maker(node)
            return new.cast(new(node.op, x, w, **node.attrs), INT32) if _sums_fit(node, _WHOLE_FLOATS) else None
    return None


@rules.on(Op.MATMUL, Op.CONV)
def scale_after_multiplying(node: Node) -> Node | None:
    if node.dtype != FLOAT32 or (found := _factors(node, *node.args)) is None:
        return None
    if not _is_packable(node, found[1]) or not _sums_fit(node, 2**31 - 1):
        return None
    new = Maker(node)
    scale = new(Op.MUL, *(_by_column(node, factor.scale) for factor in found))
    return new(Op.MUL, new.cast(_sums(node, *found), FLOAT32), scale)


@rules.on(Op.MATMUL)
def multiply_floats_by_codes(node: Node) -> Node | None:
    """If the weights alone are bytes, with a scale for each column, the kernel widens them as it reads them."""
    (x, w), new = node.args, Maker(node)
    if not _is_bytes(w, slice(-2, -1)) or not _is_packable(node, _Factor(*w.args)) or w.size == 0:
        return None
    weights = _Factor(*w.args).of_type(INT8)
    rows = new(Op.DEQUANTIZE, new.constant(weights.codes.attrs["value"].T.view(UINT8)), format="i8")
    sums = new(Op.MATMUL, x, new.permute(rows, 1, 0), **node.attrs)
    if not _equals(weights.zero, 0):
        totals = new(Op.REDUCE, x, combine=Op.ADD, axes=(len(x.shape) - 1,))
        sums = new(Op.SUB, sums, new(Op.MUL, totals, new.cast(weights.zero, FLOAT32)))
    return new(Op.MUL, sums, weights.scale)


def _by_column(product: Node, parameter: Node) -> Node:
    """A conv's parameters lose their axes for the taps."""
    return Maker(product).reshape(parameter, *parameter.shape[-1:]) if product.op is Op.CONV else parameter


def _sums(product: Node, x: _Factor, w: _Factor) -> Node:
    new, symmetric = Maker(product), _equals(w.zero, 0)
    x_zero, w_zero = new.cast(_by_column(product, x.zero), INT32), new.cast(_by_column(product, w.zero), INT32)
    fill = [new.reshape(x.zero)] if product.op is Op.CONV and not _equals(x.zero, 0) else []
    sums = new(product.op, x.codes, w.codes, *fill, **product.attrs, sums="int32")
    if not symmetric and sums.op is Op.CONV and is_depthwise(sums) and (exact := _in_float32(product, x, w)):
        return exact
    if not symmetric:
        centred_sums = _row_sums(product, x.codes, x_zero) if product.op is Op.MATMUL else _patch_sums(product, x)
        sums = new(Op.SUB, sums, new(Op.MUL, centred_sums, w_zero))
    if _equals(x.zero, 0):
        return sums
    axes = (len(w.codes.shape) - 2,) if product.op is Op.MATMUL else tuple(range(len(w.codes.shape) - 1))
    columns = _by_column(product, new(Op.REDUCE, new.cast(w.codes, INT32), combine=Op.ADD, axes=axes))
    return new(Op.ADD, sums, new(Op.MUL, x_zero, new(Op.NEG, columns)))


def _equals(node: Node, number: int) -> bool:
    return (value := known(node)) is not None and bool((value == number).all())


def _row_sums(product: Node, codes: Node, zero: Node, runs: int = 1) -> Node:
    """Of codes less their zero point, over each of some equal runs of the last axis."""
    new, (*rows, width) = Maker(product), codes.shape
    terms = new.reshape(new.cast(codes, INT32), *rows, runs, width // runs)
    sums = new.reshape(new(Op.REDUCE, terms, combine=Op.ADD, axes=(len(rows) + 1,)), *rows, runs)
    return new(Op.SUB, sums, new(Op.MUL, zero, new.cast(new(Op.DIM, size=width // runs), INT32)))


def _patch_sums(conv: Node, x: _Factor) -> Node:
    """Of all that each filter reads, less the zero point: first over a group's channels, and then over the taps."""
    new, groups, (*positions, filters) = Maker(conv), conv.attrs["groups"], conv.shape
    channels = _row_sums(conv, x.codes, new.cast(new.reshape(x.zero), INT32), groups)
    ones = new.constant(np.ones([*map(dims.fixed, conv.args[1].shape[:-2]), 1, groups], INT32))
    attrs = {**conv.attrs, "shape": (*positions, groups)}
    sums = window_sums(make(Op.CONV, channels, ones, **attrs, origin=conv.origin))
    if groups == 1:
        return sums
    each = new(Op.BROADCAST, new.reshape(sums, *sums.shape, 1), shape=(*sums.shape, filters // groups))
    return new.reshape(each, *conv.shape)


def _in_float32(conv: Node, x: _Factor, w: _Factor) -> Node | None:
    """A depthwise conv's correction would cost as much as the conv. Its few weights are centred instead, if exact."""
    new, codes, zero = Maker(conv), known(w.codes), known(w.zero)
    if codes is None or zero is None or not _sums_fit(conv, _WHOLE_FLOATS):
        return None
    centred = new(Op.DEQUANTIZE_LINEAR, x.codes, new.constant(1, FLOAT32), x.zero)
    return new.cast(new(Op.CONV, centred, new.constant(codes.astype(FLOAT32) - zero), **conv.attrs), INT32)
