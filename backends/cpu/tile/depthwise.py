"""The micro-kernels of convs that sum few channels or none: a window slides in registers."""

from collections.abc import Iterator

from graphkiln.backends.cpu.micro_kernels import TABLE, MicroKernel
from graphkiln.backends.cpu.tile.instructions import add_products
from graphkiln.backends.cpu.tile.memory import element, load, store, zeros
from graphkiln.backends.cpu.tile.vec import Pointer, Variable, Vec, fma, integer, repeat
from graphkiln.ir.dtypes import INT32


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
    """`length` outputs of `width` channels, which lie across the lanes, and junk for the rest of the last tile.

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
                for total, tap in _readers(position, totals, taps, stride):
                    total.set(fma(x, tap, total.get()))
        for output, total in enumerate(totals):
            store(sums + (width * (tile * outputs + output) + vector * lanes), total.get().convert(sums.dtype))


def slide_bytes(
    sums: Pointer,
    source: Pointer,
    weights: Pointer,
    starts: Pointer,
    length: Vec,
    width: int,
    runs: int,
    outputs: int,
    run: int,
    stride: int,
    lanes: int,
    micro: int,
) -> None:
    """Like `slide`, for staged bytes: a line of `source` is dense, and `starts` are offsets in it.

    A lane's word has that channel's byte from each of some runs. So one instruction takes a column of a 3 x 3 window.
    """
    row, b = TABLE[micro], length.b
    whole, rest = divmod(runs, row.word)

    def add_runs(totals: list[Variable], corner: Pointer, columns: Pointer, word: Vec, count: int) -> None:
        taps = [load(columns + (word * run + tap) * width, lanes) for tap in range(run)]
        lines = [corner + element(starts, word * row.word + number) for number in range(count)]
        for position in range((outputs - 1) * stride + run):
            x = _words([load(line + position * width, lanes) for line in lines], row)
            for total, tap in _readers(position, totals, taps, stride):
                total.set(add_products(row, total.get(), [x], [tap]))

    with repeat((length + (outputs - 1)) / outputs) as tile, repeat(integer(b, width // lanes)) as vector:
        totals = [Variable(zeros(sums, lanes)) for _ in range(outputs)]
        corner = source + (tile * (outputs * stride * width) + vector * lanes)
        columns = weights.retyped(INT32) + vector * lanes
        if whole:
            with repeat(integer(b, whole)) as word:
                add_runs(totals, corner, columns, word, row.word)
        if rest:
            add_runs(totals, corner, columns, integer(b, whole), rest)
        for output, total in enumerate(totals):
            store(sums + ((tile * outputs + output) * width + vector * lanes), total.get())


def slide_down(
    sums: Pointer,
    source: Pointer,
    weights: Pointer,
    starts: Pointer,
    runs: Vec,
    tiles: Vec,
    pitches: tuple[Vec, Vec, Vec],
    step: int,
    slots: int,
    filters: int,
    run: int,
    stride: int,
    lanes: int,
) -> None:
    """Like `slide`, with the lanes along a line: a tile has `slots` vectors for each of some `filters`.

    Tiles are `step` apart. The `pitches` are those of the slots in `source` and in `sums`, and of the filters' sums.
    """
    with repeat(tiles) as tile:
        totals = [[Variable(zeros(sums, lanes)) for _ in range(slots)] for _ in range(filters)]
        with repeat(runs) as number:
            own = weights + number * (run * filters)
            taps = [[load(own + (tap * filters + n), 1) for tap in range(run)] for n in range(filters)]
            first = source + element(starts, number) + tile * step
            for position in range((slots - 1) * stride + run):
                x = load(first + pitches[0] * position, lanes)
                for n in range(filters):
                    for total, tap in _readers(position, totals[n], taps[n], stride):
                        total.set(fma(x, tap, total.get()))
        for n in range(filters):
            for slot, total in enumerate(totals[n]):
                store(sums + (pitches[2] * n + pitches[1] * slot + tile * step), total.get())


def _readers(position: int, totals: list[Variable], taps: list[Vec], stride: int) -> Iterator[tuple[Variable, Vec]]:
    """The sums of the outputs that have a tap on an input, each with that tap."""
    for output, total in enumerate(totals):
        tap = position - output * stride
        if 0 <= tap < len(taps):
            yield total, taps[tap]


def _words(parts: list[Vec], micro: MicroKernel) -> Vec:
    """Each lane gets its byte of every part, as the values of a word. Those that are missing are 0."""
    words = parts[0].convert(INT32)
    for number, part in enumerate(parts[1:], 1):
        words = words | part.convert(INT32) << 8 * micro.left.itemsize * number
    return words
