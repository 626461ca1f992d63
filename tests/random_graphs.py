"""Random graphs over every kind of op.

Floats never reach an op with a jump in it, and products are squashed, so rounding cannot grow into a false alarm.
"""

import itertools
import math
import operator
from collections import defaultdict

import numpy as np

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.ops import arrays
from graphkiln.ir import dims
from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.ops import Op

LENGTHS = [1, 2, 3, 4, 5, 6, 8, 17, 32, 35, dims.symbol("a"), dims.symbol("a"), dims.symbol("b"), dims.symbol("b")]
SIZES = [0, 1, 1, 2, 3, 4, 7, 9, 16, 33]
MOVES = [  # By the least rank that they need. One that is listed twice is taken twice as often.
    ["unary", "binary", "binary", "integers", "widen", "stretch", "branch", "loop", "remember"],
    ["positions", "reshape", "reshape", "slice", "slice", "concat", "take", "reduce", "reduce", "normalise", "scan"],
    ["transpose", "transpose", "scatter", "matmul", "matmul", "attend", "sort", "conv", "conv", "upsample"],
]
_LARGEST = [Sizes(defaultdict(lambda n=n: n % 2, a=n, b=33)) for n in (32, 33)]  # Either way in a branch.


class RandomGraph:
    def __init__(self, rng, steps):
        self.rng, self.builder, self.states = rng, gk.Builder(), itertools.count()
        self.numbers = np.random.default_rng(rng.randrange(1 << 16))
        self.builder.input("lengths", "bool", ["a", "b"])
        self.values = [self.leaf([self.length() for _ in range(rng.randint(1, 3))], variable=True)]
        for _ in range(steps):
            if (y := self.move(rng.choice(self.values[-3:] if rng.random() < 0.8 else self.values))) is not None:
                self.values.append(y)
        outputs = [self.values[-1], *(rng.choice(self.values) for _ in range(rng.randint(0, 2)))]
        self.graph = self.builder.build({f"y{number}": y for number, y in enumerate(outputs)})

    def move(self, x):
        y = getattr(self, self.rng.choice([move for moves in MOVES[: x.ndim + 1] for move in moves]))(x)
        return y if y is not None and y.ndim <= 5 and all(sizes(y.node.size) < 400_000 for sizes in _LARGEST) else None

    def feeds(self):
        sizes = Sizes({"a": self.rng.choice(SIZES), "b": self.rng.choice(SIZES)})
        return {spec.name: self.data(spec.dtype, sizes.shape(spec.shape)) for spec in self.graph.input_specs}

    def data(self, dtype, shape):
        return np.asarray(self.numbers.uniform(-1.5, 1.5, shape) * (1 if np.dtype(dtype).kind == "f" else 4)).astype(
            dtype
        )

    def length(self):
        return self.rng.choice(LENGTHS)

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def leaf(self, shape, dtype="float32", variable=False):
        if not variable and all(isinstance(dim, int) for dim in shape) and self.rng.random() < 0.5:
            return self.builder.constant(self.data(dtype, shape))
        return self.builder.input(f"x{len(self.builder.inputs)}", dtype, shape)

    def beside(self, x, dtype="float32"):
        """An old value or a new leaf that broadcasts against `x`."""
        fitting = [
            y
            for y in self.values
            if y.ndim <= x.ndim and all(p in (1, q) for p, q in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if dtype == "float32" and fitting and self.rng.random() < 0.6:
            return self.rng.choice(fitting)
        return self.leaf([dim if self.rng.random() < 0.7 else 1 for dim in x.shape[self.rng.randint(0, 1) :]], dtype)

    # The moves

    def unary(self, x):
        return self.rng.choice(
            [operator.neg, abs, ops.relu, ops.tanh, ops.erf, ops.sigmoid, ops.gelu, lambda x: ops.sqrt(abs(x) + 1)]
        )(x)

    def binary(self, x):
        choices = [
            operator.add,
            operator.sub,
            ops.maximum,
            ops.minimum,
            lambda x, y: x * ops.tanh(y),
            lambda x, y: x / (abs(y) + 1),
        ]
        return self.rng.choice(choices)(x, self.beside(x))

    def integers(self, x):
        dtype = self.rng.choice(["int8", "int32", "int64"])
        op = self.rng.choice([operator.add, operator.mul, operator.floordiv, operator.mod, operator.xor])
        n = op(self.beside(x, dtype), self.beside(x, dtype))
        return ops.where(n > 0, x, self.beside(x)) if self.rng.random() < 0.6 else x + n.astype("float32") * 0.1

    def positions(self, x):
        return x + ops.tanh(self.builder.arange(x.shape[-1]).astype("float32") / (x.shape[0] + 1))

    def widen(self, x):
        return (x.astype("float64") * 0.5).astype("float32")

    def branch(self, x):
        on_data = self.rng.random() < 0.5
        count = self.builder.measure(self.leaf([], "int64", variable=True) % 2) if on_data else dims.symbol("a") % 2
        condition, sides = dims.minimum(count, 1), []
        for holds in (condition, 1 - condition):
            with self.builder.within((*self.builder.branch, holds)):
                y = x
                for _ in range(self.rng.randint(0, 3)):
                    if (moved := self.move(y)) is not None and moved.ndim == x.ndim:
                        y = y if on_data and moved.shape != x.shape else moved  # No input can have that length.
                sides.append(y)
        return self.builder.make_as_is(Op.EITHER, *sides, condition=condition)

    def loop(self, x):
        """Its body keeps the shape. It may also collect a value from each iteration, as a Scan does."""
        count, collects = self.rng.choice([0, 1, 3, dims.symbol("b") % 4]), self.rng.random() < 0.5

        def body(number, values):
            y = values[0] + number.astype("float32") * 0.1
            for _ in range(self.rng.randint(1, 2)):
                y = self.rng.choice([self.unary, self.binary, *[self.normalise, self.scan] * bool(x.ndim)])(y)
            return [ops.tanh(y), *(ops.scatter(history, y, number) for history in values[1:])]

        empty = self.builder.constant(np.float32(0)).broadcast_to([3, *x.shape])
        return self.builder.loop(count, [x, *[empty] * collects], body)[-1]

    def remember(self, x):
        """Adds a state, which then takes in the mean of `x` over the axes that are not fixed."""
        if self.builder.branch:  # An update holds on every run.
            return None
        varying = [axis for axis, dim in enumerate(x.shape) if not isinstance(dim, int)]
        mean = x.sum(varying, True) / (dims.product(x.shape[axis] for axis in varying) + 1) if varying else x
        state = self.builder.state(f"s{next(self.states)}", self.data("float32", mean.shape))
        self.builder.update(state, following := ops.tanh(state + mean))
        return x + self.rng.choice([state, following])

    def conv(self, x, transposed=False):
        x = x[None] if x.ndim == 2 else x
        channels, rank = x.shape[1], x.ndim - 2
        if not isinstance(channels, int) or not channels or rank > 2:
            return None
        groups = self.rng.choice([1, 1, channels, 2 - channels % 2])
        filters, taps = groups * self.rng.choice([1, 2, 3, 16]), [self.rng.choice([1, 2, 3, 3]) for _ in range(rank)]
        stride, dilation = self.rng.choice([1, 1, 2, 3]), self.rng.choice([1, 1, 2])
        if transposed:
            if not all(dims.at_most(1, length) for length in x.shape[2:]):
                return None
            y = ops.conv_transpose(x, self.leaf([channels, filters // groups, *taps]), stride=stride, groups=groups)
        else:  # With enough padding for one window, even of an empty axis.
            reaches = [(n - 1) * dilation + 1 for n in taps]
            padding = [(before := self.rng.randint(0, reach), reach - before) for reach in reaches]
            weight, bias = (
                self.leaf([filters, channels // groups, *taps]),
                self.rng.choice([None, self.leaf([filters])]),
            )
            y = ops.conv(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
        return y / (channels // groups * math.prod(taps))

    def upsample(self, x):
        return self.conv(x, transposed=True)

    def sort(self, x):
        axis = self.axis(x)
        if self.rng.random() < 0.5:
            return arrays.take_along(x, arrays.argsort(x, axis, descending=True), axis)
        return arrays.sort(x, axis)

    def transpose(self, x):
        return x.transpose(self.rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        shape, axis = list(x.shape), self.axis(x)
        factors = [f for f in LENGTHS if shape[axis] % f == 0]
        if self.rng.random() < 0.5:
            shape[axis : axis + 2] = [dims.product(shape[axis : axis + 2])]
        else:
            factor = self.rng.choice(factors)
            shape[axis : axis + 1] = [factor, shape[axis] // factor][:: self.rng.choice([1, -1])]
        return x.reshape(shape)

    def slice(self, x):
        start, stop = (self.rng.choice([None, None, 0, 1, 2, 5, -1, -3]) for _ in range(2))
        return x[(*[slice(None)] * self.axis(x), slice(start, stop, self.rng.choice([1, 1, 1, 2, 3, -1, -2])))]

    def stretch(self, x):
        axis = self.rng.randint(0, x.ndim)
        return x[(*[slice(None)] * axis, None)].broadcast_to([*x.shape[:axis], self.length(), *x.shape[axis:]])

    def concat(self, x):
        axis = self.axis(x)
        other = self.leaf([*x.shape[:axis], self.length(), *x.shape[axis + 1 :]])
        return ops.concat([self.rng.choice([x, -x, other]) for _ in range(self.rng.randint(2, 3))], axis)

    def take(self, x):
        axis = self.axis(x)
        if not dims.at_most(1, x.shape[axis]):
            return None
        index = self.leaf([self.length() for _ in range(self.rng.randint(0, 2))], "int64") % x.shape[axis]
        return ops.take(x, index - self.rng.choice([0, x.shape[axis]]), axis=axis)

    def scatter(self, x):
        axis = self.axis(x)
        if not dims.at_most(1, x.shape[axis]):
            return None
        index = self.leaf([self.length()], "int64") % x.shape[axis]
        updates = self.beside(ops.take(x, index, axis=axis))
        return ops.scatter(x, updates, index, axis=axis, combine=self.rng.choice(["add", "add", "max"]))

    def reduce(self, x):
        axes, keepdims = self.rng.sample(range(x.ndim), self.rng.randint(1, min(x.ndim, 2))), self.rng.random() < 0.6
        if self.rng.random() < 0.5:
            return x.sum(axes, keepdims) / (dims.product(x.shape[axis] for axis in axes) + 1)
        return ops.tanh(self.rng.choice([x.max, x.min])(axes, keepdims))

    def normalise(self, x):
        axis = self.rng.choice([-1, self.axis(x)])
        return self.rng.choice([ops.softmax, ops.log_softmax, lambda x, axis: ops.layer_norm(x, axis=axis, eps=0.5)])(
            x, axis
        )

    def scan(self, x):
        axis = self.axis(x)
        return x.cumsum(axis) / (x.shape[axis] + 1)

    def matmul(self, x):
        batch = self.rng.choice([(), (), x.shape[:-2], x.shape[-3:-2]])
        b = self.rng.choice([self.leaf([*batch, x.shape[-1], self.length()]), ops.tanh(x).swapaxes(-1, -2)])
        return x @ b / (x.shape[-1] + 1)

    def attend(self, x):
        keys = self.length()
        k, v = self.leaf([*x.shape[:-2], keys, x.shape[-1]]), self.leaf([*x.shape[-3:-2], keys, self.length()])
        shape = [self.rng.choice([1, x.shape[-2]]), keys]
        mask = self.rng.choice([None, self.leaf(shape), self.leaf(shape, "bool")])
        return ops.attention(ops.tanh(x), k, v, mask, scale=0.1)
