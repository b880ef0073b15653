"""Which blocks of a fixed camera's frame changed, and the windows that cover them. See `reference.fixed_camera`."""

from typing import NamedTuple

import numpy as np

from nms_onnx.emit.frames import Crop, Pair, convert_colours, read_crop
from nms_onnx.emit.image import Placement
from nms_onnx.emit.resampling import Side, resample_by_rows
from nms_onnx.ir.builder import BOOL, END, FLOAT, INT64, Builder, Tensor
from nms_onnx.spec import fixed_camera as spec
from nms_onnx.spec.record import IMAGE_INPUT
from nms_onnx.spec.settings import Settings

_BANDS = 4  # fewer than for the network's input, since fewer rows are read


class Grid(NamedTuple):
    """Where the blocks lie in the network's input for the whole frame. Pairs are float [2], as (x, y)."""

    size: Tensor  # of that input
    margin: Tensor
    origin: Tensor  # of what the network is shown, in the frame's pixels
    scale: Tensor  # the network's pixels for each of those
    lefts: Tensor  # [w]
    rights: Tensor
    tops: Tensor  # [h]
    bottoms: Tensor
    moved: Tensor  # [h,w]: 1 for each block that changed

    def inside(self, g: Builder) -> "Grid":
        """The same for a subgraph, since an operation joins the graph of its first operand."""
        return Grid(*(g.tensor(each.name) for each in self))

    def to_network(self, bounds: Tensor) -> Tensor:
        """Corners [n,4] in the frame's pixels, moved to the network's."""
        return ((bounds.reshape(-1, 2, 2) - self.origin) * self.scale + self.margin).reshape(-1, 4)

    def cover(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """The columns [n,w] and rows [n,h] of blocks, as 0 and 1, that boxes in the frame's pixels touch."""
        left, top, right, bottom = (self.to_network(bounds).take([side], 1) for side in range(4))
        across = _overlap(left, right, self.lefts, self.rights, spec.REACH)
        return across, _overlap(top, bottom, self.tops, self.bottoms, spec.REACH)

    def touches_change(self, across: Tensor, down: Tensor) -> Tensor:
        """bool [n,1], for what `cover` gave."""
        return ((down @ self.moved) * across).sum(1) > 0.0


def _overlap(lows: Tensor, highs: Tensor, starts: Tensor, stops: Tensor, reach: float) -> Tensor:
    """[n,m]: 1 where the spans from `lows` to `highs` [n,1] come nearer than `reach` to those given as [m]."""
    return ((lows - reach < stops) & (highs + reach > starts)).cast(FLOAT)


def emit_grid(placement: Placement, moved: Tensor) -> Grid:
    g, edges = moved.g, []
    source, resized, margin, size = (g.vector(*pair).cast(FLOAT) for pair in placement[:4])
    origin = g.vector(*(placement.crop.origin if placement.crop else (0, 0))).cast(FLOAT)
    for axis, count in enumerate((moved.dim(1), moved.dim(0))):
        pixels = (g.arange(count + 1) * placement.resized[axis] // count + placement.margin[axis]).cast(FLOAT)
        edges += [pixels.slice(0, -1, 0), pixels.slice(1, END, 0)]
    return Grid(size, margin, origin, resized / source, edges[0], edges[1], edges[2], edges[3], moved)


def emit_blocks(g: Builder, settings: Settings, crop: Crop, size: Pair) -> Tensor:
    """Float [3,h,w]: the mean red, green and blue of each block, from a few samples. `size` is (w, h)."""
    image, (width, height) = g.tensor(IMAGE_INPUT), size
    if settings.takes_plain_frames:
        across, down = (Side(*pair, spec.BLOCK_SAMPLES) for pair in zip(crop.size, size, strict=True))
        planes = resample_by_rows(image, 1, len(settings.frame_format), across, down, _BANDS)
    else:
        planes = read_crop(image, settings, 1, crop, size, samples=spec.BLOCK_SAMPLES)
    return g.named(convert_colours(planes, settings, "rgb", size).reshape(3, height, width), spec.BLOCKS)


def find_moved(blocks: Tensor, seen: Tensor) -> Tensor:
    """[h,w]: 1 for each block whose colour is not the one `seen`. NaN counts as another colour."""
    return (~((blocks - seen).apply("Abs") < spec.CHANGE)).cast(FLOAT).max(0, keep=False)


def merge_windows(grid: Grid, wanted: Tensor, cell: int) -> tuple[Tensor, Tensor]:
    """int64 [1+n,4]: the whole frame, then separate rectangles of cells around the blocks `wanted` and their margin.

    Also [1]: what those rectangles cost, as a share of the whole frame.
    """
    g, side = wanted.g, float(cell)
    lefts, tops = (g.op("Range", 0.0, grid.size.take(axis), side) for axis in (0, 1))
    across, down = (
        _overlap(own.unsqueeze(1), own.unsqueeze(1) + side, starts, stops, float(spec.MARGIN))
        for own, starts, stops in ((lefts, grid.lefts, grid.rights), (tops, grid.tops, grid.bottoms))
    )
    cells = _fill((down @ wanted @ across.transpose(1, 0)).apply("Min", 1.0), lefts, tops, side)
    above, before = cells.pad([1, 0], [0, 0]).slice(0, -1, 0), cells.pad([0, 1], [0, 0]).slice(0, -1, 1)
    corners = (cells - above - before).apply("Relu").reshape(-1).pad([1], [0], 1.0).nonzero()
    places = corners - (corners > 0).cast(INT64)
    column, row = places % cells.dim(1), places // cells.dim(1)

    def span(axis: int, place: Tensor, starts: Tensor, lines: Tensor) -> tuple[Tensor, Tensor]:
        """Each rectangle starts at its corner, and ends at the first cell after it that is not wanted."""
        start = starts.take(place).unsqueeze(1)
        stops = g.where((lines < 0.5) & (start < starts), starts, grid.size.take([axis]))
        return start, stops.reduce("ReduceMin", 1)

    left, right = span(0, column, lefts, cells.take(row))
    top, bottom = span(1, row, tops, cells.transpose(1, 0).take(column))
    whole = g.concat([np.zeros(2, np.float32), grid.size], 0)
    windows = g.where((corners > 0).unsqueeze(1), g.concat([left, top, right, bottom], 1), whole).cast(INT64)
    cost = cells.reshape(-1).sum(0) + ((corners.dim(0) - 1) * spec.WINDOW_COST).cast(FLOAT)
    return windows, (cost - 0.5) / cells.apply("Size").cast(FLOAT)  # less a half, so that no rounding breaks a tie


def _fill(cells: Tensor, lefts: Tensor, tops: Tensor, side: float) -> Tensor:
    """Add each cell that has a neighbour in its row and one in its column, until only rectangles are left."""
    g, body = cells.g, cells.g.subgraph()
    inputs = {body.fresh_name("step"): INT64, body.fresh_name("go_on"): BOOL, body.fresh_name("cells"): FLOAT}
    so_far = body.tensor(list(inputs)[2])
    across, down = (((own.unsqueeze(1) - own).apply("Abs") < 1.5 * side).cast(FLOAT) for own in (lefts, tops))
    grown = (body.op("MatMul", down, so_far) * (so_far @ across)).apply("Min", 1.0)
    goes_on = (grown - so_far).reshape(-1).sum(0, keep=False) > 0.0
    graph = body.as_loop_body(inputs, [(goes_on, BOOL), (grown, FLOAT)])
    return g.op("Loop", cells.apply("Size"), True, cells, body=graph)
