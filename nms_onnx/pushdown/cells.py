"""Sets of cells at run time: the passing boxes, each level's cells, and those cells' neighbours.

A set is a mask, and its rows are in the mask's order. Neighbouring cells share rows, so the cost stays near the
dense one even when every cell passes. No set is ever empty.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nms_onnx.graph.reading import Rows
from nms_onnx.ir.builder import INT32, INT64, Dim, Tensor, is_one
from nms_onnx.pushdown.views import Level


class MapSize(NamedTuple):
    batch: Dim
    height: Dim
    width: Dim


class MapCells:
    def __init__(self, mask: Tensor, size: MapSize) -> None:
        self.mask, self.size = mask, size  # float [B,1,H,W]
        self._wider: dict[tuple[int, int], MapCells] = {}

    @property
    def index(self) -> Tensor:
        """[n]: each cell's place in the flattened map."""
        return self.mask.reshape(-1).nonzero()

    @property
    def row_numbers(self) -> Tensor:
        """int32 [B x H x W]: at each cell of the set, its row, counted from 1."""
        return self.mask.reshape(-1).cast(INT32).apply("CumSum", 0)

    def neighbours(self, offsets: np.ndarray) -> tuple["MapCells", Tensor]:
        """The cells at `offsets` [taps,2] from these, and [n,taps] their rows from 1, or 0 beyond the border."""
        dy, dx = np.abs(offsets).max(axis=0).tolist()
        if (dy, dx) not in self._wider:
            dilated = self.mask.apply("MaxPool", kernel_shape=[2 * dy + 1, 2 * dx + 1], pads=[dy, dx, dy, dx])
            self._wider[dy, dx] = MapCells(dilated, self.size)
        wider, margin = self._wider[dy, dx], [0, 0, dy, dx]
        # On a map with a margin, a neighbour is a fixed distance away and the border needs no test.
        members = wider.mask.pad(margin, margin).reshape(-1).cast(INT32)
        numbers = members.apply("CumSum", 0) * members
        centres = self.mask.pad(margin, margin).reshape(-1).apply("NonZero").reshape(-1, 1)
        distances = self.mask.g.constant(offsets[:, 0]) * (self.size.width + 2 * dx) + offsets[:, 1]
        return wider, numbers.take(centres + distances)


def level_starts(levels: Sequence[Level], sizes: Sequence[MapSize]) -> list[Dim]:
    """The number of each level's first box, and then the total."""
    return [0, *accumulate(size.height * size.width * level.anchors for level, size in zip(levels, sizes, strict=True))]


class StackCells:
    """The passing boxes of joined levels."""

    def __init__(self, rows: Rows, levels: Sequence[Level], sizes: Sequence[MapSize]) -> None:
        self.rows, self._levels, self._sizes = rows, levels, sizes

    @property
    def index(self) -> Tensor:
        return self.rows.index

    @cached_property
    def levels(self) -> list[MapCells]:
        """For each level, the cells that hold a passing box."""
        starts, found = level_starts(self._levels, self._sizes), []
        for level, size, start, stop in zip(self._levels, self._sizes, starts, starts[1:], strict=False):
            mask = self.rows.mask.slice(start, stop, 1)
            if level.anchors > 1:
                mask = (
                    mask.reshape(0, level.anchors, -1).max(1)
                    if level.anchors_first
                    else mask.reshape(0, -1, level.anchors).max(2)
                )
            found.append(MapCells(mask.reshape(size.batch, 1, size.height, size.width), size))
        return found

    def join(self, parts: Sequence[Tensor], width: int) -> Tensor:
        """[n,width] for the passing boxes, from each level's [cells, anchors x width]."""
        boxes = [
            part if level.anchors == 1 else part.reshape(-1, width)
            for part, level in zip(parts, self._levels, strict=True)
        ]
        joined = self.rows.mask.g.concat(boxes, 0)
        in_order = is_one(self._sizes[0].batch) and all(level.anchors == 1 for level in self._levels)
        return joined if in_order else joined.take(self._order)

    @cached_property
    def _order(self) -> Tensor:
        """[n]: where each passing box lies among the levels' joined rows."""
        g, places = self.rows.mask.g, []
        before: Tensor | int = 0
        for level, cells in zip(self._levels, self.levels, strict=True):
            ends = cells.row_numbers.cast(INT64) * level.anchors  # just past each cell's last box
            anchors = g.constant(np.arange(-level.anchors, 0)) + before
            batch = cells.size.batch
            if level.anchors_first or level.anchors == 1:
                place = ends.reshape(batch, 1, -1) + anchors.unsqueeze(1)
            else:
                place = ends.unsqueeze(1) + anchors
            places.append(place.reshape(batch, -1))
            before = ends.take([-1]) + before
        return g.concat(places, 1).reshape(-1).take(self.index)


Cells = MapCells | StackCells
