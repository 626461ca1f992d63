"""The states in which a language model's sequences keep their past. `ir/spans.py` describes how they are laid out."""

import numpy as np

from graphkiln.frontends import ops
from graphkiln.frontends.tensor import Tensor
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import FLOAT32, INT64, UINT8, as_dtype
from graphkiln.ir.ops import Op
from graphkiln.ir.spans import Span, longest_of


class _Table:
    """`spans` has a row for each of a run's slots."""

    def __init__(self, name: str, slots: Tensor, sequences: int, room: int, **attrs: object) -> None:
        self.builder, self.name, self._rows = slots.builder, name, sequences * room
        value = np.array([Span(slot * room, 0, room) for slot in range(sequences)], INT64)
        table = self.builder.make(Op.STATE, name=name, dtype=INT64, shape=value.shape, value=value, **attrs)
        self.spans = ops.take(table, slots)

    def pool(self, name: str, dtype: str, bands: int, shape: Shape, **attrs: object) -> Tensor:
        held, initial = ((bands, rows, *shape) for rows in (dims.symbol(f"{self.name}_rows"), self._rows))
        attrs |= {"dtype": as_dtype(dtype), "shape": held, "initial": initial, "table": self.name}
        return self.builder.make(Op.STATE, name=name, **attrs)


class Caches:
    """The keys and values of all the layers that have one `window`, or none.

    `places` has the positions of a run's tokens, [slots, tokens]. The inputs `start` and `offsets` add up to the first.
    """

    def __init__(self, slots: Tensor, places: Tensor, sequences: int, context: int, window: int | None) -> None:
        builder, name = slots.builder, f"kv_window_{window}" if window else "kv"
        attrs = {"placed_by": ("slots", "start", "offsets"), "size": places.shape[1]}
        self._longest: Dim = dims.symbol(f"{name}_longest")
        with builder.scope(f"{name}_spans"):
            self._table = _Table(name, slots, sequences, context, **attrs, **{"keep": window} if window else {})
            shapes = {"shape": (self._longest, 0), "initial": (context, 0)}
            longest = builder.make(Op.STATE, name=longest_of(name), dtype=UINT8, **shapes)
            builder.update(longest, longest)
            self._starts = self._table.spans[:, 0]
            within = places - self._table.spans[:, 1:2] if window else places
            self._written = self._starts[:, None] + within
            self.lengths = within + 1  # How many of a span's rows each token sees.
        self._held: dict[str, Tensor] = {}

    def remember(self, name: str, x: Tensor, dtype: str) -> Tensor:
        """Writes [slots, tokens, heads, depth] into a cache, and returns it as float32 [heads, slots, keys, depth].

        A layer that shares another's keys passes the same again.
        """
        if name not in self._held:
            with x.builder.scope(name):
                self._held[name] = self._spans_of(self._filled(name, x.astype(dtype))).astype("float32")
        return self._held[name]

    def _filled(self, name: str, x: Tensor) -> Tensor:
        heads, depth = map(dims.fixed, x.shape[2:])
        pool = self._table.pool(name, str(x.dtype), heads + 1, (depth,), in_place=True)
        filled = ops.scatter(pool, x.transpose(2, 0, 1, 3), x.builder.arange(heads)[:, None, None], self._written)
        x.builder.update(pool, filled)
        return filled

    def _spans_of(self, pool: Tensor) -> Tensor:
        """A window may go on into other spans, which attention does not read."""
        builder, (bands, rows, depth) = pool.builder, pool.shape
        shape = dims.maximum(bands * rows - self._longest, 0) + 1, self._longest, depth
        windows = builder.make(Op.WINDOWS, pool.reshape(bands * rows, depth), axis=0, stride=1, dilation=1, shape=shape)
        return ops.take(windows, builder.arange(bands - 1)[:, None] * rows + self._starts)


class Recurrences:
    """The states of all recurrent layers. Each sequence has one row."""

    def __init__(self, slots: Tensor, sequences: int) -> None:
        with slots.builder.scope("recurrent_spans"):
            self._table = _Table("recurrent", slots, sequences, 1, placed_by=("slots",), size=1)
            self.rows = self._table.spans[:, 0]

    def state(self, name: str, shape: Shape) -> Tensor:
        """It has the shape [1, rows, *shape]."""
        return self._table.pool(name, str(FLOAT32), 1, shape)
