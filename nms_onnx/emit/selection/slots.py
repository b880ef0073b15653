"""For the cpu target: the rows that passed the gate, arranged by image."""

from dataclasses import dataclass

from nms_onnx.emit.filter import NO_SCORE, as_count, with_blank_row
from nms_onnx.emit.selection.tables import Picks, Problem
from nms_onnx.ir.builder import INT64, Dim, Tensor, is_one


@dataclass(frozen=True)
class Slots:
    """Each image's rows side by side, in M slots. Slot 0 and unused slots hold the blank row."""

    rows: Tensor | None  # [B,M]; None for one image, whose slots are its rows
    boxes: Tensor  # [B,M,4 or 5]
    scores: Tensor  # [B, M x L]; L is 1, or C with --multi-label
    classes: Tensor | None  # [B,M]
    labels: Dim  # L

    def best(self, count: int, scores: Tensor | None = None) -> Picks:
        """The `count` highest of `scores`, which are the slots' own unless given."""
        scores = self.scores if scores is None else scores
        return self._at(*scores.pad([0, 0], [0, count]).top(count))

    def rank(self) -> Picks:
        """Every candidate, and a blank after them, so that this is never empty."""
        count = as_count(self.scores > 0.0).max(0, keep=False).cast(INT64) + 1
        scores, positions = self.scores.g.op_outputs("TopK", 2, self.scores, count, axis=1)
        return self._at(scores.apply("Relu"), positions)

    def _at(self, scores: Tensor, positions: Tensor) -> Picks:
        positions = positions * (scores > 0.0).cast(INT64)  # slot x L + label
        slots = positions // self.labels
        classes = positions % self.labels if self.classes is None else self.classes.take_along(slots, 1)
        return Picks(slots if self.rows is None else self.rows.take_along(slots, 1), scores, classes)


def by_image(problem: Problem, mask: Tensor | None) -> Slots:
    candidates, batch = problem.candidates, problem.sizes.batch
    rows = None if mask is None or is_one(batch) else _rows_by_image(mask)

    def arrange(table: Tensor, *shape: int) -> Tensor:
        return (table if rows is None else table.take(rows)).reshape(batch, -1, *shape)

    boxes = arrange(with_blank_row(candidates.boxes), 5 if problem.sizes.rotated else 4)
    scores = arrange(with_blank_row(candidates.scores, value=NO_SCORE))
    classes = None if candidates.classes is None else arrange(with_blank_row(candidates.classes))
    return Slots(rows, boxes, scores, classes, problem.labels)


def _rows_by_image(mask: Tensor) -> Tensor:
    counts = mask.sum(1).cast(INT64)  # [B,1]
    slot = mask.g.arange(mask.sum(1).max(0).reshape(1).cast(INT64) + 1)
    used = (slot > 0) & ~(slot > counts)
    return (counts.apply("CumSum", 0) - counts + slot) * used.cast(INT64)
