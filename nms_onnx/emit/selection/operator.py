"""Greedy NMS of upright boxes by IoU, with the NonMaxSuppression operator and its own class axis."""

import numpy as np

from nms_onnx.emit.filter import NO_SCORE
from nms_onnx.emit.selection.slots import Slots
from nms_onnx.emit.selection.tables import Picks, Problem, Selection
from nms_onnx.ir.builder import Builder, Dim, Tensor, is_one

# OpenVINO also suppresses at an IoU equal to the threshold, so at 0 it would drop boxes that do not touch.
_ABOVE_ZERO = float(np.finfo(np.float32).tiny)

_IMAGE, _CLASS, _SLOT = range(3)  # the columns of the operator's result


def by_operator(problem: Problem, slots: Slots) -> Selection:
    if not problem.by_class and slots.rows is None and is_one(slots.labels):
        return problem.to_selection(_in_its_own_order(problem, slots))
    if not problem.by_class:
        kept = _as_one_class(problem, slots)
    elif slots.classes is None:
        kept = _with_every_class(problem, slots)
    else:
        kept = _with_best_classes(problem, slots, problem.groups_of(slots.classes))
    return problem.to_selection(slots.best(problem.settings.max_det, kept))


def _in_its_own_order(problem: Problem, slots: Slots) -> Picks:
    """For one image and one class the operator's result is already best first, as the standard's own tests have it."""
    g, limit = problem.g, problem.settings.max_det
    selected = _operator(problem, slots.boxes, slots.scores.reshape(1, 1, -1), blanks=limit)
    rows = selected.apply("Slice", [0, _SLOT], [limit, _SLOT + 1]).reshape(1, limit)
    classes = _zeros(g, 1, limit) if slots.classes is None else slots.classes.take_along(rows, 1)
    return Picks(rows, slots.scores.take_along(rows, 1).apply("Relu"), classes)


def _as_one_class(problem: Problem, slots: Slots) -> Tensor:
    boxes = slots.boxes
    if not is_one(slots.labels):  # each of a box's classes competes on its own
        boxes = boxes.apply("Tile", problem.g.vector(1, 1, slots.labels)).reshape(0, -1, 4)
    selected = _operator(problem, boxes, slots.scores.reshape(problem.sizes.batch, 1, -1))
    return _only(problem, slots.scores, selected)


def _with_every_class(problem: Problem, slots: Slots) -> Tensor:
    scores = slots.scores.reshape(problem.sizes.batch, -1, slots.labels)
    selected = _operator(problem, slots.boxes, scores.transpose(0, 2, 1))
    return _only(problem, slots.scores, selected, slots.labels)


def _with_best_classes(problem: Problem, slots: Slots, classes: Tensor) -> Tensor:
    shape = problem.sizes.batch, 1, -1
    empty = _no_scores(slots.scores).reshape(*shape).apply("Expand", problem.g.vector(1, problem.sizes.classes, 1))
    by_class = empty.apply("ScatterElements", classes.reshape(*shape), slots.scores.reshape(*shape), axis=1)
    return _only(problem, slots.scores, _operator(problem, slots.boxes, by_class))


def _operator(problem: Problem, boxes: Tensor, scores: Tensor, blanks: int = 1) -> Tensor:
    """[S,3], from `scores` [B,C,M]. No score equals the threshold of 0, so a runtime may test it either way."""
    g, cap = problem.g, problem.settings.max_det  # a cap of K for each class loses nothing
    selected = g.op("NonMaxSuppression", boxes, scores, [cap], problem.thresholds.iou + _ABOVE_ZERO, [0.0])
    selected = selected.reshape(-1, 3)  # OpenCV can return a single row without its first axis
    return g.concat([selected, _zeros(g, blanks, 3)], 0)  # and the blank slot, so that this is never empty


def _only(problem: Problem, scores: Tensor, selected: Tensor, labels: Dim = 1) -> Tensor:
    """The `scores` [B, M x labels] that the operator has `selected`, and none elsewhere."""
    image, label, slot = (selected.slice(column, column + 1, 1).reshape(-1) for column in (_IMAGE, _CLASS, _SLOT))
    index = slot if is_one(labels) else slot * labels + label
    if not is_one(problem.sizes.batch):
        index = index + image * scores.dim(1)
    flat = scores.reshape(-1)
    return _no_scores(flat).apply("ScatterElements", index, flat.take(index)).reshape(problem.sizes.batch, -1)


def _no_scores(like: Tensor) -> Tensor:
    return like.g.op("Expand", NO_SCORE, like.apply("Shape"))


def _zeros(g: Builder, *shape: int) -> Tensor:
    """int64. Runtimes fold it into a constant, which the file then need not hold."""
    return g.op("Expand", 0, list(shape))
