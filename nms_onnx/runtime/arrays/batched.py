"""Greedy NMS on arrays: by ONNX Runtime's operator where that is quickest, and else on the pairs that overlap.

A hundred boxes take the operator about as long as a few NumPy calls, so ordinary input meets as few of those as it can.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Literal

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from nms_onnx.core.errors import InputError
from nms_onnx.core.sessions import open_session
from nms_onnx.runtime.arrays.inputs import check_arrays, check_method, comparable
from nms_onnx.runtime.arrays.pairs import Neighbours
from nms_onnx.runtime.arrays.sparse import best_first, greedy_owners
from nms_onnx.spec.settings import parse_settings

# A run holds a [classes, boxes] matrix, so one that mixes classes takes at most this many boxes.
_MIXED_BOXES = 1024
_SMALL_CLASS_IDS = 4096
# The operator compares each box with all that it has kept. Past this many, finding the pairs is quicker.
_MOST_KEPT = 1025

_GRAPH = f"""
<ir_version: 8, opset_import: ["" : 17]>
batched_nms (float[1,N,4] boxes, float[1,C,N] scores, float[1] iou) => (int64[K,3] selected)
<int64[1] cap = {{{_MOST_KEPT}}}, float[1] floor = {{-3e38}}>
{{ selected = NonMaxSuppression(boxes, scores, cap, iou, floor) }}
"""


def batched_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    classes: ArrayLike | None = None,
    iou_threshold: float = 0.45,
    *,
    overlap: Literal["iou", "ios", "diou"] = "iou",
) -> np.ndarray:
    """Indices (int64) of the boxes that greedy NMS keeps, best score first; equal scores go to the lower index.

    `boxes` is [N,4] as x1, y1, x2, y2, or rotated [N,5] as cx, cy, w, h, radians, compared by ProbIoU. `scores` is [N].
    `classes` is [N], any integers; without it all boxes compete. A box is dropped if its `overlap` with a kept, better
    box of its class is greater than `iou_threshold`. There is no cap and no score threshold, but a NaN score or a box
    that is not finite is never kept. Threads may call this at once.

    >>> batched_nms([[0, 0, 10, 10], [1, 1, 11, 11], [1, 1, 11, 11]], [0.8, 0.9, 0.7], [0, 0, 1], 0.5).tolist()
    [1, 2]
    """
    boxes, scores, classes = check_arrays(boxes, scores, classes)
    boxes, iou = comparable(boxes), _threshold(iou_threshold)
    if overlap != "iou":
        overlap = parse_settings({"overlap": overlap}).overlap
        check_method("greedy", overlap, boxes)
    suits_operator = overlap == "iou" and boxes.dtype == np.float32 and boxes.shape[1] == 4
    # A sum of squares is finite only if every value is, and far above the graph's floor. It is the quickest such test.
    ordinary = suits_operator and scores.dtype == np.float32
    if ordinary and math.isfinite(np.vdot(boxes, boxes)) and math.isfinite(np.vdot(scores, scores)):
        return _suppress(boxes, scores, classes, iou)
    valid = np.flatnonzero(np.isfinite(boxes).all(axis=1) & ~np.isnan(scores))
    rows = valid[best_first(scores[valid])]
    if not suits_operator:
        return rows[_by_pairs(boxes.take(rows, 0), classes[rows], overlap, float(iou_threshold))]
    # Ranks order the boxes as the scores do, where float32 would merge close ones or the operator would drop -inf.
    return rows[_suppress(boxes.take(rows, 0), np.arange(len(rows), 0, -1, dtype=np.float32), classes[rows], iou)]


def _by_pairs(boxes: np.ndarray, classes: np.ndarray, overlap: str, threshold: float) -> np.ndarray:
    """The indices kept of finite boxes that come best first."""
    if not len(boxes):
        return np.empty(0, np.int64)
    owners = greedy_owners(Neighbours(boxes, classes, overlap, threshold), len(boxes))
    return np.flatnonzero(owners == np.arange(len(boxes)))


def _suppress(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, iou: np.ndarray) -> np.ndarray:
    if not len(scores):
        return np.empty(0, np.int64)
    class_count, rows = _renumber(classes)
    if class_count == 1:
        return _run(boxes, scores, rows, 1, iou).copy()  # already in order
    if len(scores) <= _MIXED_BOXES:
        kept = _run(boxes, scores, rows, class_count, iou)
    else:
        survivors = []
        for part in _parts(rows, class_count):
            own_rows = rows[part] - rows[part[0]]
            survivors.append(part[_run(boxes.take(part, 0), scores[part], own_rows, own_rows[-1] + 1, iou)])
        kept = np.concatenate(survivors)
    return kept[np.lexsort((kept, -scores[kept]))]


def _renumber(classes: np.ndarray) -> tuple[int, np.ndarray]:
    """How many classes occur, and each box's class [N] numbered from 0 with no gaps."""
    if not 0 <= classes.item(classes.view(np.uint64).argmax()) < _SMALL_CLASS_IDS:  # unsigned, a negative id is largest
        present, rows = np.unique(classes, return_inverse=True)
        return len(present), rows
    table = np.bincount(classes)
    present = table.nonzero()[0]
    table[present] = np.arange(len(present))
    return len(present), table[classes]


def _parts(rows: np.ndarray, class_count: int) -> Iterator[np.ndarray]:
    """Indices of whole classes, by class and then index: one class of any size, or several small ones."""
    order = rows.astype(np.min_scalar_type(class_count)).argsort(kind="stable")  # linear time up to 16 bits
    rows = rows[order]
    marks = rows[::_MIXED_BOXES]
    cuts = np.unique([*rows.searchsorted(marks, "left"), *rows.searchsorted(marks, "right"), len(rows)])
    return (order[start:stop] for start, stop in pairwise(cuts))


def _run(boxes: np.ndarray, scores: np.ndarray, rows: np.ndarray, class_count: int, iou: np.ndarray) -> np.ndarray:
    """The operator's choice, with a row of scores for each class in which the other classes' boxes are absent."""
    if class_count == 1:
        matrix = scores[None]
    else:
        matrix = np.empty((class_count, len(scores)), np.float32)
        matrix.fill(-np.inf)
        matrix[rows, np.arange(len(scores))] = scores
    feed = {"boxes": boxes[None], "scores": matrix[None], "iou": iou}
    kept = _session().run(["selected"], feed)[0][:, 2]  # rows of batch, class, box
    if len(kept) < _MOST_KEPT or class_count > 1:  # classes share a run only if they are too small to reach the cap
        return kept
    order = best_first(scores)
    return order[_by_pairs(boxes.take(order, 0), rows, "iou", iou.item())]


@cache
def _session() -> ort.InferenceSession:
    from onnx import parser

    return open_session(parser.parse_model(_GRAPH).SerializeToString(), threads=1)


def _threshold(value: float) -> np.ndarray:
    try:
        if 0 <= value <= 1:
            return np.array([float(value)], np.float32)
    except (TypeError, ValueError):
        pass
    raise InputError(f"iou_threshold cannot be {value!r}: a threshold is a number from 0 to 1, such as 0.45.")
