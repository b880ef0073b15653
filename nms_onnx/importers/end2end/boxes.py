"""Telling from their values what a model's four box columns mean."""

from typing import Literal

import numpy as np
from msgspec.structs import replace

from nms_onnx.reference.decode import decode
from nms_onnx.spec.head import Boxes, Field, Head, Output, Scores

# Boxes are corners if nearly all are ordered, since an untrained cell may cross its corners. Centres and sizes are
# ordered only where a box is larger than its distance from the origin, which is rare.
_ORDERED_SHARE = 0.95
_CORNER_CORRELATION = 0.8  # both corners move along with a box, so they correlate near 1. A size correlates near 0.
_LARGEST_FRACTION = 2  # fractions pass 1 a little at the picture's edge, while pixels reach tens
_OUTSIDE_SHARE = 0.02  # a true centre lies in the picture, but an edge cell's left or top side often does not
_KEYPOINT_CORRELATION = 0.3  # a keypoint follows its box loosely, and a mask coefficient not at all
_SHORTEST_LINE = 6  # cells, so that a quarter of a line is at least one of them
_AXIS_RATIO = 1.5  # along a line, one axis changes by this much more than the other. In shuffled boxes they are equal.


def box_form(values: np.ndarray, size: tuple[int, int], in_grid: bool) -> Boxes:
    """The coding, units and order of boxes [N,4] from an input of `size`.

    Only boxes that are listed cell by cell, `in_grid`, can show that y comes first.
    """
    values = values[np.isfinite(values).all(axis=1)].astype(np.float64)
    ordered = (values[:, 2:] >= values[:, :2]).all(axis=1)
    together = min(correlation(values[:, 0], values[:, 2]), correlation(values[:, 1], values[:, 3]))
    corners = ordered.mean() > _ORDERED_SHARE or together > _CORNER_CORRELATION
    form = Boxes(
        coding="corners" if corners else "centre",
        units="fractions" if np.median(np.abs(values).max(axis=1)) < _LARGEST_FRACTION else "pixels",
    )
    form = replace(form, order=(grid_order(values, form) if in_grid else None) or "xy")
    if not corners and _start_at_a_corner(in_pixels(values, form, size), size, in_grid):
        return replace(form, coding="top-left")
    return form


def _start_at_a_corner(boxes: np.ndarray, size: tuple[int, int], in_grid: bool) -> bool:
    """`boxes` were read as centres and sizes. True centres lie in the picture, and a grid's lie about its middle."""
    centres, far_corners = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:]
    outside = (centres <= 1e-3).any(axis=1).mean() > _OUTSIDE_SHARE
    as_read, moved = (np.abs(each.mean(axis=0) / size - 0.5).sum() for each in (centres, far_corners))
    return bool(outside and (not in_grid or 2 * moved < as_read))


def follow_boxes(points: np.ndarray, boxes: np.ndarray) -> bool:
    """Whether the first of `points` [N,2 or more] moves along with `boxes` [N,4], as a keypoint does."""
    return min(correlation(points[:, axis], boxes[:, axis]) for axis in (0, 1)) > _KEYPOINT_CORRELATION


def grid_order(values: np.ndarray, form: Boxes) -> Literal["xy", "yx"] | None:
    """A grid is listed line by line, so over part of a line x changes far more than y. None for boxes in no grid."""
    places = np.nan_to_num(values[:, :2] + values[:, 2:] if form.coding == "corners" else values[:, :2]).astype(float)
    line = int(len(places) ** 0.5)
    if line < _SHORTEST_LINE or not np.ptp(places, axis=0).all():
        return None
    changes = [np.median(np.abs(places[lag:] - places[:-lag]), axis=0) for lag in (line // 4, line // 3, line // 2)]
    # A narrow picture misleads the plain change, and a wide one the change as a share of the side.
    first, second = np.array([np.sum(changes, axis=0), np.sum(changes, axis=0) / places.std(axis=0)]).T
    return "xy" if (first > _AXIS_RATIO * second).all() else "yx" if (second > _AXIS_RATIO * first).all() else None


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 2 and np.ptp(a) > 0 and np.ptp(b) > 0 else 0.0


def in_pixels(values: np.ndarray, form: Boxes, size: tuple[int, int]) -> np.ndarray:
    """[N,4] corners from [N,4] values of that form or, with an angle after them, [N,5] rotated boxes."""
    fields: tuple[Field, ...] = ("classes", "box", "angle") if values.shape[1] == 5 else ("classes", "box")
    head = Head((Output(fields, names=("rows",)),), form, scores=Scores(classes=1))
    return decode(head, {"rows": np.hstack([np.ones_like(values[:, :1]), values])}, size).boxes
