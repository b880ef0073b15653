"""Greedy NMS with constant shapes and no control flow, for the gpu and npu targets.

With candidates sorted, let M[i,j] be 1 where i comes before j and would drop it. Repeating
`keep = valid and not (keep @ M)` settles on exactly greedy NMS.
"""

import numpy as np

from nms_onnx.graph.filter import Candidates, as_count, with_blank_row
from nms_onnx.graph.overlap import IOU, PROBIOU
from nms_onnx.graph.suppress import Selection
from nms_onnx.ir.builder import FLOAT, INT32, INT64, Dim, Tensor, is_one
from nms_onnx.spec.settings import Settings


def suppress_fixed(
    candidates: Candidates, iou: Tensor, settings: Settings, batch: Dim, boxes: Dim, class_count: Dim, rotated: bool
) -> Selection:
    """Select among every box's row. The result is flagged wherever it could differ from the reference."""
    g, limit = iou.g, settings.max_det
    labels = class_count if candidates.classes is None else 1
    boxes = candidates.boxes.dim(0) // batch if boxes == -1 else boxes
    pairs = boxes * labels
    count = min(settings.candidates, pairs) if isinstance(pairs, int) else settings.candidates
    scores = candidates.scores.reshape(batch, -1)
    if not isinstance(pairs, int) or pairs <= count:
        scores = scores.pad([0, 0], [0, 1 if isinstance(pairs, int) else count + 1])
    top_scores, position = scores.top(count + 1)  # one more, to see an overflow
    scores, position = top_scores.slice(0, count, 1), position.slice(0, count, 1)  # [B,T]
    valid = (scores > 0.0).cast(FLOAT)
    first_row = 1 if is_one(batch) else (g.arange(batch) * boxes + 1).unsqueeze(1)
    rows = (position // labels + first_row) * valid.cast(INT64)
    classes = (
        with_blank_row(candidates.classes).reshape(-1).take(rows)
        if candidates.classes is not None
        else position % labels
    )

    overlap, order = PROBIOU if rotated else IOU, g.arange(count)
    parts = overlap.describe(with_blank_row(candidates.boxes).take(rows), 2)
    drops = overlap.compare([part.unsqueeze(2) for part in parts], [part.unsqueeze(1) for part in parts]) > iou
    drops = drops & (order.cast(INT32).unsqueeze(1) < order.cast(INT32))
    if not settings.agnostic and not is_one(class_count):
        drops = drops & classes.cast(INT32).unsqueeze(2).equals(classes.cast(INT32).unsqueeze(1))
    matrix, keep = drops.cast(FLOAT), valid.unsqueeze(1)  # [B,T,T], [B,1,T]
    for _ in range(settings.rounds):
        before, keep = keep, (valid.unsqueeze(1) - keep @ matrix).apply("Relu")
    unsettled, keep = (keep - before).apply("Abs").sum(2, keep=False) > 0.0, keep.squeeze(1)
    overflowed = (top_scores.slice(count, count + 1, 1) > 0.0) & (as_count(keep > 0.0) < float(limit))

    # Ranks are distinct, so this does not depend on how a runtime's TopK breaks ties.
    rank, place = (keep * np.arange(count, 0, -1, dtype=np.float32)).top(min(limit, count))
    real = rank > 0.0

    def final(values: Tensor) -> Tensor:
        return values.pad([0, 0], [0, limit - count]) if limit > count else values

    return Selection(
        final(rows.take_along(place, 1) * real.cast(INT64)),
        final(g.where(real, scores.take_along(place, 1), 0.0)),
        final(classes.take_along(place, 1) * real.cast(INT64)),
        (unsettled | overflowed).cast(INT32),
    )
