"""Sets of cells at run time: the passing boxes, each level's cells, and those cells' neighbours.

A set is a mask, and its rows are in the mask's order. Neighbouring cells share rows, so the cost stays near the
dense one even when every cell passes. No set is ever empty.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nms_onnx.emit.pushdown.views import Level
from nms_onnx.emit.reading import Rows
from nms_onnx.ir.builder import INT32, Dim, Tensor, is_one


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
        g, starts = self.rows.mask.g, level_starts(self._levels, self._sizes)
        numbers = [
            _box_numbers(level, cells, start, starts[-1])
            for level, cells, start in zip(self._levels, self.levels, starts, strict=False)
        ]
        joined = g.concat(numbers, 0)
        places = g.arange(joined.apply("Shape")).cast(INT32)
        by_box = self.rows.mask.reshape(-1).cast(INT32).apply("ScatterElements", joined, places)
        return by_box.take(self.index)


def _box_numbers(level: Level, cells: MapCells, start: Dim, per_image: Dim) -> Tensor:
    """Image x N + box, for every anchor of each of `cells`. The level's boxes `start` there among an image's."""
    g, area = cells.mask.g, cells.size.height * cells.size.width
    cell_step, anchor_step = (1, area) if level.anchors_first else (level.anchors, 1)
    first = cells.index * cell_step
    if not is_one(cells.size.batch):
        first = first + cells.index // area * (per_image - area * cell_step)
    anchors = g.constant(np.arange(level.anchors)) * anchor_step + start
    return first + start if level.anchors == 1 else (first.unsqueeze(1) + anchors).reshape(-1)


Cells = MapCells | StackCells
