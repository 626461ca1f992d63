"""Seeded inputs."""

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.dtypes import Array, kind
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.text.syntax import format_type


def seeded_input(rng: np.random.Generator, spec: TensorSpec, sizes: Sizes) -> Array:
    """Floats in [-0.5, 0.5). Integers are 0 or 1, which suits masks and most indices."""
    shape = sizes.shape(spec.shape)
    try:
        values = rng.random(shape, np.float32) - 0.5 if kind(spec.dtype) in "fs" else rng.integers(0, 2, shape)
        return np.asarray(values, spec.dtype)
    except (MemoryError, ValueError):
        raise GraphkilnError(f"cannot make input {spec.name!r} as a {format_type(spec.dtype, shape)}") from None
