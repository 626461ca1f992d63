"""What a model takes, and the check of a caller's arrays against it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape, Symbol
from graphkiln.ir.dims.formulas import Formulas
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import INT64, Array, DType, from_python
from graphkiln.ir.text.syntax import format_shape, format_type


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. Each entry of `shape` is an int, or a symbolic length that prints as its formula."""

    name: str
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.name}: {format_type(self.dtype, self.shape)}"


@dataclass(frozen=True)
class Default:
    """What an optional input, which is a list of int64, holds if it is not given."""

    input: str
    values: tuple[int, ...]


def default_feeds(defaults: Iterable[Default]) -> dict[str, Array]:
    return {default.input: np.array(default.values, INT64) for default in defaults}


Unshared = tuple[tuple[str, tuple[int, ...]], ...]  # For inputs, a number for each axis. See `unshared_axes`.


class SharedLengthError(GraphkilnError):
    """Axes with one name have different lengths."""

    def __init__(self, message: str, unshared: Unshared = ()) -> None:
        super().__init__(message)
        self.unshared = unshared


def unshared_axes(specs: Sequence[TensorSpec], lengths: Sequence[Sequence[Hashable]]) -> Unshared:
    """Numbers the different lengths that each symbol has, from 0. Inputs with only zeros are left out."""
    seen: dict[Dim, dict[Hashable, int]] = {}

    def number(dim: Dim, length: Hashable) -> int:
        if isinstance(dim, int):
            return 0
        known = seen.setdefault(dim, {})
        return known.setdefault(length, len(known))

    numbers = ((spec.name, tuple(map(number, spec.shape, own))) for spec, own in zip(specs, lengths, strict=True))
    return tuple(each for each in numbers if any(each[1]))


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    import difflib

    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def check_feeds(specs: Sequence[TensorSpec], feeds: Mapping[str, object]) -> tuple[list[Array], Sizes]:
    """The inputs in order, as aligned C-ordered arrays, and the lengths that they give the symbols."""
    check_names(specs, feeds)
    arrays = [as_input(spec, feeds[spec.name]) for spec in specs]
    return arrays, bind_symbols(specs, [array.shape for array in arrays])


def check_names(specs: Sequence[TensorSpec], feeds: Mapping[str, object]) -> None:
    names = [spec.name for spec in specs]
    if not isinstance(feeds, Mapping):
        raise GraphkilnError(f"feeds must be a dict with the keys {names}, not a {type(feeds).__name__}")
    for name in feeds:
        if name not in names:
            raise GraphkilnError(unknown_input(name, names))
    for spec in specs:
        if spec.name not in feeds:
            raise GraphkilnError(f"input {spec.name!r} is missing; pass a {format_type(spec.dtype, spec.shape)}")


def unknown_input(name: object, names: list[str]) -> str:
    return f"unknown input {name!r}: the model takes {names}{suggest(name, names)}"


def as_input(spec: TensorSpec, value: object) -> Array:
    """Arrays must have the right dtype. Python numbers and lists have none, and take it if they fit."""
    if type(value) is not np.ndarray and hasattr(value, "__cuda_array_interface__"):
        raise GraphkilnError(f"input {spec.name!r} is on a GPU, but the model is not; copy it to the host first")
    try:
        array = from_python(value, spec.dtype) if type(value) in (bool, int, float, list, tuple) else np.asarray(value)
    except GraphkilnError as error:
        raise GraphkilnError(f"input {spec.name!r}: {error}") from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise GraphkilnError(f"input {spec.name!r} is not an array: {error}") from None
    check_dtype(spec, array.dtype.newbyteorder("="))
    return np.require(array, spec.dtype, ("C", "A"))


def shape_of(spec: TensorSpec, value: Any) -> tuple[int, ...]:
    """Without copying what is on a device."""
    return tuple(value.shape if hasattr(value, "shape") else as_input(spec, value).shape)


def check_dtype(spec: TensorSpec, dtype: DType) -> None:
    if dtype != spec.dtype:
        raise GraphkilnError(
            f"input {spec.name!r} has dtype {dtype}, but the model takes {spec.dtype}; convert it first"
        )


def bind_symbols(specs: Sequence[TensorSpec], shapes: Sequence[tuple[int, ...]]) -> Sizes:
    lengths: dict[str, int] = {}
    given_by: dict[str, str] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        if len(shape) != len(spec.shape):
            raise GraphkilnError(f"{_mismatch(spec, shape)}: its rank must be {len(spec.shape)}, not {len(shape)}")
        for dim, length in zip(spec.shape, shape, strict=True):
            if isinstance(atom := dims.as_atom(dim), Symbol) and atom.name not in lengths:
                lengths[atom.name], given_by[atom.name] = length, spec.name
    sizes = Sizes(lengths)
    for spec, shape in zip(specs, shapes, strict=True):
        for axis, (dim, length) in enumerate(zip(spec.shape, shape, strict=True)):
            if sizes(dim) != length:
                why = "".join(
                    f", as input {given_by[v.name]!r} has {v} = {lengths[v.name]}" for v in dims.variables(dim)
                )
                complaint = f"{_mismatch(spec, shape)}: axis {axis} must be {sizes(dim)}{why}"
                if not isinstance(dims.as_atom(dim), Symbol):
                    raise GraphkilnError(complaint)
                raise SharedLengthError(complaint, unshared_axes(specs, shapes))
    return sizes


def symbol_binder(specs: Sequence[TensorSpec]) -> Callable[[Sequence[tuple[int, ...]]], Sizes]:
    """`bind_symbols` for one model, made quick for shapes that fit."""
    atoms = (
        (dims.as_atom(dim), place, axis) for place, spec in enumerate(specs) for axis, dim in enumerate(spec.shape)
    )
    given = {atom.name: (place, axis) for atom, place, axis in atoms if isinstance(atom, Symbol)}
    formulas = Formulas()
    expected = formulas.compile(formulas.listed(formulas.listed(map(formulas, spec.shape)) for spec in specs))

    def bind(shapes: Sequence[tuple[int, ...]]) -> Sizes:
        lengths = {name: shapes[place][axis] for name, (place, axis) in given.items() if axis < len(shapes[place])}
        fits = len(lengths) == len(given) and expected(lengths) == tuple(shapes)
        return Sizes(lengths) if fits else bind_symbols(specs, shapes)

    return bind


def _mismatch(spec: TensorSpec, shape: Shape) -> str:
    return f"input {spec.name!r} has shape {format_shape(shape)}, but the model takes {format_shape(spec.shape)}"


def index_error(label: str, index: int, length: int) -> GraphkilnError:
    return GraphkilnError(f"node {label!r}: index {index} is out of range for an axis of length {length}")
