"""The sequences in one run of a language model: their tokens, their positions, and their slots of its state."""

from collections.abc import Callable
from functools import cached_property

from graphkiln.base.errors import GraphkilnError
from graphkiln.frontends import ops
from graphkiln.frontends.builder import Builder
from graphkiln.frontends.tensor import Tensor
from graphkiln.frontends.transformer.pools import Caches, Recurrences

KV_TYPES = ("float32", "float16")


class Batch:
    """Declares the graph's inputs. A run has `size` sequences with `length` tokens each, which are its `rows`.

    Without the optional inputs it is one sequence, in the first slot, and only the last token's logits are wanted.
    """

    def __init__(self, builder: Builder, context: int, sequences: int, kv: str) -> None:
        if kv not in KV_TYPES:
            raise GraphkilnError(f"a KV cache is {' or '.join(KV_TYPES)}, not {kv!r:.60}")
        self.builder, self.context, self.sequences, self.kv = builder, context, sequences, kv
        tokens, start = builder.input("tokens", "int64", ["n"]), builder.input("start", "int64", [])
        self.slots, offsets = (builder.optional_input(name, "b", (0,)) for name in ("slots", "offsets"))
        self.wanted = builder.optional_input("wanted", "m", (-1,))
        (self.size,) = self.slots.shape
        self.length = tokens.shape[0] // self.size
        self.rows = self.size * self.length
        self._caches: dict[int | None, Caches] = {}  # By window.
        with builder.scope("positions"):
            self.tokens, self.starts = tokens.reshape(self.rows), start + offsets
            self._places = self.starts[:, None] + builder.arange(self.length)
            self.positions = builder.name("positions", self._places.reshape(self.rows))

    def attend(
        self,
        layer: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        window: int | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over each sequence's past. All are [rows, heads, head size], and so is the result.

        The heads that share keys and values are folded into the queries, so that neither is broadcast.
        `sinks` has a score for each head.
        """
        (_, heads, size), kv_heads = q.shape, k.shape[1]
        window = window if window and window < self.context else None
        group = heads // kv_heads
        q = q.reshape(self.rows, kv_heads, group, size).swapaxes(0, 1)
        q = q.reshape(kv_heads, self.size, self.length * group, size)
        caches = self._caches_with(window)
        lengths = caches.lengths[..., None].broadcast_to([self.size, self.length, group])
        keys, values = (
            caches.remember(f"{layer}.{name}_cache", x.reshape(self.size, self.length, *x.shape[1:]), self.kv)
            for name, x in (("k", k), ("v", v))
        )
        if sinks is not None:
            sinks = sinks.reshape(kv_heads, 1, 1, group).broadcast_to([kv_heads, 1, self.length, group])
            sinks = sinks.reshape(kv_heads, 1, self.length * group)
        lengths = lengths.reshape(q.shape[1:3])
        y = ops.attention(q, keys, values, scale=scale, lengths=lengths, window=window, cap=cap, sinks=sinks)
        return y.reshape(kv_heads, self.rows, group, v.shape[-1]).swapaxes(0, 1).reshape(self.rows, heads, v.shape[-1])

    def _caches_with(self, window: int | None) -> Caches:
        if window not in self._caches:
            self._caches[window] = Caches(self.slots, self._places, self.sequences, self.context, window)
        return self._caches[window]

    @cached_property
    def _recurrences(self) -> Recurrences:
        return Recurrences(self.slots, self.sequences)

    def is_long(self, switch: int) -> Tensor:
        """For each row, whether its sequence has more than `switch` tokens, as LongRoPE asks.

        A run that reads only the start of a long sequence says so with a 0 in the optional input `switch`.
        """
        limits = self.builder.optional_input("switch", "s", (switch,)).broadcast_to([self.size])
        return (self.starts + self.length > limits)[:, None].broadcast_to([self.size, self.length]).reshape(self.rows)

    def carry(self, name: str, shape: tuple[int, ...], step: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        """Recurrent state, of this shape for each sequence. A sequence finds zeros there at its first position.

        `step` takes the run's slots of it, [size, *shape], and gives a result and their next values.
        """
        state, rows = self._recurrences.state(name, shape), self._recurrences.rows
        begins = (self.starts == 0).reshape(self.size, *[1] * len(shape))
        result, after = step(ops.where(begins, 0, ops.take(state, rows, axis=1).reshape(self.size, *shape)))
        self.builder.update(state, ops.scatter(state, after[None], rows, axis=1))
        return result
