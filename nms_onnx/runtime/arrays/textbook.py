"""NMS on a plain list of rows, as textbooks state it."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from nms_onnx.core.errors import InputError
from nms_onnx.reference import greedy_nms
from nms_onnx.runtime.arrays.inputs import comparable
from nms_onnx.spec.settings import parse_settings

Row = TypeVar("Row", bound=Sequence[Any])


def nms(boxes: Iterable[Row], conf_threshold: float = 0.7, iou_threshold: float = 0.4) -> list[Row]:
    """The rows that survive the confidence filter and class-wise NMS, best first.

    Each row is [x1, y1, x2, y2, class, confidence], with any hashable class. A confidence must be greater than
    `conf_threshold`; an overlap greater than `iou_threshold` suppresses; ties go to the earlier row. A confidence
    lies from 0 to 1.

    >>> nms([[0, 0, 10, 10, "Cat", 0.9], [1, 1, 10, 10, "Cat", 0.8], [1, 1, 10, 10, "Dog", 0.75]])
    [[0, 0, 10, 10, 'Cat', 0.9], [1, 1, 10, 10, 'Dog', 0.75]]
    """
    settings = parse_settings({"conf": conf_threshold, "iou": iou_threshold})
    class_ids: dict[Hashable, int] = {}
    try:
        rows = list(boxes)
        table = [(x1, y1, x2, y2, class_ids.setdefault(c, len(class_ids)), p) for x1, y1, x2, y2, c, p in rows]
        numbers = np.array(table, np.float64).reshape(len(rows), 6)
    except (TypeError, ValueError) as error:
        raise InputError(f"each row must be [x1, y1, x2, y2, class, confidence]: {error}.") from error
    corners, classes, scores = comparable(numbers[:, :4]), numbers[:, 4], numbers[:, 5]
    _check_confidences(scores, class_ids)
    scores = scores.astype(np.float32)  # as in a model
    passing = np.flatnonzero((scores > np.float32(settings.conf)) & np.isfinite(corners).all(axis=1))
    return [rows[i] for i in passing[greedy_nms(corners[passing], scores[passing], classes[passing], settings.iou)]]


def _check_confidences(scores: np.ndarray, classes: Iterable[Hashable]) -> None:
    fractions = [each for each in classes if isinstance(each, Real) and 0 < float(each) < 1]
    if fractions and (scores == scores.round()).all():
        raise InputError(
            f"the rows seem to hold the confidence before the class: {fractions[0]:g} stands where a class should. "
            "Give [x1, y1, x2, y2, class, confidence], or pass the columns to batched_nms."
        )
    if (wrong := np.flatnonzero((scores < 0) | (scores > 1.001))).size:  # a runtime's sigmoid can pass 1 by a hair
        raise InputError(
            f"row {wrong[0]} has the confidence {scores[wrong[0]]:g}, which must lie from 0 to 1. Check the order "
            "[x1, y1, x2, y2, class, confidence], and divide a percentage by 100."
        )
