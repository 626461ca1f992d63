"""Weights, in the order in which the micro-kernel reads them."""

import itertools
from collections.abc import Callable

import numpy as np

from graphkiln.backends.cpu.micro_kernels import Arithmetic
from graphkiln.backends.cpu.outliers import take_outliers
from graphkiln.backends.cpu.rounding import balance_columns, in_pieces, own_terms, round_columns
from graphkiln.backends.cpu.schedules import ConvSchedule, DepthwiseSchedule
from graphkiln.backends.cpu.winograd import tap_transform
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT32, Array, kind


def pack_matrix(weight: Array, columns: int, how: Arithmetic) -> Array:
    """[k, n] becomes a row for each panel."""
    depth, width = weight.shape
    packed = np.empty((-(-width // columns), dims.fixed(how.panel_length(depth, columns))), how.weights)
    for panel, start in zip(packed, range(0, width, columns), strict=True):
        panel[:] = _panel(weight[:, start : start + columns], columns, how)
    if kind(how.weights) == "s":  # A plan that names bfloat16 takes 0.7 s longer to load.
        return packed.view(np.uint16)
    return _with_outliers(packed, depth, columns, how)


def pack_stack(matrices: Array, pack: Callable[[Array], Array]) -> Array:
    """Each matrix is packed by itself, straight into its place."""
    first = pack(matrices[0])
    packed = np.empty((len(matrices), *first.shape), first.dtype)
    for number, matrix in enumerate(matrices):
        packed[number] = pack(matrix) if number else first
    return packed


def pack_conv(weight: Array, filters: int, schedule: ConvSchedule) -> Array:
    """[*taps, k, groups * filters] becomes [group, chunk, piece, panel, the panel's elements]."""
    how, columns, panels = schedule.arithmetic, schedule.tile.columns, schedule.panels
    pieces_of = _pieces_of(weight, schedule)
    pieces, depth, _ = pieces_of(weight[..., :1]).shape
    groups, chunks = weight.shape[-1] // filters, -(-filters // (columns * panels))
    packed = np.zeros((groups, chunks, pieces, panels, dims.fixed(how.panel_length(depth, columns))), how.weights)
    for group, panel in np.ndindex(groups, -(-filters // columns)):
        part = weight[..., group * filters : (group + 1) * filters][..., panel * columns : (panel + 1) * columns]
        packed[group, panel // panels, :, panel % panels] = _panel(pieces_of(part), columns, how)
    return _with_outliers(packed, depth, columns, how)


def pack_depthwise(weight: Array, schedule: DepthwiseSchedule) -> Array:
    """[*taps, 1, channels] becomes [chunk, word, tap, channel, run]: a word has the same tap of some runs."""
    micro, width = schedule.micro, schedule.width
    runs = weight.reshape(-1, schedule.run, weight.shape[-1])
    runs = np.pad(runs, [(0, -len(runs) % micro.word), (0, 0), (0, -weight.shape[-1] % width)])
    words = runs.reshape(-1, micro.word, schedule.run, runs.shape[-1] // width, width)
    return words.transpose(3, 0, 2, 4, 1).astype(micro.right, order="C")


def _panel(part: Array, columns: int, how: Arithmetic) -> Array:
    """[..., depth, up to `columns`] becomes [..., the panel's elements]."""
    *outer, depth, width = part.shape
    word = how.micro.word
    if width < columns or depth % how.step:
        part = np.pad(part, [*[(0, 0)] * len(outer), (0, -depth % how.step), (0, columns - width)])
    if not how.staged:
        return part.reshape(*outer, -1)
    if how.converts and not how.scaled:
        steps = part.reshape(*outer, -1, how.step // word, word, columns).swapaxes(-1, -2)
        return np.stack(in_pieces(steps, how.weights, how.micro.pieces), -4).reshape(*outer, -1)
    whole = depth - depth % how.block
    stacks = [part[..., :whole, :].reshape(*outer, -1, how.block, columns)] if whole else []
    if whole < depth:
        stacks.append(part[..., None, whole:, :])
    return np.concatenate([_blocks(stack, how).reshape(*outer, -1) for stack in stacks], -1)


def _blocks(blocks: Array, how: Arithmetic) -> Array:
    """[..., depth, columns] becomes [..., the block's header and words]."""
    *outer, _, columns = blocks.shape
    scale = None
    if how.weights == FLOAT32:
        blocks, scale = balance_columns(blocks)
    elif how.scaled:
        blocks, scale = round_columns(blocks, how.weights, how.micro.paired)
    sums = blocks.sum(-2, INT32, keepdims=True).astype(how.sums) if how.asymmetric else None
    words = blocks.astype(how.weights, copy=False).reshape(*outer, -1, how.micro.word, columns).swapaxes(-1, -2)
    if how.micro.paired:
        sums = own_terms(words, how.micro.sums)
    header = [np.zeros((*outer, how.panel_header(columns)), how.weights)] if how.micro.saturates else []
    present = (np.ascontiguousarray(each) for each in (sums, scale, words) if each is not None)
    return np.concatenate(header + [each.reshape(*outer, -1).view(how.weights) for each in present], -1)


def _with_outliers(packed: Array, depth: int, columns: int, how: Arithmetic) -> Array:
    """Takes each block's outliers out of it, puts them after all the panels, and notes their place in its header."""
    if not how.micro.saturates:
        return packed
    flat, end, outliers = packed.reshape(-1), packed.size, []
    for panel, k0 in itertools.product(range(0, packed.size, packed.shape[-1]), range(0, depth, how.block)):
        start = panel + dims.fixed(how.in_panel(k0, columns))
        words = flat[start : start + min(how.block, depth - k0 + -depth % how.step) * columns].reshape(-1, columns, 4)
        header = flat[start - how.panel_header(columns) : start].view(INT32).reshape(-1, 2)
        for vector, column in enumerate(range(0, columns, how.lanes)):
            own = np.concatenate(take_outliers(words[:, column : column + how.lanes], how.run))
            outliers.append(own)
            header[-1 - vector] = end - start, len(own)
            end += own.size
    return np.concatenate([flat, *(own.reshape(-1) for own in outliers)])


def _pieces_of(weight: Array, schedule: ConvSchedule) -> Callable[[Array], Array]:
    """What makes [piece, depth, n] of some of the filters. Winograd's method enlarges them, so never of all at once.

    Its pieces are its points, worked out in float64.
    """
    channels = weight.shape[-2]
    if not schedule.points:
        return lambda part: part.reshape(-1, schedule.run * channels, part.shape[-1])
    matrix, segments = np.ones((1, 1)), 1
    for tiled in (tiled for tiled in schedule.tiling if tiled.outputs > 1):
        block, segments = tap_transform(schedule.points, tiled.segment_taps, weight.dtype), tiled.segments
        each = np.kron(np.eye(segments), block).reshape(segments, schedule.points, -1)
        matrix = np.kron(matrix, each.swapaxes(0, 1).reshape(segments * schedule.points, -1)[:, : tiled.taps])

    @np.errstate(all="ignore")
    def at_points(part: Array) -> Array:
        points: Array = (matrix @ part.reshape(matrix.shape[1], -1)).astype(FLOAT32)
        return points.reshape(-1, segments * channels, part.shape[-1])

    return at_points
