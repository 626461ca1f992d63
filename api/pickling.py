"""A model pickles as the bytes of its `.kiln`, and its state. Pickles name `restore`, so it stays here."""

from collections.abc import Mapping

import numpy as np

from graphkiln.archive import Archive
from graphkiln.compiling import compile_for
from graphkiln.ir.dtypes import Array
from graphkiln.kiln import Kiln, pack
from graphkiln.model import Model
from graphkiln.options import Options
from graphkiln.recipe import Recipe
from graphkiln.sources import reading

_NAME = "the pickled model"


def packed(recipe: Recipe) -> Array:
    """An array, because pickle's protocol 5 can pass one without copying it."""
    return np.frombuffer(b"".join(pack(recipe)), np.uint8)


def restore(data: Array, threads: int | None, state: Mapping[str, Array]) -> Model:
    with reading(_NAME):
        archive = Archive.in_memory(data)
    return compile_for(Options(), Kiln(archive, _NAME).source(), threads)._with_state(state)
