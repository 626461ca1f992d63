"""The micro-kernel of depthwise convs: a window that slides over a line, with a channel in each lane."""

from graphkiln.backends.cpu.tile.memory import element, load, store, zeros
from graphkiln.backends.cpu.tile.vec import Pointer, Variable, Vec, fma, repeat


def slide(
    sums: Pointer,
    source: Pointer,
    places: Pointer,
    weights: Pointer,
    starts: Pointer,
    runs: Vec,
    length: Vec,
    width: Vec,
    outputs: int,
    run: int,
    stride: int,
    lanes: int,
) -> None:
    """`length` outputs of `width` channels, and junk for the rest of the last tile of `outputs`.

    `places` has the offset in `source` of each position. The taps come in `runs` of `run` neighbours, each at its start
    in `places`. An input is loaded once for a run, and serves every output of the tile that has a tap on it.
    """
    with repeat((length + (outputs - 1)) / outputs) as tile, repeat(width / lanes) as vector:
        totals = [Variable(zeros(source, lanes)) for _ in range(outputs)]
        with repeat(runs) as number:
            taps = [load(weights + (width * (number * run + tap) + vector * lanes), lanes) for tap in range(run)]
            first = places + element(starts, number) + tile * (outputs * stride)
            for position in range((outputs - 1) * stride + run):
                x = load(source + vector * lanes + load(first + position, 1), lanes)
                for output, total in enumerate(totals):
                    if 0 <= (tap := position - output * stride) < run:
                        total.set(fma(x, taps[tap], total.get()))
        for output, total in enumerate(totals):
            store(sums + (width * (tile * outputs + output) + vector * lanes), total.get().convert(sums.dtype))
