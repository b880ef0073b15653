"""Where each box's cell and anchor lie, worked out from its number instead of stored in the file."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nms_onnx.emit.reading import Extent
from nms_onnx.ir.builder import FLOAT, INT64, Builder, Dim, Tensor
from nms_onnx.spec.head import Grid


class Priors(NamedTuple):
    """[n,2] each, in pixels: the cell's point, how far a coded 1 moves it, and the anchor's size."""

    point: Tensor
    step: Tensor
    size: Tensor


def level_shapes(grid: Grid, width: Dim, height: Dim) -> list[tuple[Dim, Dim, int]]:
    """Columns, rows and boxes for each cell, of each level."""
    return [
        (grid.cells(width, stride), grid.cells(height, stride), grid.boxes_per_cell(level))
        for level, stride in enumerate(grid.strides)
    ]


def emit_priors(g: Builder, grid: Grid, extent: Extent, box: Tensor) -> Priors:
    """The priors of the boxes numbered `box` [n]."""
    if not isinstance(extent.boxes, int):
        return _priors(g, grid, extent, box)
    # Runtimes fold a table of every box into a constant, which leaves one Gather for each frame.
    return Priors(*(table.take(box) for table in _priors(g, grid, extent, g.arange(extent.boxes))))


def _priors(g: Builder, grid: Grid, extent: Extent, box: Tensor) -> Priors:
    shapes = level_shapes(grid, extent.width, extent.height)
    starts = g.vector(0, *list(accumulate(columns * rows * count for columns, rows, count in shapes))[:-1])
    level = (~(box.unsqueeze(1) < starts)).cast(FLOAT).sum(1, keep=False).cast(INT64) - 1
    columns, rows, count = (g.vector(*values).take(level) for values in zip(*shapes, strict=True))
    within = box - starts.take(level)
    if all(shape[2] == 1 for shape in shapes):
        cell, anchor = within, None
    elif grid.anchor_order == "first":
        cell, anchor = within % (columns * rows), within // (columns * rows)
    else:
        cell, anchor = within // count, within % count

    def pairs(x: Tensor, y: Tensor) -> Tensor:
        return g.concat([x.unsqueeze(1), y.unsqueeze(1)], 1).cast(FLOAT)

    image = g.vector(extent.width, extent.height).cast(FLOAT)
    strides = np.array([[stride, stride] for stride in grid.strides], np.float32)
    step = image / pairs(columns, rows) if grid.spread else g.constant(strides).take(level)
    point, size = (pairs(cell % columns, cell // columns) + float(grid.offset)) * step, step
    if grid.anchors:
        first = g.vector(0, *accumulate(map(len, grid.anchors[:-1]))).take(level)
        sizes = g.constant(np.array([size for sizes in grid.anchors for size in sizes], np.float32))
        number = first if anchor is None else first + anchor
        size = sizes.take(number)
        if grid.shifts:
            unshifted = [(0, 0)] * (sum(map(len, grid.anchors)) - len(grid.shifts))
            point = point + g.constant(np.array([*grid.shifts, *unshifted], np.float32)).take(number) * step
    if set(grid.scale_xy) != {1}:
        step = step * g.constant(np.array([[grid.reach(number)] for number in range(len(shapes))], np.float32)).take(
            level
        )
    if grid.clip:
        point, size = point.apply("Min", image), size.apply("Min", image)
    return Priors(point, step, size)
