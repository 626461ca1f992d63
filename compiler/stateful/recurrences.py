"""Streams that carry a value along time: running folds, and loops that go forward, such as an LSTM."""

from graphkiln.compiler.passes.parts import Maker
from graphkiln.compiler.stateful.nodes import length_value, with_length
from graphkiln.compiler.stateful.slice_rules import MERGED, Window
from graphkiln.compiler.stateful.streamer import Stream, Streamer
from graphkiln.compiler.stateful.timeline import CannotStreamError, Ready
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.graph import Node, loop_number, make
from graphkiln.ir.ops import Op, identity


def _resumed(streamer: Streamer, initial: Node, window: Window) -> tuple[Node, Node]:
    """A new state, and its value, which at the start of the signal is `initial`."""
    new, state = Maker(initial), streamer.state.new(initial.dtype, initial.shape)
    at_start = new(Op.EQ, length_value(window.start), new.constant(0, INT64))
    return state, new(Op.WHERE, at_start, initial, state)


def add_scan(streamer: Streamer, node: Node) -> None:
    (x,), axis, combine, new = node.args, node.attrs["axis"], node.attrs["combine"], Maker(node)
    if x in streamer.rules.merges:
        raise CannotStreamError(node, MERGED)
    ready = streamer.time.earliest(streamer.ready(x, axis))
    window = streamer.window_of(ready, node.shape[axis])
    terms = streamer.window(x, axis, window)
    nothing = new(Op.BROADCAST, new.constant(identity(combine, x.dtype), x.dtype), shape=with_length(x.shape, axis, 1))
    state, before = _resumed(streamer, nothing, window)
    streamer.state.updates[state] = new(combine, before, new(Op.REDUCE, terms, combine=combine, axes=(axis,)))
    streamer.streams[node] = Stream(axis, ready, window, new(combine, before, new(Op.SCAN, terms, **node.attrs)))


def add_loop(streamer: Streamer, loop: Node) -> None:
    """An iteration may read its own position of any stream, and fill in its own position of a result."""
    graph, time, counter = streamer.graph, streamer.time, loop.args[0]
    body = [node for node in graph.nodes if loop_number(loop) in graph.loops[node]]
    stacks = {now for now in loop.args[::2] if time.axes(now)}

    def at_counter(node: Node, op: Op) -> bool:
        indices = node.args[1 if op is Op.GATHER else 2 :]
        return node.op is op and indices == (counter,) and time.axes(node.args[0]) == [node.attrs["axis"]]

    reads = [node for node in body if at_counter(node, Op.GATHER) and not graph.loops[node.args[0]]]
    writes = [node for node in body if at_counter(node, Op.SCATTER) and node.args[0] in stacks]
    allowed = {(node, node.args[0]) for node in (*reads, *writes, *stacks)}
    others = [*loop.args[1::2], *(arg for node in body for arg in node.args if (node, arg) not in allowed)]
    stray = any(arg in stacks or (arg in streamer.timed and not graph.loops[arg]) for arg in others)
    size, signals = (
        loop.attrs["size"],
        [node.args[0] for node in (*reads, *loop.args[::2]) if node in (*reads, *stacks)],
    )
    fills = all([stack.shape[axis] for axis in time.axes(stack)] == [size] for stack in stacks)
    merged = any(signal in streamer.rules.merges for signal in signals)
    if stray or merged or not fills or "flag" in loop.attrs or not time.varies(size):
        raise CannotStreamError(loop, "only a loop that goes forward through time, one position in each step, can")

    ready = time.earliest(*(streamer.ready(signal, streamer.sole_axis(signal)) for signal in signals), Ready(size))
    window, states = streamer.window_of(ready, size), {}
    done: dict[Node, Node] = {}
    local = counter
    for node in body:
        if node in stacks:
            args = [streamer.window(node.args[0], streamer.sole_axis(node), window)]
        elif node.op is Op.CARRIED and loop_number(node) == loop_number(loop) and node is not counter:
            states[node], *args = _resumed(streamer, streamer.whole(node.args[0]), window)
        elif node in reads:
            args = [streamer.window(node.args[0], node.attrs["axis"], window), local]
        else:
            args = [done.get(arg) or streamer.whole(arg) for arg in node.args]
            if node in writes:
                args[2:] = [local]
        done[node] = make(node.op, *args, **node.attrs, origin=node.origin)
        if node is counter:
            local, done[node] = done[node], Maker(node)(Op.ADD, done[node], length_value(window.start))

    following = Maker(counter)(Op.ADD, local, Maker(counter).constant(1, INT64))
    carried = (done.get(arg) or streamer.whole(arg) for arg in loop.args[2:])
    closed = make(Op.LOOP, local, following, *carried, size=window.size, origin=loop.origin)
    for node, state in states.items():
        streamer.state.updates[state] = make(Op.FINAL, closed, done[node], origin=loop.origin)
    for final in (user for user in graph.users[loop] if user.args[1] in stacks):
        fresh = make(Op.FINAL, closed, done[final.args[1]], origin=final.origin)
        streamer.streams[final] = Stream(streamer.sole_axis(final), ready, window, fresh)
