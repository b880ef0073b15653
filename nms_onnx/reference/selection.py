"""From scored boxes to detections: the confidence filter, overlap, and greedy class-wise NMS."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nms_onnx.spec.settings import Settings


class Candidates(NamedTuple):
    """(box, class) pairs of one image. Each array has one entry for each pair."""

    box_index: np.ndarray
    classes: np.ndarray
    scores: np.ndarray

    def take(self, which: np.ndarray) -> "Candidates":
        return Candidates(self.box_index[which], self.classes[which], self.scores[which])


def iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union of `box` [4] with `others` [N,4], as corners, in the precision given.

    Flipped corners are put in order. A box with no area overlaps nothing.
    """
    low, high = np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])
    lows, highs = np.minimum(others[:, :2], others[:, 2:]), np.maximum(others[:, :2], others[:, 2:])
    with np.errstate(all="ignore"):
        sides, size, sizes = np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0), high - low, highs - lows
        intersection = sides[:, 0] * sides[:, 1]
        union = (size[0] * size[1] + sizes[:, 0] * sizes[:, 1]) - intersection
        return np.where(union > 0, intersection / union, 0)


def probiou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """ProbIoU (Llerena et al., 2021) of `box` [5] with `others` [N,5], as cx, cy, w, h, radians.

    Each box stands for the Gaussian with its mean and covariance; the overlap is 1 minus their Hellinger distance.
    """
    boxes = np.vstack([box, others]).astype(np.float64)
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    along, across = boxes[:, 2] ** 2 / 12, boxes[:, 3] ** 2 / 12
    covariance = np.stack(
        [along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin]
    )
    xx, yy, xy = (covariance[:, :1] + covariance[:, 1:]) / 2
    dx, dy = (boxes[1:, :2] - boxes[0, :2]).T
    determinant, own = xx * yy - xy**2, along * across
    with np.errstate(all="ignore"):
        apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant / 8
        unlike = np.log(determinant / np.sqrt(own[0] * own[1:])) / 2
        return np.nan_to_num(1 - np.sqrt(1 - np.exp(-np.maximum(apart + unlike, 0))))


def class_thresholds(settings: Settings, class_count: int) -> np.ndarray:
    """The score [C] that each class must exceed: infinite for one that is left out."""
    thresholds = np.array([settings.class_conf.get(str(i), settings.conf) for i in range(class_count)], np.float32)
    if settings.classes is not None:
        thresholds[~np.isin(np.arange(class_count), [int(i) for i in settings.classes])] = np.inf
    return thresholds


def confidence_filter(boxes: np.ndarray, scores: np.ndarray, settings: Settings) -> Candidates:
    """The candidates among `boxes` [N,4 or 5] and `scores` [N,C], by box and then class.

    A score must be greater than its threshold, and its box finite. Only a box's best class counts, NaN aside,
    unless `settings.multi_label`.
    """
    passes = (scores > class_thresholds(settings, scores.shape[1])) & np.isfinite(boxes).all(axis=1, keepdims=True)
    if not settings.multi_label:
        best = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=1)
        passes &= np.arange(scores.shape[1]) == best[:, None]
    box_index, classes = np.nonzero(passes)
    return Candidates(box_index, classes, scores[box_index, classes])


def greedy_nms(
    boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, iou_threshold: float, limit: int | None = None
) -> np.ndarray:
    """Indices of the boxes kept, best first; equal scores go to the lower index.

    Keep the best box, drop each other box of its class that overlaps it by more than `iou_threshold`, and repeat
    until none is left or `limit` are kept. `boxes` is [N,4] corners or [N,5] rotated.
    """
    overlap: Callable[[np.ndarray, np.ndarray], np.ndarray] = probiou if boxes.shape[1] == 5 else iou
    threshold = boxes.dtype.type(iou_threshold)
    waiting = np.argsort(-scores, kind="stable")
    kept: list[int] = []
    while len(waiting) and len(kept) != limit:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        rivals = np.flatnonzero(classes[waiting] == classes[best])
        waiting = np.delete(waiting, rivals[overlap(boxes[best], boxes[waiting[rivals]]) > threshold])
    return np.array(kept, np.int64)


def select(boxes: np.ndarray, candidates: Candidates, settings: Settings) -> Candidates:
    """One image's detections, best first, among `candidates` that index `boxes` and are ordered by box and class."""
    groups = np.zeros_like(candidates.classes) if settings.agnostic else candidates.classes
    kept = greedy_nms(boxes[candidates.box_index], candidates.scores, groups, settings.iou, settings.max_det)
    return candidates.take(kept)
