"""The thresholds, the cheap gate that runs on every box, and the exact test on those that pass it."""

from typing import NamedTuple

import numpy as np

from nms_onnx.graph.decode import Decoded
from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor, is_one
from nms_onnx.spec.record import CONF_INPUT, IOU_INPUT
from nms_onnx.spec.settings import Settings


class Thresholds(NamedTuple):
    conf: Tensor  # [1]
    iou: Tensor  # [1]
    stored: Tensor | None  # for each class, if any has its own: see `class_table`
    by_class: Tensor | None  # `stored`, with `conf` filled in


class Candidates(NamedTuple):
    """Rows of boxes. A score is 0 unless its (box, class) is a candidate."""

    boxes: Tensor  # [n,4 or 5]
    scores: Tensor  # [n,1] of the best class, or [n,C] with --multi-label
    classes: Tensor | None  # [n,1] the best class; None where a score's column is its class
    extras: Tensor | None


def class_table(settings: Settings, class_count: int | None) -> np.ndarray | None:
    """Each class's threshold: -1 for `conf`, infinity if left out. The last entry also serves any later class."""
    mentioned = settings.mentioned_classes
    if not mentioned:
        return None
    numbers = map(str, range(class_count or max(mentioned) + 2))
    kept = set(settings.classes or ())
    return np.array([settings.class_conf.get(i, -1) if not kept or i in kept else np.inf for i in numbers], np.float32)


def emit_thresholds(g: Builder, settings: Settings, class_count: int | None) -> Thresholds:
    names = [name if settings.runtime_thresholds else g.fresh_name(name) for name in (CONF_INPUT, IOU_INPUT)]
    conf, iou = g.constant([float(settings.conf)], names[0]), g.constant([float(settings.iou)], names[1])
    table = class_table(settings, class_count)
    if table is None:
        return Thresholds(conf, iou, None, None)
    stored = g.constant(table, g.fresh_name("class_thresholds"))
    return Thresholds(conf, iou, stored, g.where(stored < 0.0, conf, stored))


def gate(bound: Tensor, thresholds: Thresholds) -> Tensor:
    """Whether a box with this upper bound could be a candidate.

    The margin is there because Sigmoid is not monotonic to the last bit, and "not less" lets NaN through.
    """
    lowest = thresholds.conf if thresholds.by_class is None else thresholds.by_class.reduce("ReduceMin", 0)
    return ~(bound < lowest * 0.999 - 1e-6)


def filter_candidates(decoded: Decoded, thresholds: Thresholds, settings: Settings, class_count: Dim) -> Candidates:
    boxes, scores, extras = decoded
    g, classes = boxes.g, None
    if not settings.multi_label and not is_one(class_count):
        scores = scores.apply("ThresholdedRelu", alpha=0.0)  # NaN becomes 0, which passes no threshold
        classes = scores.apply("ArgMax", axis=1, keepdims=1)
        scores = scores.take_along(classes, 1)
    limit = thresholds.conf
    if thresholds.by_class is not None:
        which = g.arange(class_count) if classes is None else classes
        if not isinstance(class_count, int):
            which = g.where(which < thresholds.by_class.dim(0), which, thresholds.by_class.dim(0) - 1)
        limit = thresholds.by_class.take(which)
    broken = (boxes - boxes).sum(1)  # NaN for a box that is not finite, else 0
    return Candidates(boxes, g.where(scores + broken > limit, scores, 0.0), classes, extras)


def with_blank_row(table: Tensor, rank: int = 2) -> Tensor:
    """`table` after one row of zeros. Row 0 then stands for "nothing", which pads the outputs and is never empty."""
    return table.pad([1] + [0] * (rank - 1), [0] * rank)


def as_count(flags: Tensor) -> Tensor:
    """[B,1] float: how many of `flags` [B,n] hold."""
    return flags.cast(FLOAT).sum(1)
