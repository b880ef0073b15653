"""For the gpu and npu targets: each image's best T boxes, with whole numbers as int32.

WebGPU computes nothing in int64, not even a Cast, so the results of TopK and ArgMax are only ever used as indices.
"""

from typing import NamedTuple

import numpy as np

from nms_onnx.emit.filter import filters_late, nan_unless_finite
from nms_onnx.emit.selection.tables import Problem
from nms_onnx.ir.builder import FLOAT, INT32, Builder, Dim, Tensor, is_one


class Shortlist(NamedTuple):
    """[B,T] each, best first."""

    size: int  # T
    valid: Tensor  # 1.0 for a candidate, else 0.0
    scores: Tensor
    rows: Tensor  # from 1; 0 unless valid
    classes: Tensor
    boxes: Tensor  # [B,T,4 or 5]; 0 unless valid
    left_out: Tensor | None  # [B,1]: the best score that found no room, or 0; None where there is room for all
    overflowed: Tensor | None  # [B,1]: 1.0 where `left_out` is a candidate's


def count_to(g: Builder, stop: Dim) -> Tensor:
    """int32 0, 1, ... up to `stop`."""
    end = np.int32(stop) if isinstance(stop, int) else stop.squeeze(0).cast(INT32)
    return g.op("Range", np.int32(0), end, np.int32(1))


def int32(length: Dim) -> np.int32 | Tensor:
    return np.int32(length) if isinstance(length, int) else length.cast(INT32)


def first_rows(g: Builder, batch: Dim, length: Dim) -> Tensor | int:
    """[B,1]: where each image starts, in a table with `length` rows for each."""
    return 0 if is_one(batch) else (count_to(g, batch) * int32(length)).unsqueeze(1)


def shortlist(problem: Problem, size: int) -> Shortlist:
    g, candidates, labels = problem.g, problem.candidates, problem.labels
    batch, boxes, late = problem.sizes.batch, problem.sizes.boxes, filters_late(problem.settings)
    if isinstance(boxes, int) and boxes == -1:
        boxes = candidates.boxes.dim(0) // batch
    pairs, taken = boxes * labels, size + 1  # one more, to see an overflow
    if isinstance(pairs, int):
        size, taken = min(size, pairs), min(taken, pairs)
    scores = candidates.scores if late and is_one(batch) else candidates.scores.reshape(batch, -1)
    scores, position = _highest(scores, pairs, taken)
    valid = (scores > (problem.thresholds.conf if late else 0.0)).cast(FLOAT)
    scores = scores * valid

    rows = position if is_one(labels) else position // int32(labels)
    rows = rows + first_rows(g, batch, boxes)
    if candidates.classes is None:
        classes = position % int32(labels)
    else:
        table = count_to(g, problem.sizes.classes).take(candidates.classes)
        classes = table.take(rows, 1 if late else 0).reshape(batch, taken)
    chosen = _valid_boxes(problem, rows, valid.unsqueeze(2))
    rows = (rows + np.int32(1)) * valid.cast(INT32)
    if taken == size:
        return Shortlist(size, valid, scores, rows, classes, chosen, None, None)
    left_out, overflowed = scores.slice(size, taken, 1), valid.slice(size, taken, 1)
    valid, scores, rows, classes, chosen = (
        _first(problem, each, size) for each in (valid, scores, rows, classes, chosen)
    )
    return Shortlist(size, valid, scores, rows, classes, chosen, left_out, overflowed)


def _highest(scores: Tensor, length: Dim, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest of `scores` [B,length], and their positions. A free length may be less than `count`."""
    if isinstance(length, int):
        scores, index = scores.top(count)
        return scores, count_to(scores.g, length).take(index)
    scores, index = scores.pad([0, 0], [0, count]).top(count)
    return scores, count_to(scores.g, length + count).take(index) * (scores > 0.0).cast(INT32)


def _first(problem: Problem, values: Tensor, count: int) -> Tensor:
    """CoreML has no Gather, and WebGPU no Slice of int32."""
    if problem.settings.device.arithmetic_only:
        return values.slice(0, count, 1)
    return values.take(count_to(problem.g, count), 1)


def _valid_boxes(problem: Problem, rows: Tensor, valid: Tensor) -> Tensor:
    """The boxes at `rows`, or zeros: the NaN of a box that is not finite would spread through matrix products."""
    g, boxes, width = problem.g, problem.candidates.boxes, 5 if problem.sizes.rotated else 4
    if not problem.settings.device.arithmetic_only:
        return g.where(valid > 0.0, boxes.take(rows), 0.0)
    # The parts above and below 0, in neither of which NaN is.
    marked = boxes + nan_unless_finite(boxes, width)
    halves = g.concat([marked, marked * -1.0], 1).apply("ThresholdedRelu", alpha=0.0).take(rows)
    return (halves.slice(0, width, 2) - halves.slice(width, 2 * width, 2)) * valid
