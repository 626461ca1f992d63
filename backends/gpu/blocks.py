"""How weights in a block format lie in a GPU's memory, so that neighbouring threads load neighbouring words.

A column is cut into *steps* of 32 values, and each field of the format has a *section* of its own: the factors, the
scales and minima, and the codes. Those are cut into parts whose widths are powers of two, and each part fills whole
32-bit words. A section is [panel, entry of a step, step, column of the panel].
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from graphkiln.ir.dtypes import INT8, INT32, UINT8, Array, DType, as_dtype
from graphkiln.ir.plan.driver import ALIGNMENT
from graphkiln.ir.quantized import BlockFormat, unpack

STEP = 32
_BATCH = 1 << 20  # Values that are unpacked at a time, which bounds the memory that packing takes.


@dataclass(frozen=True)
class Section:
    dtype: DType
    entries: int  # For each step,
    steps: int = 1  # or for this many together.


@dataclass(frozen=True)
class SectionLayout:
    """Of one matrix. Those of a stack lie one after another."""

    form: BlockFormat
    depth: int
    columns: int  # With those that pad it to whole tiles.
    panel: int

    @property
    def steps(self) -> int:
        return -(-self.depth // STEP)

    @property
    def parts(self) -> dict[str, tuple[int, int]]:
        """Of a code, from its lowest bits up: the section, the width, and the place in the code."""
        widths = [width for width in (32, 16, 8, 4, 2, 1) if self.form.bits & width]
        return dict(zip(("words", "high_words"), zip(widths, accumulate([0, *widths]), strict=False), strict=False))

    @cached_property
    def sections(self) -> dict[str, Section]:
        """A value is `d * unit * scales * (level - zero) + dmin * minima`, so `dmin` is negated."""
        form, found = self.form, {name: Section(INT32, width) for name, (width, _) in self.parts.items()}
        if form.fields is None:
            return found
        # A bfloat16 holds any power of two that a byte stands for.
        factor = Section(as_dtype("bfloat16") if form.factor == UINT8 else form.factor, 1, form.values // STEP)
        small = Section(INT8, STEP // form.group)
        fields = {"d": (form.d, factor), "scales": (form.fields.scale, small), "dmin": (form.dmin, factor)}
        fields["minima"] = form.fields.minimum, small
        return found | {name: section for name, (field, section) in fields.items() if field is not None}

    def length(self, name: str) -> int:
        """How many elements of a section each column has."""
        return self.sections[name].entries * self.steps // self.sections[name].steps

    @cached_property
    def starts(self) -> list[int]:
        """The byte at which each section starts, and then the matrix's size."""
        sizes = (self.length(name) * self.columns * section.dtype.itemsize for name, section in self.sections.items())
        return [*accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)]


def pack_blocks(rows: Array, layout: SectionLayout) -> Array:
    """[..., n, bytes], as a file has them, becomes [..., bytes]."""
    packed = np.zeros((*rows.shape[:-2], layout.starts[-1]), UINT8)
    batch = max(_BATCH // max(layout.depth, 1) // layout.panel, 1) * layout.panel
    for matrix in np.ndindex(rows.shape[:-2]) if rows.size else ():
        for first in range(0, rows.shape[-2], batch):
            some = rows[matrix][first : first + batch]
            fields = _fields(np.pad(some, [(0, -len(some) % layout.panel), (0, 0)]), layout)
            for (name, section), start in zip(layout.sections.items(), layout.starts, strict=False):
                panels = fields[name].reshape(-1, layout.panel, *fields[name].shape[1:]).transpose(0, 3, 2, 1)
                data = panels.astype(section.dtype, order="C").ravel().view(UINT8)
                at = start + first * layout.length(name) * section.dtype.itemsize
                packed[matrix][at : at + len(data)] = data
    return packed


def _fields(rows: Array, layout: SectionLayout) -> dict[str, Array]:
    """Each section's values, as [column, step, entry]."""
    form, by_step = layout.form, (len(rows), layout.steps, -1)
    if form.fields is None:
        whole = np.pad(rows, [(0, 0), (0, -layout.depth % STEP * form.nbytes)])
        return {"words": np.ascontiguousarray(whole).view(INT32).reshape(by_step)}
    code, scale, minimum, d, dmin = unpack(rows, form)
    fields = {
        name: _words((code >> place).astype(UINT8).reshape(by_step), width)
        for name, (width, place) in layout.parts.items()
    }
    small = {"scales": scale, "minima": minimum}
    fields |= {name: x.reshape(by_step) for name, x in small.items() if x is not None}
    return fields | {"d": d} | ({} if dmin is None else {"dmin": -dmin})


def _words(codes: Array, width: int) -> Array:
    """The low `width` bits of each code along the last axis, in order from a word's lowest bits up."""
    each = 8 // width
    packed = np.zeros((*codes.shape[:-1], STEP // each), UINT8)
    for number in range(each):
        packed |= (codes[..., number::each] & (1 << width) - 1) << number * width
    return packed.view(INT32)
