"""Class-wise NMS on arrays, run by ONNX Runtime's operator.

A hundred boxes take the operator about as long as a few NumPy calls, so ordinary input meets as few of those as it can.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.base.sessions import open_session

# A run holds a [classes, boxes] matrix, so one that mixes classes takes at most this many boxes.
_MIXED_BOXES = 1024
_SMALL_CLASS_IDS = 4096

_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
batched_nms (float[1,N,4] boxes, float[1,C,N] scores, float[1] iou) => (int64[K,3] selected)
<int64[1] no_cap = {2147483647}, float[1] floor = {-3e38}>
{ selected = NonMaxSuppression(boxes, scores, no_cap, iou, floor) }
"""


def batched_nms(boxes: ArrayLike, scores: ArrayLike, classes: ArrayLike, iou_threshold: float) -> np.ndarray:
    """Indices (int64) of the boxes that greedy NMS keeps, best score first; equal scores go to the lower index.

    `boxes` is [N,4] as x1, y1, x2, y2, compared in float32; `scores` is [N]; `classes` is [N], any integers.
    A box is dropped if its IoU with a kept, better box of its class is greater than `iou_threshold`. There is no cap
    and no score threshold, but a NaN score or a box that is not finite is never kept. Threads may call this at once.

    >>> batched_nms([[0, 0, 10, 10], [1, 1, 11, 11], [1, 1, 11, 11]], [0.8, 0.9, 0.7], [0, 0, 1], 0.5).tolist()
    [1, 2]
    """
    boxes, scores, classes = _arrays(boxes, scores, classes)
    iou = _threshold(iou_threshold)
    # A sum of squares is finite only if every value is, and far above the graph's floor. It is the quickest such test.
    if scores.dtype == np.float32 and math.isfinite(np.vdot(boxes, boxes)) and math.isfinite(np.vdot(scores, scores)):
        return _suppress(boxes, scores, classes, iou)
    valid = np.flatnonzero(np.isfinite(boxes).all(axis=1) & ~np.isnan(scores))
    # Ranks order the boxes as the scores do, where float32 would merge close ones or the operator would drop -inf.
    ranks = np.unique(scores[valid], return_inverse=True)[1].astype(np.float32)
    return valid[_suppress(boxes[valid], ranks, classes[valid], iou)]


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
    return _session().run(["selected"], feed)[0][:, 2]  # rows of batch, class, box


@cache
def _session() -> ort.InferenceSession:
    from onnx import parser

    return open_session(parser.parse_model(_GRAPH).SerializeToString(), threads=1)


def _arrays(boxes: ArrayLike, scores: ArrayLike, classes: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes as float32 [N,4], scores [N] in their own type, and classes as int64 [N]."""
    boxes, scores, classes = _numbers("boxes", boxes), _numbers("scores", scores), _numbers("classes", classes)
    if boxes.shape == (0,):
        boxes = boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or not scores.shape == classes.shape == (len(boxes),):
        raise InputError(
            f"expected boxes [N,4], scores [N] and classes [N], not {list(boxes.shape)}, {list(scores.shape)} and"
            f" {list(classes.shape)}. Pass one image's boxes, with one score and one class for each."
        )
    limits.enforce("the number of boxes", len(boxes), limits.MAX_BOXES)
    if boxes.dtype != np.float32:
        with np.errstate(over="ignore"):  # such a box is not finite, and is dropped
            boxes = boxes.astype(np.float32)
    if classes.dtype.kind == "f" and not ((classes == classes.round()) & (abs(classes) < np.float64(2**63))).all():
        raise InputError("classes must be whole numbers. Check the order: boxes, scores, classes.")
    return boxes, scores, classes.astype(np.int64, copy=False)


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype.name}.")
    return array


def _threshold(value: float) -> np.ndarray:
    try:
        if 0 <= value <= 1:
            return np.array([float(value)], np.float32)
    except (TypeError, ValueError):
        pass
    raise InputError(f"iou_threshold cannot be {value!r}: a threshold is a number from 0 to 1, such as 0.45.")
