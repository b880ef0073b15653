"""Checking the arrays that a caller gives, and choosing the precision in which to compare the boxes."""

import numpy as np
from numpy.typing import ArrayLike

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError
from nms_onnx.spec.methods import refusal

_HARMLESS_ROUNDING = 1e-5  # as a share of a box's side


def check_arrays(
    boxes: ArrayLike, scores: ArrayLike, classes: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes [N,4 or 5] and scores [N] in their own types, and classes as int64 [N]."""
    boxes, scores = numbers("boxes", boxes), numbers("scores", scores)
    classes = np.zeros(scores.shape, np.int64) if classes is None else numbers("classes", classes)
    if boxes.shape == (0,):
        boxes = boxes.reshape(0, 4)
    if boxes.shape[1:] not in ((4,), (5,)) or not scores.shape == classes.shape == (len(boxes),):
        hint = " Without classes, give the threshold by its name." if classes.ndim == 0 else ""
        raise InputError(
            f"expected boxes [N,4 or 5], scores [N] and classes [N], not {list(boxes.shape)}, {list(scores.shape)} and"
            f" {list(classes.shape)}. Pass one image's boxes, with one score and one class for each.{hint}"
        )
    limits.enforce("the number of boxes", len(boxes), limits.MAX_BOXES)
    if boxes.shape[1] == 5 and len(boxes) and np.array_equal(boxes[:, 4], scores):
        raise InputError("the boxes' fifth column is the scores, where a rotated box has its angle. Pass boxes[:, :4].")
    if classes.dtype.kind == "f" and not ((classes == classes.round()) & (abs(classes) < np.float64(2**63))).all():
        raise InputError("classes must be whole numbers. Check the order: boxes, scores, classes.")
    return boxes, scores, classes.astype(np.int64, copy=False)


def comparable(boxes: np.ndarray) -> np.ndarray:
    """`boxes` as float32, in which a model compares them; or float64 if that would move them, as it does on a map."""
    if boxes.dtype == np.float32:
        return boxes
    with np.errstate(all="ignore"):
        narrow = boxes.astype(np.float32)
        error = np.fmax.reduce(abs(narrow - boxes), axis=None, initial=0)
        if error:
            sides = abs(boxes[:, 2:4] if boxes.shape[1] == 5 else narrow[:, 2:] - narrow[:, :2])
            if np.fmin.reduce(sides, axis=None) * _HARMLESS_ROUNDING < error:
                return boxes.astype(np.float64, copy=False)
    return narrow


def check_method(method: str, overlap: str, boxes: np.ndarray) -> None:
    if reason := refusal(method, overlap, rotated=boxes.shape[1] == 5):
        raise InputError(reason)


def numbers(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:  # the last from a tensor that tracks gradients
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype.name}.")
    return array
