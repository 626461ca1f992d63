"""Weights, in the order in which the micro-kernel reads them."""

import numpy as np

from graphkiln.backends.cpu.schedules import ConvSchedule
from graphkiln.backends.cpu.winograd import tap_transform
from graphkiln.ir.dtypes import Array


def pack_matrix(weight: Array, columns: int) -> Array:
    """[k, n] becomes [panel, k, columns]."""
    depth, width = weight.shape
    packed = np.zeros((-(-width // columns), depth, columns), weight.dtype)
    for panel, start in zip(packed, range(0, width, columns), strict=True):
        panel[:, : width - start] = weight[:, start : start + columns]
    return packed


def pack_conv(weight: Array, filters: int, schedule: ConvSchedule) -> Array:
    """[*taps, k, groups * filters] becomes [group, chunk, piece, panel, depth, columns]."""
    *_, channels, total = weight.shape
    pieces = _at_points(weight, schedule) if schedule.points else weight.reshape(-1, schedule.run * channels, total)
    columns, panels = schedule.tile.columns, schedule.panels
    chunks = -(-filters // (columns * panels))
    packed = np.zeros((total // filters, chunks, len(pieces), panels, pieces.shape[1], columns), weight.dtype)
    for group, panel in np.ndindex(len(packed), -(-filters // columns)):
        part = pieces[..., group * filters : (group + 1) * filters][..., panel * columns : (panel + 1) * columns]
        packed[group, panel // panels, :, panel % panels, :, : part.shape[-1]] = part
    return packed


def _at_points(weight: Array, schedule: ConvSchedule) -> Array:
    """[points, segments * k, n], worked out in float64."""
    matrix, segments = np.ones((1, 1)), 1
    for tiled in (tiled for tiled in schedule.tiling if tiled.outputs > 1):
        block = tap_transform(schedule.points, tiled.segment_taps)
        each = np.kron(np.eye(segments := tiled.segments), block).reshape(segments, schedule.points, -1)
        matrix = np.kron(matrix, each.swapaxes(0, 1).reshape(segments * schedule.points, -1)[:, : tiled.taps])
    with np.errstate(all="ignore"):
        points = (matrix @ weight.reshape(matrix.shape[1], -1)).astype(weight.dtype)
    return points.reshape(len(matrix) // segments, segments * weight.shape[-2], weight.shape[-1])
