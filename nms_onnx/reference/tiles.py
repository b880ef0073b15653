"""Where a frame's tiles lie, and how their detections become the candidates of the whole frame.

The network looks at several views of a frame: the whole of it, which is view 0, and each tile.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.limits import MAX_TILES
from nms_onnx.reference.frames import locate_region
from nms_onnx.reference.layouts import Final
from nms_onnx.reference.overlap import in_own_axes, rotate_extent
from nms_onnx.spec.frames import WHOLE_FRAME
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import CUT_BONUS, CUT_PENALTY, INSET, MOSTLY_SHOWN, SAME_OBJECT, SURER, tile_steps


class Window(NamedTuple):
    """A part of a frame, in whole pixels."""

    left: int
    top: int
    right: int
    bottom: int


def windows(frame: tuple[int, int], settings: Settings) -> list[Window]:
    """The whole frame and then, if it is larger than a tile, its tiles row by row.

    They are spread evenly. But where padding is trimmed a narrow tile costs less, so the last column is cut short.
    """
    assert settings.tile
    columns, rows = map(_spans, frame, settings.tile, tile_steps(settings))
    if settings.trim_padding:
        lefts = [number * tile_steps(settings)[0] for number in range(len(columns))]
        columns = [(left, min(left + settings.tile[0], frame[0])) for left in lefts]
    count = len(columns) * len(rows)
    if count > MAX_TILES:
        raise InputError(
            f"a frame of {frame[0]}x{frame[1]} needs {count:,} tiles, past the limit of {MAX_TILES:,}. "
            + Message("Use a larger {--tile} or a smaller {--tile-overlap}.")
        )
    tiles = [Window(left, top, right, bottom) for top, bottom in rows for left, right in columns]
    return [Window(0, 0, *frame), *tiles] if count > 1 else tiles


def region_windows(frame: tuple[int, int], settings: Settings, region: tuple[float, ...] | None) -> list[Window]:
    """The same for a region of the frame, in the frame's pixels."""
    part = locate_region(frame, region or WHOLE_FRAME)
    x, y = part.origin
    return [
        Window(left + x, top + y, right + x, bottom + y) for left, top, right, bottom in windows(part.size, settings)
    ]


def _spans(length: int, tile: int, step: int) -> list[tuple[int, int]]:
    if length <= tile:
        return [(0, length)]
    steps = ceil((length - tile) / step)
    starts = [number * (length - tile) // steps for number in range(steps + 1)]
    return [(start, start + tile) for start in starts]


def pool_views(found: Sequence[Final], parts: Sequence[Window]) -> tuple[Final, np.ndarray]:
    """The detections `found` in each of `parts`, one after another and in the frame's pixels, and the part of each."""
    views = np.repeat(np.arange(len(parts)), [len(each.scores) for each in found])
    boxes, scores, classes = (np.concatenate([each[field] for each in found]) for field in range(3))
    corners = np.array(parts, np.float32)[views, :2]
    boxes = boxes + (np.pad(corners, [(0, 0), (0, 3)]) if boxes.shape[1] == 5 else np.tile(corners, 2))
    points = [each.extras for each in found if each.extras is not None]
    keypoints = np.concatenate(points) if points else None
    if keypoints is not None:
        keypoints[..., :2] += corners[:, None]
    vectors = [each.class_scores for each in found if each.class_scores is not None]
    return Final(boxes, scores, classes, keypoints, np.concatenate(vectors) if vectors else None), views


def seam_scores(pool: Final, views: np.ndarray, parts: Sequence[Window], reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The scores after allowing for the tiles' edges, and whether each box is cut.

    A box is cut if it comes within `reach` of an edge of its tile that lies inside the frame. It is dropped if it lies
    well inside another tile, which shows all of it and more. Otherwise its score is lowered, and the less so the more
    of it only its own tile shows, so that an object's largest piece tends to come first.
    """
    scores, cut, edges = pool.scores.copy(), np.zeros(len(views), bool), np.array(parts, np.float32)
    for row, (box, view) in enumerate(zip(upright_bounds(pool.boxes), views, strict=True)):
        gaps = np.hstack([box[:2] - edges[:, :2], edges[:, 2:] - box[2:]])
        clearance = np.where(edges == edges[0], np.inf, gaps).min(axis=1)
        if clearance[view] < np.float32(reach):
            shown = _intersection(box, np.delete(edges, [0, view], axis=0)).max() / max(_intersection(box, box), 1)
            is_inside_another = clearance[1:].max() > np.float32(2 * reach)
            scores[row] *= 0 if is_inside_another else CUT_PENALTY + CUT_BONUS * (1 - shown)
            cut[row] = True
    return scores, cut


def view_scores(pool: Final, views: np.ndarray, parts: Sequence[Window], cut: np.ndarray, agnostic: bool) -> np.ndarray:
    """The scores after comparing each box with the better ones that other views have of the same object.

    A box that such a rival overrules keeps (1 - the rival's score) of its own, which leaves at most 0.25. Whole boxes
    of one class are left to NMS. Only better boxes matter, so raising the threshold just cuts off the result's tail.
    """
    bounds, shown, scores = upright_bounds(pool.boxes), np.array(parts, np.float32)[views], pool.scores
    areas, result = _intersection(bounds, bounds), scores.copy()
    for row, (box, score) in enumerate(zip(bounds, scores, strict=True)):
        both, ours, theirs = _intersection(box, bounds), _intersection(box, shown), _intersection(bounds, shown[row])
        is_better = (scores > score) | ((scores == score) & (np.arange(len(scores)) < row))
        rivals = is_better & (both > (ours + theirs - both) * SAME_OBJECT)
        if pool.boxes.shape[1] == 5:  # the bounds of slanting neighbours overlap, though the boxes do not
            middles = (np.maximum(box[:2], bounds[:, :2]) + np.minimum(box[2:], bounds[:, 2:])) / 2
            rivals &= _holds(pool.boxes[row], middles) & _holds(pool.boxes, middles)
        we_see_piece, they_see_piece = theirs < areas * MOSTLY_SHOWN, ours < areas[row] * MOSTLY_SHOWN
        elsewhere, same_class = views != views[row], agnostic | (pool.classes == pool.classes[row])
        is_piece = cut[row] | we_see_piece

        duplicates = rivals & same_class & (is_piece | cut | they_see_piece)
        relabels = rivals & ~same_class & ~they_see_piece
        # A view that itself ranks another class first in this place sees two objects, such as a rider and a bicycle.
        own = scores * (rivals & ~elsewhere)
        is_second = own[~same_class].max(initial=0) > own[same_class].max()
        relabels &= is_piece | ((scores > score * SURER) & ~is_second)
        result[row] *= 1 - scores[(duplicates | relabels) & elsewhere].max(initial=0)
    return result


def upright_bounds(boxes: np.ndarray) -> np.ndarray:
    """Corners [N,4] of the upright boxes around `boxes`."""
    if boxes.shape[1] == 4:
        return boxes
    half = rotate_extent(boxes[:, 2:4], boxes[:, 4:]) / 2
    return np.hstack([boxes[:, :2] - half, boxes[:, :2] + half])


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that upright boxes have in common. The arguments broadcast."""
    return np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0).prod(axis=-1)


def _holds(boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Whether rotated boxes hold `points` [N,2] clear of their borders."""
    sides = boxes[..., 2:4]
    room = sides / 2 - sides.min(axis=-1, keepdims=True) * INSET
    return (np.abs(in_own_axes(points - boxes[..., :2], boxes[..., 4:])) < room).all(axis=-1)
