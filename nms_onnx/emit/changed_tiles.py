"""`--tile` with `--fixed-camera`: only the views that changed are run, and the others' detections come from the state.

The state's table is the pool of all the views' detections before they are merged. Its first column is the view.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nms_onnx.emit.changes import emit_blocks, find_moved
from nms_onnx.emit.filter import Thresholds
from nms_onnx.emit.frames import Crop, locate_crop
from nms_onnx.emit.state import State, StateLayout, make_key
from nms_onnx.ir.builder import FLOAT, INT64, Tensor
from nms_onnx.spec.fixed_camera import MOST_TILED_BLOCKS, POOL_ROOM, tiled_block_sides
from nms_onnx.spec.record import Record


class ChangedTiles(NamedTuple):
    layout: StateLayout
    key: Tensor
    state: State
    blocks: Tensor  # for the next state
    is_run: Tensor  # bool [views]

    @property
    def numbers(self) -> Tensor:
        """int64 [1+n]: -1, so that it is never empty, and then the views to run."""
        return self.is_run.cast(FLOAT).pad([1], [0], 1.0).nonzero() - 1


def find_changed_tiles(windows: Tensor, thresholds: Thresholds, record: Record, width: int) -> ChangedTiles:
    """`windows` are the views, int64 [views,4] in the frame's pixels, and `width` is that of a row of the pool."""
    g, settings = windows.g, record.settings
    assert record.input
    crop = locate_crop(g, replace(settings, frame=None) if settings.takes_plain_frames else settings)
    sides = zip(crop.size, tiled_block_sides(settings, record.input), strict=True)
    columns, rows = (g.smaller((length + (side - 1)) // side, MOST_TILED_BLOCKS) for length, side in sides)
    blocks, key = emit_blocks(g, settings, crop, (columns, rows)), make_key(g, crop, thresholds)
    layout = StateLayout(MOST_TILED_BLOCKS**2, POOL_ROOM * settings.max_det, width)
    state = layout.read(key, blocks, settings.refresh)
    moved = find_moved(blocks, state.blocks)
    across, down = (_overlaps(windows, crop, axis, blocks.dim(2 - axis)) for axis in (0, 1))
    is_run = (((down @ moved) * across).sum(1, keep=False) > 0.0) | state.is_due
    return ChangedTiles(layout, key, state, g.where((moved > 0.0) | state.is_due, blocks, state.blocks), is_run)


def _overlaps(windows: Tensor, crop: Crop, axis: int, count: Tensor) -> Tensor:
    """[views,count]: 1 for each of the blocks along an axis of which a view shows any part."""
    low, high = ((windows.take([side], 1) - crop.origin[axis]) * count for side in (axis, axis + 2))
    starts = windows.g.arange(count) * crop.size[axis]
    return ((low < starts + crop.size[axis]) & (starts < high)).cast(FLOAT)


def add_kept_rows(tiles: ChangedTiles, found: Sequence[Tensor]) -> Tensor:
    """The whole pool as one float table, in the order of the views. It also writes the next state.

    `found` holds the pool's columns for the views that ran, after a blank row.
    """
    g, old = tiles.key.g, tiles.state.table
    new = g.concat([part.cast(FLOAT) for part in found], 1)
    table, last_view = g.concat([new, old], 0), (tiles.is_run.dim(0) - 1).cast(FLOAT)
    views, rows = table.take(0, 1).apply("Relu").apply("Min", last_view).cast(INT64), g.arange(table.dim(0))
    is_kept = (rows < new.dim(0)) | ((rows > new.dim(0)) & ~tiles.is_run.take(views))
    ranks = g.where(is_kept, views * table.dim(0) + rows, 2**31 - 1).cast(FLOAT) * -1.0
    table = table.take(g.op_outputs("TopK", 2, ranks, is_kept.cast(INT64).sum(0), axis=0)[1])
    age = g.where(tiles.state.is_due, 0.0, tiles.state.age + 1.0)
    tiles.layout.write(tiles.key, age, tiles.blocks, table)
    return table
