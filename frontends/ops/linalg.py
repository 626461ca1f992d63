"""Linear algebra beyond products."""

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends.ops.arrays import full_like, take_along
from graphkiln.frontends.ops.basic import argmax, positions, rounds_once, take, where
from graphkiln.frontends.tensor import Tensor


@rounds_once
def determinant(x: Tensor) -> Tensor:
    """Of each matrix in the last two axes, by Gaussian elimination with partial pivoting."""
    if x.ndim < 2:
        raise GraphkilnError(f"a determinant needs square matrices, not {x}")
    x.builder.assume(x.shape[-2], "==", x.shape[-1], "square matrices, not ones of {0} by {1}")
    rows = positions(x, -2)

    def eliminate(step: Tensor, values: list[Tensor]) -> list[Tensor]:
        a, product = values
        best = argmax(where(rows >= step, abs(take(a, step[None], axis=-1)), -1), -2, keepdims=True)
        chosen = take_along(a, best.broadcast_to([*a.shape[:-2], 1, a.shape[-1]]), -2)
        a = where(rows == best, take(a, step[None], axis=-2), a)  # The row at `step` is never read again.
        pivot = take(chosen, step[None], axis=-1)
        factors = where(pivot == 0, 0, take(a, step[None], axis=-1) / pivot)
        return [a - factors * chosen, product * where(best == step, pivot, -pivot)]

    one = full_like(x, 1, [*x.shape[:-2], 1, 1])
    return x.builder.loop(x.shape[-1], [x, one], eliminate)[1].reshape(x.shape[:-2])
