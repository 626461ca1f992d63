"""All the rules. Importing a module of them fills the table."""

from graphkiln.frontends.numpy import (  # noqa: F401
    creation,
    indexing,
    joining,
    ordering,
    pointwise,
    products,
    reductions,
    views,
)
from graphkiln.frontends.numpy.rules import FUNCTIONS

__all__ = ["FUNCTIONS"]
