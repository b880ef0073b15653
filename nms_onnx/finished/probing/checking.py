"""Comparing what we would detect, with a file's own options, against what the file itself returns."""

from typing import NamedTuple

import numpy as np

from nms_onnx.finished.probing.rows import MARK_TOLERANCE, OwnRows
from nms_onnx.finished.probing.rules import Harness, OwnRules
from nms_onnx.reference import confidence_filter, greedy_nms
from nms_onnx.spec.settings import Settings

_LOWEST_COMPARED = 0.05  # below this, a file's shortlists by class or by level start to matter
_LEAST_AGREEMENT = 0.9  # NMS in the file may round an overlap at the threshold the other way, or break ties otherwise


class SameRows(NamedTuple):
    same: int = 0
    total: int = 0  # on the side that has more

    @property
    def holds(self) -> bool:
        allowed = max(1.0, (1 - _LEAST_AGREEMENT) * self.total) if self.same else 0
        return self.total - self.same <= allowed

    def plus(self, other: "SameRows") -> "SameRows":
        return SameRows(self.same + other.same, self.total + other.total)


def agreement(theirs: OwnRows, boxes: np.ndarray, scores: np.ndarray, rules: OwnRules) -> SameRows:
    """`theirs` has corners in pixels, or a rotated box's first four values, as `boxes` [N,4 or 5] has."""
    floor = max(rules.conf or 0, _LOWEST_COMPARED)
    ours = _selected(boxes, scores, rules, floor)
    if rules.max_det in (len(ours.scores), len(theirs.scores)):  # rows that tie for the last place may differ
        floor = max(floor, min(ours.scores, default=0), min(theirs.scores, default=0))
    close = np.isclose(theirs.boxes[:, None], ours.boxes[None, :, :4], rtol=2e-3, atol=0.1).all(axis=2)
    close &= np.abs(theirs.scores[:, None] - ours.scores) < MARK_TOLERANCE
    close &= theirs.classes[:, None] == ours.classes
    missed = ~close.any(axis=1) & (theirs.scores > floor + MARK_TOLERANCE)
    added = ~close.any(axis=0) & (ours.scores > floor + MARK_TOLERANCE)
    same = int(close.any(axis=0).sum())
    return SameRows(same, same + int(max(missed.sum(), added.sum())))


def _selected(boxes: np.ndarray, scores: np.ndarray, rules: OwnRules, conf: float) -> OwnRows:
    found = confidence_filter(boxes, scores, Settings(conf=conf, multi_label=rules.multi_label))
    order = np.argsort(-found.scores, kind="stable")
    if rules.iou is not None:
        groups = np.zeros_like(found.classes) if rules.agnostic else found.classes
        limit = None if rules.per_class else rules.max_det
        order = greedy_nms(boxes[found.box_index], found.scores, groups, rules.iou, limit)
    if rules.per_class:
        classes = found.classes[order]
        order = order[np.tril(classes[:, None] == classes).sum(axis=1) <= rules.per_class]
    kept = found.take(order[: rules.max_det])
    return OwnRows(boxes[kept.box_index], kept.scores, kept.classes)


def on_planted_pairs(harness: Harness, rules: OwnRules) -> SameRows:
    """On pairs of boxes that overlap by more or less than the threshold, in one class or in two."""
    total, random = SameRows(), harness.random
    for _ in range(6):
        scores = np.zeros((len(harness.boxes), harness.classes.stop), np.float32)
        values = iter(random.permutation(np.arange(40, 255, 2)) / 256)
        for box in harness.some_boxes(8):
            partner = np.abs(harness.overlaps(box) - random.uniform(0.2, 1)).argmin()
            label, other = random.choice(harness.classes, 2)
            scores[box, label] = next(values)
            scores[partner, random.choice([label, label, other])] = next(values)
            scores[box, other] = next(values)
        planted = [(box, label, scores[box, label]) for box, label in np.argwhere(scores)]
        total = total.plus(agreement(harness.respond(planted), harness.boxes, scores, rules))
    return total
