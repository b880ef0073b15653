"""Telling from their values what a model's four box columns mean."""

import numpy as np

from nms_onnx.reference.decode import decode
from nms_onnx.spec.head import Boxes, Field, Head, Output, Scores


def box_form(values: np.ndarray, in_grid: bool) -> Boxes:
    """`values` is [N,4]. Only boxes that come `in_grid` order can show that y is first."""
    values = values[np.isfinite(values).all(axis=1)].astype(np.float64)
    ordered = (values[:, 2:] >= values[:, :2]).all(axis=1)
    # Both corners move along with a box, while its size does not.
    together = min(_correlation(values[:, 0], values[:, 2]), _correlation(values[:, 1], values[:, 3]))
    corners = ordered.mean() > 0.95 or together > 0.8
    return Boxes(
        coding="corners" if corners else "centre",
        order="yx" if in_grid and _y_comes_first(values) else "xy",
        units="fractions" if np.median(np.abs(values).max(axis=1)) < 2 else "pixels",
    )


def follow_boxes(points: np.ndarray, boxes: np.ndarray) -> bool:
    """Whether the first of `points` [N,2 or more] moves along with `boxes` [N,4], as a keypoint does."""
    return min(_correlation(points[:, axis], boxes[:, axis]) for axis in (0, 1)) > 0.3


def _y_comes_first(values: np.ndarray) -> bool:
    """A grid is listed line by line, so over its first lines y rises with the row's number and x does not."""
    start = values[: len(values) // 4]
    first, second = (_correlation(start[:, axis] + start[:, axis + 2], np.arange(len(start))) for axis in (0, 1))
    return len(start) >= 16 and first > 0.6 and first > second + 0.3


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 2 and np.ptp(a) > 0 and np.ptp(b) > 0 else 0.0


def in_pixels(values: np.ndarray, form: Boxes, size: tuple[int, int]) -> np.ndarray:
    """[N,4] corners from [N,4] values of that form or, with an angle after them, [N,5] rotated boxes."""
    fields: tuple[Field, ...] = ("classes", "box", "angle") if values.shape[1] == 5 else ("classes", "box")
    head = Head((Output(fields, names=("rows",)),), form, scores=Scores(classes=1))
    return decode(head, {"rows": np.hstack([np.ones_like(values[:, :1]), values])}, size).boxes
