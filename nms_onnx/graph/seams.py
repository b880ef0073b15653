"""Where each tile lies, and what its edges do to the boxes found in it."""

from typing import NamedTuple

import numpy as np

from nms_onnx.graph.decode import move_points
from nms_onnx.graph.filter import Candidates
from nms_onnx.ir.builder import FLOAT, INT64, Builder, Tensor
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import IMAGE_INPUT
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import COVERED, CUT_PENALTY, tile_steps


class Tiling(NamedTuple):
    """int64 [2] each, as (x, y)."""

    frame: Tensor
    spare: Tensor  # by which the frame is larger than a tile
    counts: Tensor  # of tiles
    last: Tensor  # where the last tile starts

    @property
    def runs(self) -> Tensor:
        """A scalar: one for the whole frame, and one for each tile if there are several."""
        tiles = self.counts.take(0) * self.counts.take(1)
        return tiles + (tiles > 1).cast(INT64)

    def window(self, run: Tensor) -> Tensor:
        """int64 [4]: left, top, right and bottom of what the run with this number looks at."""
        is_tile, columns = (run > 0).cast(INT64), self.counts.slice(0, 1, 0)
        number = run - is_tile
        place = run.g.concat([number % columns, number // columns], 0)
        start = place * self.last // (self.counts - (self.counts > 1).cast(INT64))
        end = run.g.smaller(start + self.frame - self.spare * is_tile, self.frame)
        return run.g.concat([start, end], 0)


def emit_tiling(g: Builder, settings: Settings) -> Tiling:
    frame, steps = g.tensor(IMAGE_INPUT).apply("Shape").take([2, 1]), np.array(tile_steps(settings), np.int64)
    spare = frame - np.array(settings.tile, np.int64)
    spare = spare * (spare > 0).cast(INT64)
    moves = (spare + (steps - 1)) // steps
    last = spare
    if settings.trim_padding:  # the last column is then cut short, and costs less
        last = g.concat([(moves * steps).slice(0, 1, 0), spare.slice(1, 2, 0)], 0)
    return Tiling(frame, spare, moves + 1, last)


def moved(found: Candidates, window: Tensor, head: Head) -> Candidates:
    """A tile's detections in the frame's pixels."""
    g, corner = window.g, window.slice(0, 2, 0).cast(FLOAT)
    boxes = found.boxes + g.concat([corner, np.zeros(3, np.float32) if head.task.rotated else corner], 0)
    if found.extras is None or not head.task.has_keypoints:
        return found._replace(boxes=boxes)
    values = head.keypoints.values
    points = move_points(found.extras.reshape(0, -1, values), values, lambda xy: xy + corner)
    return found._replace(boxes=boxes, extras=points.reshape(0, -1))


def outlines(found: Candidates, rotated: bool, agnostic: bool) -> Tensor:
    """[n,6]: the upright bounds of each box, its score, and the class within which it competes."""
    assert found.classes is not None
    g, boxes = found.boxes.g, found.boxes
    if rotated:
        cos, sin = (boxes.slice(4, 5, 1).apply(name).apply("Abs") for name in ("Cos", "Sin"))
        half = (boxes.take([2, 3], 1) * cos + boxes.take([3, 2], 1) * sin) * 0.5
        boxes = g.concat([boxes.slice(0, 2, 1) - half, boxes.slice(0, 2, 1) + half], 1)
    return g.concat([boxes, found.scores, found.classes.cast(FLOAT) * (0.0 if agnostic else 1.0)], 1)


def scores_at_seams(own: Tensor, whole: Tensor, window: Tensor, frame: Tensor, reach: float) -> Tensor:
    """[n,1] scores for a tile's outlines `own`, given those of the `whole` frame. `reference.tiles` has the rule."""
    g, scores = own.g, own.slice(4, 5, 1)
    gaps = (own.slice(0, 4, 1) - window.cast(FLOAT)) * np.array([1, 1, -1, -1], np.float32)
    inner = ~window.equals(g.concat([[0, 0], frame], 0))
    cut = _any((gaps < reach) & inner)
    lowered = scores * CUT_PENALTY

    ours, theirs = [own.slice(i, i + 1, 1) for i in range(6)], [whole.take(i, 1) for i in range(6)]  # [n,1], [m]
    width, height = (
        (ours[i + 2].apply("Min", theirs[i + 2]) - ours[i].apply("Max", theirs[i])).apply("Relu") for i in (0, 1)
    )
    inside = width * height > (ours[2] - ours[0]) * (ours[3] - ours[1]) * COVERED
    covered = _any(inside & (theirs[4] > lowered) & theirs[5].equals(ours[5]))
    return g.where(cut, g.where(covered, 0.0, lowered), scores)


def _any(flags: Tensor) -> Tensor:
    return flags.cast(FLOAT).sum(1) > 0.0
