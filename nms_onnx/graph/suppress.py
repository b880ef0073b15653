"""Greedy NMS for the cpu target, exact for any input: the operator for upright boxes, a loop for rotated ones."""

from typing import NamedTuple

import numpy as np

from nms_onnx.graph.filter import Candidates, with_blank_row
from nms_onnx.graph.overlap import PROBIOU
from nms_onnx.graph.reading import Rows
from nms_onnx.ir.builder import BOOL, FLOAT, INT64, Dim, Tensor, is_one
from nms_onnx.spec.settings import Settings

# OpenVINO also suppresses at an IoU equal to the threshold, so at 0 it would drop boxes that do not touch.
_ABOVE_ZERO = float(np.finfo(np.float32).tiny)


class Selection(NamedTuple):
    """[B,K] each, best first and zero padded. Rows count from 1, as `with_blank_row` numbers them."""

    rows: Tensor
    scores: Tensor
    classes: Tensor
    inexact: Tensor | None = None


class _Slots(NamedTuple):
    """Each image's rows side by side, in M slots. Slot 0 and unused slots hold the blank row."""

    rows: Tensor | None  # [B,M]; None for one image, whose slots are its rows
    boxes: Tensor  # [B,M,4 or 5]
    scores: Tensor  # [B,M,L]; L is 1, or C with --multi-label
    classes: Tensor | None  # [B,M,1]


def suppress(
    candidates: Candidates, rows: Rows, iou: Tensor, settings: Settings, batch: Dim, class_count: Dim, rotated: bool
) -> Selection:
    slots = _by_image(candidates, rows, batch)
    labels = class_count if candidates.classes is None else 1
    if rotated:
        scores, position = _loop(slots, iou, settings, labels)
    else:
        kept = _operator(slots, iou, settings, batch, class_count, labels)
        scores, position = kept.pad([0, 0], [0, settings.max_det]).top(settings.max_det)
    position = position * (scores > 0.0).cast(INT64)  # slot x L + label
    slot = position // labels
    classes = slots.classes.reshape(batch, -1).take_along(slot, 1) if slots.classes is not None else position % labels
    return Selection(slots.rows.take_along(slot, 1) if slots.rows is not None else slot, scores, classes)


def _by_image(candidates: Candidates, rows: Rows, batch: Dim) -> _Slots:
    g, table = rows.mask.g, None
    if not is_one(batch):
        counts = rows.mask.sum(1).cast(INT64)  # [B,1]
        slot = g.arange(rows.mask.sum(1).max(0).reshape(1).cast(INT64) + 1)
        used = (slot > 0) & ~(slot > counts)
        table = (counts.apply("CumSum", 0) - counts + slot) * used.cast(INT64)

    def arranged(values: Tensor) -> Tensor:
        return with_blank_row(values).take(table) if table is not None else with_blank_row(values).unsqueeze(0)

    classes = None if candidates.classes is None else arranged(candidates.classes)
    return _Slots(table, arranged(candidates.boxes), arranged(candidates.scores), classes)


def _operator(slots: _Slots, iou: Tensor, settings: Settings, batch: Dim, class_count: Dim, labels: Dim) -> Tensor:
    """[B, M x L]: the slots' scores where they are kept, and 0 elsewhere."""
    g, boxes, scores = iou.g, slots.boxes, slots.scores
    axes = [0, 2]  # of the operator's (image, class, slot), those that index `scores`
    if settings.agnostic or is_one(class_count):
        if not is_one(labels):  # each of a box's classes competes on its own
            boxes = boxes.apply("Tile", g.vector(1, 1, labels)).reshape(0, -1, 4)
        by_class, scores = scores.reshape(batch, 1, -1), scores.reshape(batch, -1)
    elif slots.classes is not None:
        empty = g.zeros(batch, class_count, boxes.dim(1))
        by_class = empty.apply(
            "ScatterElements", slots.classes.reshape(batch, 1, -1), scores.reshape(batch, 1, -1), axis=1
        )
        scores = scores.reshape(batch, -1)
    else:
        by_class, axes = scores.transpose(0, 2, 1), [0, 2, 1]
    # A cap of K for each class loses nothing. The filler row points at the blank slot, so this is never empty.
    selected = g.op("NonMaxSuppression", boxes, by_class, [settings.max_det], iou + _ABOVE_ZERO, [0.0])
    index = g.concat([selected, np.zeros((1, 3), np.int64)], 0).take(axes, 1)
    kept = scores.apply("Min", 0.0).apply("ScatterND", index, scores.apply("GatherND", index))
    return kept if len(axes) == 2 else kept.reshape(batch, -1)


def _loop(slots: _Slots, iou: Tensor, settings: Settings, labels: Dim) -> list[Tensor]:
    """Scores and positions [B,K]. Each pass keeps every image's best, until all are done or K are kept."""
    g = iou.g
    parts = PROBIOU.describe(slots.boxes, 2)  # [B,M] each
    waiting = slots.scores.reshape(0, -1)  # [B, M x L]
    positions = g.arange(waiting.dim(1))
    classes = (
        slots.classes.reshape(0, -1)
        if slots.classes is not None
        else (positions % labels).apply("Expand", waiting.apply("Shape"))
    )

    body = g.subgraph()
    inputs = {body.fresh_name("step"): INT64, body.fresh_name("go_on"): BOOL, body.fresh_name("waiting"): FLOAT}
    remaining = body.tensor(list(inputs)[2])
    best = remaining.apply("ArgMax", axis=1, keepdims=1)  # [B,1]
    inner = [body.tensor(part.name) for part in parts]
    dropped = PROBIOU.compare([part.take_along(best // labels, 1) for part in inner], inner) > iou
    if not is_one(labels):
        dropped = dropped.unsqueeze(2).apply("Tile", body.vector(1, 1, labels)).reshape(0, -1)
    if not settings.agnostic:
        dropped = dropped & body.tensor(classes.name).take_along(best, 1).equals(classes)
    left = body.where(dropped | best.equals(positions), 0.0, remaining)
    go_on = left.reshape(-1).max(0, keep=False) > 0.0
    outputs = [(go_on, BOOL), (left, FLOAT), (remaining.take_along(best, 1), FLOAT), (best, INT64)]

    _, *steps = g.op_outputs("Loop", 3, settings.max_det, True, waiting, body=body.as_loop_body(inputs, outputs))
    count = settings.max_det
    return [each.squeeze(2).transpose(1, 0).pad([0, 0], [0, count]).slice(0, count, 1) for each in steps]
