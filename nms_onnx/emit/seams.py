"""Where each tile lies, and what its edges do to the boxes found in it. `reference.tiles` explains the rules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nms_onnx.emit.decode import move_points
from nms_onnx.emit.filter import Candidates
from nms_onnx.emit.image import rotate_extent
from nms_onnx.ir.builder import BOOL, FLOAT, INT64, Tensor
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import CUT_BONUS, CUT_PENALTY, INSET, MOSTLY_SHOWN, SAME_OBJECT, SURER, tile_steps

_BLOCK = 64  # boxes that are compared with their neighbours at a time, so that memory is linear in the boxes
_FAR = 1e9  # pixels
INWARDS = np.array([1, 1, -1, -1], np.float32)  # from a box's left, top, right and bottom


class _Columns(NamedTuple):
    """What comparing two boxes takes. Each tensor has one value for each box."""

    score: Tensor
    label: Tensor
    row: Tensor
    view: Tensor
    cut: Tensor
    window: Sequence[Tensor]
    bounds: Sequence[Tensor]
    box: Sequence[Tensor]  # empty unless rotated


def emit_windows(frame: Tensor, settings: Settings) -> Tensor:
    """int64 [views,4]: left, top, right and bottom of a `frame` (width, height), and of its tiles if it has several."""
    g, steps = frame.g, np.array(tile_steps(settings), np.int64)
    spare = frame - np.array(settings.tile, np.int64)
    spare = spare * (spare > 0).cast(INT64)
    moves = (spare + (steps - 1)) // steps
    last = spare  # where the last tile starts
    if settings.trim_padding:  # the last column is then cut short, and costs less
        last = g.concat([(moves * steps).slice(0, 1, 0), spare.slice(1, 2, 0)], 0)
    columns, rows = (moves + 1).slice(0, 1, 0), (moves + 1).slice(1, 2, 0)
    view = g.arange(columns * rows + (columns * rows > 1).cast(INT64)).unsqueeze(1)
    is_tile = (view > 0).cast(INT64)
    place = g.concat([(view - is_tile) % columns, (view - is_tile) // columns], 1)
    start = place * last // (moves + (moves < 1).cast(INT64))
    return g.concat([start, g.smaller(start + frame - spare * is_tile, frame)], 1)


def move_to_frame(found: Candidates, window: Tensor, head: Head) -> Candidates:
    """A tile's detections in the frame's pixels."""
    g, corner = window.g, window.slice(0, 2, 0).cast(FLOAT)
    boxes = found.boxes + g.concat([corner, np.zeros(3, np.float32) if head.task.rotated else corner], 0)
    if found.extras is None or not head.task.has_keypoints:
        return found._replace(boxes=boxes)
    values = head.keypoints.values
    points = move_points(found.extras.reshape(0, -1, values), values, lambda xy: xy + corner)
    return found._replace(boxes=boxes, extras=points.reshape(0, -1))


def seam_scores(found: Candidates, view: Tensor, windows: Tensor, reach: float, rotated: bool) -> tuple[Tensor, Tensor]:
    """The new scores [n,1] of what one `view` found, and [n,2]: that view's number, and whether each box is cut."""
    g, bounds, edges = view.g, upright_bounds(found.boxes, rotated), windows.cast(FLOAT)
    inner_edges = g.where(windows.equals(windows.take(0)), -_FAR, edges * INWARDS)
    clearance = ((bounds * INWARDS).unsqueeze(1) - inner_edges).reduce("ReduceMin", 2, keep=False)  # [n,views]
    cut = clearance.take(view.reshape(1), 1) < reach
    numbers = g.arange(windows.dim(0))
    is_other_tile = ((numbers > 0) & ~numbers.equals(view)).cast(FLOAT)
    sides = [bounds.take([i], 1) for i in range(4)]
    shown = (intersection(sides, [edges.take(i, 1) for i in range(4)]) * is_other_tile).max(1)
    factor = (1.0 - shown / intersection(sides, sides).apply("Max", 1.0)) * CUT_BONUS + CUT_PENALTY
    factor = g.where((clearance * is_other_tile).max(1) > 2 * reach, 0.0, factor)
    origins = g.concat([found.scores * 0.0 + view.cast(FLOAT), cut.cast(FLOAT)], 1)
    return g.where(cut, found.scores * factor, found.scores), origins


