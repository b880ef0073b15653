"""The thresholds, the cheap gate that runs on every box, and the exact test on those that pass it."""

from typing import NamedTuple

import numpy as np

from nms_onnx.emit.decode import Decoded
from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor, is_one
from nms_onnx.spec.names import class_table
from nms_onnx.spec.record import CONF_INPUT, IOU_INPUT
from nms_onnx.spec.settings import Settings

NO_SCORE = -1.0  # of what is no candidate: below every threshold, where 0 could equal one


class Thresholds(NamedTuple):
    conf: Tensor  # [1]
    iou: Tensor  # [1]
    stored: Tensor | None  # for each class, if any has its own: see `class_table`
    by_class: Tensor | None  # `stored`, with `conf` filled in


class Candidates(NamedTuple):
    """Rows of boxes. A score is NO_SCORE unless its (box, class) is a candidate."""

    boxes: Tensor  # [n,4 or 5]
    scores: Tensor  # [n,1] of the best class, or [n,C] with --multi-label
    classes: Tensor | None  # [n,1] the best class; None where a score's column is its class
    extras: Tensor | None
    class_scores: Tensor | None = None  # [n,C], with --class-scores


def emit_thresholds(g: Builder, settings: Settings, class_count: int | None) -> Thresholds:
    names = [name if settings.runtime_thresholds else g.fresh_name(name) for name in (CONF_INPUT, IOU_INPUT)]
    conf, iou = g.constant([float(settings.conf)], names[0]), g.constant([float(settings.iou)], names[1])
    table = class_table(settings, class_count)
    if table is None:
        return Thresholds(conf, iou, None, None)
    stored = g.constant(table, g.fresh_name("class_thresholds"))
    return Thresholds(conf, iou, stored, g.where(stored < 0.0, conf, stored))


def gate(bound: Tensor, thresholds: Thresholds) -> Tensor:
    """1.0 where a box with this upper bound could be a candidate, and otherwise 0.0.

    The margin is there because Sigmoid is not monotonic to the last bit, and "not less" lets NaN through.
    """
    lowest = thresholds.conf if thresholds.by_class is None else thresholds.by_class.reduce("ReduceMin", 0)
    return 1.0 - (bound < lowest * 0.999 - 1e-6).cast(FLOAT)


def filter_candidates(decoded: Decoded, thresholds: Thresholds, settings: Settings, class_count: Dim) -> Candidates:
    boxes, scores, extras = decoded
    classes = None
    if not settings.multi_label and not is_one(class_count):
        scores, classes = _best_class(without_nan(scores), 1, settings.device.caps_candidates)
    broken = (boxes - boxes).sum(1)  # NaN for a box that is not finite, else 0
    return Candidates(boxes, apply_thresholds(scores + broken, classes, thresholds, class_count), classes, extras)


def filters_late(settings: Settings) -> bool:
    """Whether the best boxes can be picked first, and the threshold applied to those alone."""
    return settings.device.caps_candidates and not settings.multi_label and not settings.mentioned_classes


def best_classes(decoded: Decoded, class_count: Dim, box_width: int) -> Candidates:
    """In place of the filter, where `filters_late`: scores and classes are [1,n], and no threshold has been applied.

    From ThresholdedRelu to the TopK that follows there is no operator that CoreML or NNAPI would take back.
    """
    boxes, scores, extras = decoded
    scores = without_nan((scores + nan_unless_finite(boxes, box_width)).transpose(1, 0))
    if is_one(class_count):
        return Candidates(boxes, scores, None, extras)
    return Candidates(boxes, *_best_class(scores, 0, True), extras)


def apply_thresholds(scores: Tensor, classes: Tensor | None, thresholds: Thresholds, class_count: Dim) -> Tensor:
    """`scores` where they are above the threshold of their class, which is their column if `classes` is None."""
    g = scores.g
    floors = class_floors(g.arange(class_count) if classes is None else classes, thresholds, class_count)
    return g.where(scores > floors, scores, NO_SCORE)


def class_floors(classes: Tensor, thresholds: Thresholds, class_count: Dim) -> Tensor:
    """The threshold of each of `classes`."""
    if thresholds.by_class is None:
        return thresholds.conf
    table = thresholds.by_class
    if not isinstance(class_count, int):
        table = extend_table(table, class_count)
    return classes.g.op("Gather", table, classes)


def extend_table(table: Tensor, length: Tensor) -> Tensor:
    """[length]: `table`, cut short or with its last entry repeated."""
    numbers, last = table.g.arange(length), table.dim(0) - 1
    return table.take(table.g.where(numbers < last, numbers, last))


def drop_small(scores: Tensor, boxes: Tensor, rotated: bool, least: Tensor) -> Tensor:
    """`scores` [n,C], with zeros for each of `boxes` [n,4 or 5] that has a side shorter than `least`."""
    sides = boxes.slice(2, 4, 1) if rotated else boxes.slice(2, 4, 1) - boxes.slice(0, 2, 1)
    return scores * (1.0 - (sides.apply("Abs") < least).cast(FLOAT).max(1))


def without_nan(scores: Tensor) -> Tensor:
    return scores.apply("ThresholdedRelu", alpha=0.0)  # NaN becomes 0, which passes no threshold


def _best_class(scores: Tensor, axis: int, is_accelerated: bool) -> tuple[Tensor, Tensor]:
    """Accelerators cannot reshape int64. But onnx2tf 2 takes the rows of their form to be constant in number."""
    if is_accelerated:
        classes = scores.apply("ArgMax", axis=axis, keepdims=1)
        return scores.take_along(classes, axis), classes
    return scores.max(axis), scores.apply("ArgMax", axis=axis, keepdims=0).reshape(-1, 1)


def nan_unless_finite(boxes: Tensor, width: int) -> Tensor:
    """[n,1]: 0 for a finite box."""
    return total(boxes - boxes, width)


def total(values: Tensor, length: int) -> Tensor:
    """The sum along the last axis, which is kept. It is a product, since NNAPI has no ReduceSum."""
    return values @ np.ones((length, 1), np.float32)


def with_blank_row(table: Tensor, rank: int = 2, value: float | None = None) -> Tensor:
    """`table` after one row of zeros. Row 0 then stands for "nothing", which pads the outputs and is never empty."""
    return table.pad([1] + [0] * (rank - 1), [0] * rank, value)


def as_count(flags: Tensor) -> Tensor:
    """[B,1] float: how many of `flags` [B,n] hold."""
    return flags.cast(FLOAT).sum(1)
