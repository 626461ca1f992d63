"""Makes the way from a product's sums to the next layer's codes short: an integer add, a multiply and a rounding.

Constant factors are merged, as QLinearConv defines it. A value that is all but halfway may round to the other code.
"""

import numpy as np

from graphkiln.compiler.passes.codes import has_codes
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.quantized import depth_of
from graphkiln.compiler.passes.rewrite import Rules, behind, known, rewrite
from graphkiln.compiler.passes.selections import select_again
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT32, Array, extremes
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import Op

_ROUNDING = 4 * np.finfo(FLOAT32).eps  # What a bias has lost on its way from int32, relative to its size.
_MAX_BIAS, _MAX_DEPTH = 2**30, 2**14  # Their sum stays in int32.
_CORRECTIONS = Op.ADD, Op.SUB, Op.RESHAPE, Op.PERMUTE  # What may lie between a product and the scaling of its sums.
_MAX_MERGED = 4  # Ops between a quantize and the scales that it is merged with.

rules = Rules()


def requantize(graph: Graph) -> Graph:
    return rewrite(graph, rules) if has_codes(graph) else graph


def _scaled_sums(node: Node) -> tuple[Node, Node, Array] | None:
    """The integer product, its corrected sums, and their constant scale."""
    match node:
        case Node(Op.MUL, (Node(Op.CAST, (sums,)), factor)) if node.dtype == FLOAT32:
            product, scale = behind(sums, lambda x: x.op in _CORRECTIONS and x.dtype == INT32), known(factor)
            return (product, sums, scale) if "sums" in product.attrs and scale is not None else None
    return None


@rules.on(Op.ADD)
def add_bias_to_the_sums(node: Node) -> Node | None:
    """A quantized bias has the scale of the sums."""
    x, bias = sorted(node.args, key=lambda arg: known(arg) is not None)
    found, value, new = _scaled_sums(x), known(bias), Maker(node)
    if found is None or value is None or x.shape != node.shape:
        return None
    product, sums, scale = found
    with np.errstate(all="ignore"):
        exact = value.astype(FLOAT64) / scale
        codes = np.rint(exact)
        whole = (abs(codes - exact) <= _ROUNDING * abs(exact)) & (abs(codes) < _MAX_BIAS)
    if not whole.all() or not dims.at_most(depth_of(product), _MAX_DEPTH):
        return None
    return new(Op.MUL, new.cast(rules(new(Op.ADD, sums, new.constant(codes, INT32))), FLOAT32), x.args[1])


@rules.on(Op.ADD)
def add_integer_constants_first(node: Node) -> Node | None:
    match node.args:
        case (Node(Op.ADD, (x, a)), b) if node.dtype == INT32 and known(a) is not None and known(b) is not None:
            new = Maker(node)
            both = new(Op.ADD, a, b)
            return new(Op.ADD, x, both) if known(both) is not None else None
    return None


@rules.on(Op.QUANTIZE)
def saturate_instead_of_clipping(node: Node) -> Node | None:
    """A Relu or a Clip is dropped if its bound has the first or the last code."""
    (x, scale, zero), new = node.args, Maker(node)
    if x.op not in (Op.MAX, Op.MIN) or x.args[0].shape != x.shape or (step := known(scale)) is None:
        return None
    bound = known(new(Op.QUANTIZE, x.args[1], scale, zero))
    least, greatest = extremes(node.dtype)
    if bound is None or not (step > 0).all() or (bound != (greatest if x.op is Op.MIN else least)).any():
        return None
    return new(Op.QUANTIZE, x.args[0], scale, zero)


@rules.on(Op.QUANTIZE)
def quantize_before_rearranging(node: Node) -> Node | None:
    """The phases of a transposed conv are then interleaved as bytes."""
    (x, scale, zero), new = node.args, Maker(node)
    if x.op not in (Op.RESHAPE, Op.PERMUTE, Op.SLICE, Op.CONCAT) or scale.shape or zero.shape:
        return None

    def quantized(source: Node) -> Node | None:
        sums = _scaled_sums(source.args[0] if source.op is Op.ADD else source)
        return sums and rules(new(Op.QUANTIZE, source, scale, zero))

    return select_again(x, quantized)


@rules.on(Op.QUANTIZE)
def divide_the_constants_instead(node: Node) -> Node | None:
    (x, scale, zero), new = node.args, Maker(node)
    if (step := known(scale)) is None or step.ndim or step == 1 or not step > 0 or x.op is Op.DEQUANTIZE_LINEAR:
        return None
    steps = _divided(x, step, _MAX_MERGED)
    return steps and new(Op.QUANTIZE, steps, new.constant(1, FLOAT32), zero)


def _divided(x: Node, step: Array, depth: int) -> Node | None:
    """`x / step` with no division, if `x` is made of scaled sums or codes."""
    new = Maker(x)

    def constant(node: Node) -> Node | None:
        if (value := known(node)) is None:
            return None
        with np.errstate(all="ignore"):
            quotient = value / step
        return new.constant(quotient) if (np.isfinite(quotient) == np.isfinite(value)).all() else None

    if _scaled_sums(x) or x.op is Op.DEQUANTIZE_LINEAR:
        scale = constant(x.args[1])
        return scale and new(x.op, x.args[0], scale, *x.args[2:])
    if not depth or x.op not in (Op.RESHAPE, Op.PERMUTE, Op.MUL, Op.ADD, Op.SUB, Op.MIN, Op.MAX):
        return None
    scaled = {arg: found for arg in x.args if (found := _divided(arg, step, depth - 1))}
    if not scaled:
        return None
    if x.op is Op.MUL:
        a, b = x.args
        return new(Op.MUL, scaled[a], b) if a in scaled else new(Op.MUL, a, scaled[b])
    args = [found for arg in x.args if (found := scaled.get(arg) or constant(arg))]
    return new(x.op, *args, **x.attrs) if len(args) == len(x.args) else None
