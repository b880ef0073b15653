"""From scored boxes to detections: the confidence filter, and selection among what passes it."""

from typing import NamedTuple

import numpy as np

from nms_onnx.reference.methods import greedy_nms as greedy_nms
from nms_onnx.reference.methods import resolve
from nms_onnx.spec.settings import Settings


class Candidates(NamedTuple):
    """(box, class) pairs of one image. Each array has one entry for each pair."""

    box_index: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    def take(self, which: np.ndarray) -> "Candidates":
        return Candidates(self.box_index[which], self.classes[which], self.scores[which])


def class_thresholds(settings: Settings, class_count: int) -> np.ndarray:
    """The score [C] that each class must exceed: infinite for one that is left out."""
    thresholds = np.array([settings.class_conf.get(str(i), settings.conf) for i in range(class_count)], np.float32)
    if settings.classes is not None:
        thresholds[~np.isin(np.arange(class_count), [int(i) for i in settings.classes])] = np.inf
    return thresholds


def merge_scores(scores: np.ndarray, settings: Settings) -> np.ndarray:
    """The network's `scores` [N,C] with one column for each merged group: its best, in the place of its first."""
    if not (groups := settings.groups.merged):
        return scores
    merged = scores.copy()
    for group in groups:
        merged[:, group.members[0]] = np.fmax.reduce(scores[:, group.members], axis=1)
    return np.delete(merged, [member for group in groups for member in group.members[1:]], axis=1)


def shorter_sides(boxes: np.ndarray) -> np.ndarray:
    """[N], of `boxes` [N,4 or 5]. One for which this is less than `min_size` is no candidate."""
    return np.abs(boxes[:, 2:4] if boxes.shape[1] == 5 else boxes[:, 2:] - boxes[:, :2]).min(axis=1)


def confidence_filter(boxes: np.ndarray, scores: np.ndarray, settings: Settings) -> Candidates:
    """The candidates among `boxes` [N,4 or 5] and `scores` [N,C], by box and then class.

    A score must be greater than its threshold, and its box finite. Only a box's best class counts, NaN aside,
    unless `settings.multi_label`.
    """
    thresholds = class_thresholds(settings, scores.shape[1])
    rows = np.flatnonzero((scores > thresholds).any(axis=1) & np.isfinite(boxes).all(axis=1))
    scores = scores[rows]
    passes = scores > thresholds
    if not settings.multi_label:
        best = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=1)
        passes &= np.arange(scores.shape[1]) == best[:, None]
    which, classes = np.nonzero(passes)
    return Candidates(rows[which], classes, scores[which, classes])


def select(boxes: np.ndarray, candidates: Candidates, settings: Settings) -> Candidates:
    """One image's detections, best first, among `candidates` that index `boxes` and are ordered by box and class.

    Scores are final. `resolve` also gives the boxes, which the blend method changes.
    """
    kept = resolve(boxes[candidates.box_index], candidates.scores, candidates.classes, settings)
    return candidates.take(kept.rows)._replace(scores=kept.scores)
