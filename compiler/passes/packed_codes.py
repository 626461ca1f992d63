"""Weights that no integer product took are decoded at run time, from codes that are as small as they can be."""

import numpy as np

from graphkiln.compiler.passes.codes import has_codes, is_dequantized
from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.passes.rewrite import rewrite
from graphkiln.ir.dtypes import UINT8, Array
from graphkiln.ir.graph import Graph, Node, make
from graphkiln.ir.ops import Op

_WIDTHS = (2, 4)  # Bits.
_LARGE = 1 << 12  # Codes.


def pack_codes(graph: Graph) -> Graph:
    """This must come after all folding, which would unpack them again."""
    if not has_codes(graph):
        return graph
    packed: dict[Node, tuple[Node, int, int] | None] = {}

    def rule(node: Node) -> Node | None:
        if not is_dequantized(node):
            return None
        codes = node.args[0]
        gathers_rows = codes.op is Op.GATHER and codes.attrs["axis"] + len(codes.args) <= len(codes.args[0].shape)
        table = codes.args[0] if gathers_rows else codes
        if table.op is not Op.CONSTANT:
            return None
        if table not in packed:
            packed[table] = _packed(table)
        if found := packed[table]:
            rows, bits, least = found
            rows = Maker(codes)(Op.GATHER, rows, *codes.args[1:], **codes.attrs) if gathers_rows else rows
            codes = _unpacked(rows, bits, least, like=codes)
        return make(node.op, codes, *node.args[1:], origin=node.origin)

    return rewrite(graph, rule)


def _packed(table: Node) -> tuple[Node, int, int] | None:
    """The bytes, the bits of a code, and what was subtracted from each.

    A byte has a code from each half or quarter of the last axis, so neighbouring codes are in neighbouring bytes.
    """
    codes: Array = table.attrs["value"]
    if codes.size < _LARGE or codes.itemsize > 1:
        return None
    least, greatest = min(int(codes.min()), 0), int(codes.max())
    bits = next((n for n in _WIDTHS if greatest - least < 2**n and codes.shape[-1] * n % 8 == 0), None)
    if bits is None:
        return None
    parts = np.split((codes - least).astype(UINT8), 8 // bits, -1)
    return Maker(table).constant(sum(part << number * bits for number, part in enumerate(parts))), bits, least


def _unpacked(rows: Node, bits: int, least: int, like: Node) -> Node:
    new, count = Maker(like), 8 // bits
    shifts = new(Op.MUL, new.cast(new(Op.IOTA, size=count), UINT8), new.constant(bits, UINT8))
    shifted = new(Op.SHR, new.reshape(rows, *rows.shape[:-1], 1, rows.shape[-1]), new.reshape(shifts, count, 1))
    codes = new.cast(new(Op.AND, shifted, new.constant(2**bits - 1, UINT8)), like.dtype)
    return new.reshape(new(Op.ADD, codes, new.constant(least, like.dtype)), *like.shape)