def view_scores(pool: Candidates, origins: Tensor, windows: Tensor, rotated: bool, agnostic: bool) -> Tensor:
    """The new scores [n,1] of all the views' boxes. `origins` are those that `seam_scores` gave."""
    assert pool.classes is not None
    g, count, bounds = windows.g, origins.dim(0), upright_bounds(pool.boxes, rotated)
    labels, rows = pool.classes.cast(FLOAT) * (0.0 if agnostic else 1.0), g.arange(count).cast(FLOAT).unsqueeze(1)
    shown = windows.cast(FLOAT).take(origins.take(0, 1).cast(INT64))
    table = g.concat([pool.scores, labels, rows, origins, shown, bounds, *[pool.boxes] * rotated], 1)
    facing = bounds.take([2, 3, 0, 1], 1) * INWARDS

    body = g.subgraph()
    inputs = {body.fresh_name("block"): INT64, body.fresh_name("go_on"): BOOL, body.fresh_name("so_far"): FLOAT}
    block, go_on, so_far = map(body.tensor, inputs)
    start = block.reshape(1) * _BLOCK
    own = body.tensor(table.name).slice(start, start + _BLOCK, 0)
    # A view's boxes follow each other, so a block has few neighbours. The blank first row keeps them from being none.
    hull = (own.slice(9, 13, 1) * INWARDS).reduce("ReduceMin", 0)
    is_near = ((hull - facing).max(1) < 0.0) | (rows < 1.0)
    near = body.tensor(table.name).take(is_near.reshape(-1).nonzero())
    numbers = range(13 + 5 * rotated)
    ours, theirs = _columns([own.take([i], 1) for i in numbers]), _columns([near.take(i, 1) for i in numbers])
    scores = ours.score * (1.0 - _best_rival(ours, theirs))
    graph = body.as_loop_body(inputs, [(go_on.apply("Identity"), BOOL), (body.concat([so_far, scores], 0), FLOAT)])
    blocks = ((count + (_BLOCK - 1)) // _BLOCK).squeeze(0)
    return g.op("Loop", blocks, True, np.zeros((1, 1), np.float32), body=graph).slice(1, count + 1, 0)


def _columns(values: Sequence[Tensor]) -> _Columns:
    score, label, row, view, cut, *rest = values
    return _Columns(score, label, row, view, cut, rest[:4], rest[4:8], rest[8:])


def _best_rival(ours: _Columns, theirs: _Columns) -> Tensor:
    """[n,1]: the best score that overrules each of `ours`, whose tensors are [n,1], among `theirs`, which are [m]."""
    both = intersection(ours.bounds, theirs.bounds)
    our_area, their_area = intersection(ours.bounds, theirs.window), intersection(theirs.bounds, ours.window)
    is_better = (theirs.score > ours.score) | (theirs.score.equals(ours.score) & (theirs.row < ours.row))
    rivals = is_better & (both > (our_area + their_area - both) * SAME_OBJECT)
    if ours.box:
        a, b = ours.bounds, theirs.bounds
        x, y = ((a[i].apply("Max", b[i]) + a[i + 2].apply("Min", b[i + 2])) * 0.5 for i in (0, 1))
        rivals = rivals & _holds(ours.box, x, y) & _holds(theirs.box, x, y)
    they_see_piece = our_area < intersection(ours.bounds, ours.bounds) * MOSTLY_SHOWN
    is_piece = (ours.cut > 0.0) | (their_area < intersection(theirs.bounds, theirs.bounds) * MOSTLY_SHOWN)
    same_view, same_class = ours.view.equals(theirs.view), ours.label.equals(theirs.label)

    def best(flags: Tensor) -> Tensor:
        return ((rivals & flags).cast(FLOAT) * theirs.score).max(1)

    is_second = best(same_view & ~same_class) > best(same_view & same_class)
    is_surer = (theirs.score > ours.score * SURER) & ~is_second
    duplicates = same_class & (is_piece | (theirs.cut > 0.0) | they_see_piece)
    relabels = ~(same_class | they_see_piece) & (is_piece | is_surer)
    return best((duplicates | relabels) & ~same_view)


def upright_bounds(boxes: Tensor, rotated: bool) -> Tensor:
    """Corners [n,4] of the upright boxes around `boxes`."""
    if not rotated:
        return boxes
    centres, angles = boxes.slice(0, 2, 1), boxes.slice(4, 5, 1)
    half = rotate_extent(boxes.slice(2, 4, 1), angles.apply("Cos"), angles.apply("Sin")) * 0.5
    return boxes.g.concat([centres - half, centres + half], 1)


def intersection(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """The area that upright boxes have in common, given each one's left, top, right and bottom."""
    width, height = ((a[i + 2].apply("Min", b[i + 2]) - a[i].apply("Max", b[i])).apply("Relu") for i in (0, 1))
    return width * height


def _holds(box: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Whether rotated boxes hold the points clear of their borders."""
    centre_x, centre_y, width, height, angle = box
    dx, dy, cos, sin = x - centre_x, y - centre_y, angle.apply("Cos"), angle.apply("Sin")
    border = width.apply("Min", height) * INSET
    along, across = (dx * cos + dy * sin).apply("Abs"), (dy * cos - dx * sin).apply("Abs")
    return (along < width * 0.5 - border) & (across < height * 0.5 - border)
