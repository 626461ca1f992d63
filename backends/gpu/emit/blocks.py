"""Prints the loads and the arithmetic that turn weights in a block format into float32."""

from graphkiln.backends.gpu.blocks import STEP, SectionLayout
from graphkiln.backends.gpu.emit.values import Values, cast, pointer, typed
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.ir.expr import Load

# For the formats whose code is a plain number.
_NUMBERS = {
    "float32": "code.to(tl.float32, bitcast=True)",
    "float16": "code.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)",
    "bfloat16": "from_bfloat16(code)",
    "int8": "code.to(tl.int8).to(tl.float32)",
}


class BlockDecoder:
    """The function has `col`, and then `step`. The position in a step may be a number or a block."""

    def __init__(self, values: Values, weights: Load, layout: SectionLayout) -> None:
        """Points at each column's start in each section."""
        self.line, self.layout, self.form = values.function.line, layout, layout.form
        matrix, panel = f"x{weights.param}", layout.panel
        if weights.indirect:
            self.line(f"matrix = {matrix} + {values.operand(weights.indirect, bare=False)} * {layout.starts[-1]}")
            matrix = "matrix"
        for (name, section), start in zip(layout.sections.items(), layout.starts, strict=False):
            first = pointer(f"{matrix} + {start}" if start else matrix, section.dtype)
            self.line(f"{name} = {first} + (col // {panel} * {layout.length(name) * panel} + col % {panel})")

    @property
    def run(self) -> int:
        """How many neighbouring values one `load` serves."""
        return STEP // max(section.entries for section in self.layout.sections.values())

    def load(self, position: str, mask: str = "") -> None:
        """A step that is masked off has weights of 0."""

        def entry(name: str) -> str:
            section, steps = self.layout.sections[name], self.layout.steps
            index = "step" if section.steps == 1 else f"step // {section.steps}"
            if section.entries > 1:
                within = position if section.entries == STEP else f"{position} // {STEP // section.entries}"
                index = f"({within} * {steps} + {index})"
            return f"tl.load({name} + {index} * {self.layout.panel}{f', {mask}, 0' if mask else ''})"

        for name in self.layout.parts:
            self.line(f"{name.removesuffix('s')} = {entry(name)}")
        for product, names in ("scale", ("d", "scales")), ("minimum", ("dmin", "minima")):
            sections = {name: self.layout.sections[name] for name in names if name in self.layout.sections}
            if factors := [cast(entry(name), section.dtype, FLOAT32) for name, section in sections.items()]:
                self.line(f"{product} = {' * '.join(factors)}")
        if self.form.unit != 1:
            self.line(f"scale *= {self.form.unit}")

    def value(self, position: str) -> str:
        """It is among those of the last `load`."""
        form = self.form
        for name, (width, place) in self.layout.parts.items():
            bits = name.removesuffix("s")
            if width < STEP:
                bits += f" >> {position} % {STEP // width} * {width} & {(1 << width) - 1}"
            self.line(f"code |= ({bits}) << {place}" if place else f"code = {bits}")
        if form.fields is None:
            return _NUMBERS[form.dtype]
        if form.levels:  # Each half of the table is the bytes of one constant.
            halves = (int.from_bytes(form.levels[n : n + 8], "little", signed=True) for n in (0, 8))
            self.line(f"table = tl.where(code < 8, {', '.join(typed(half, INT64) for half in halves)})")
            self.line("code = (table >> (code & 7) * 8).to(tl.int32) & 255")
        level = f"level(code, {form.zero})"
        return f"{level} * scale" if form.dmin is None else f"tl.fma({level}, scale, minimum)"
