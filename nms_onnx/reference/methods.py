"""Each way of resolving overlaps among one image's candidates (docs/methods.md)."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from nms_onnx.reference.overlap import Measure, measure_for
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings

# Given how many are kept so far, and the indices and scores of those waiting: the place among them of the next.
Choose = Callable[[int, np.ndarray, np.ndarray], int]


class Kept(NamedTuple):
    """Detections, best first, with their final values."""

    rows: np.ndarray  # which of the candidates each one is
    scores: np.ndarray
    boxes: np.ndarray
    keypoints: np.ndarray | None = None


def highest(_count: int, _waiting: np.ndarray, scores: np.ndarray) -> int:
    return int(scores.argmax())


def resolve(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    settings: Settings,
    keypoints: np.ndarray | None = None,
    choose: Choose = highest,
) -> Kept:
    """Apply `settings.method` to candidates: `boxes` [N,4] or rotated [N,5], with `scores` and `classes` [N].

    All are taken to have passed the confidence filter. Equal scores go to the lower index. `choose` lets a caller
    settle near ties between decayed scores.
    """
    method = METHODS[settings.method]
    order = np.argsort(-scores, kind="stable")
    rivals = _Rivals(boxes, group_numbers(classes, settings), measure_for(settings.overlap, boxes))
    if method.blends_boxes:
        clusters = list(islice(_clusters(rivals, order, settings.iou), settings.max_det))
        rows = np.array([cluster[0] for cluster in clusters], np.int64)
        points = None if keypoints is None else _means(keypoints, scores, clusters)
        return Kept(rows, scores[rows], _means(boxes, scores, clusters), points)

    # Lower scores never affect higher ones, so the best few candidates do if they fill the result.
    count = 4 * settings.max_det
    while True:
        best = order[:count]
        if method.decays_scores:
            rows, final = _decay(rivals, best, scores[best], floors(classes, scores, settings), settings, choose)
        else:
            rows = _greedy(rivals, best, settings.iou, settings.max_det) if method.uses_iou else best
            rows = rows[: settings.max_det]
            final = scores[rows]
        if count >= len(order) or (len(rows) == settings.max_det and final[-1] >= scores[order[count]]):
            return Kept(rows, final, boxes[rows], None if keypoints is None else keypoints[rows])
        count *= 4


def group_numbers(classes: np.ndarray, settings: Settings) -> np.ndarray:
    """Numbers that are equal for `classes` that suppress each other."""
    groups, numbers = settings.groups, np.zeros_like(classes) if settings.agnostic else classes.copy()
    merged_away = [member for group in groups.merged for member in group.members[1:]]
    for group in groups.shared:
        members = [member - sum(gone < member for gone in merged_away) for member in group.members]
        numbers[np.isin(numbers, members)] = members[0]
    return numbers


def greedy_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    classes: np.ndarray,
    iou_threshold: float,
    limit: int | None = None,
    overlap: str = "iou",
) -> np.ndarray:
    """Indices of the boxes kept, best first; equal scores go to the lower index.

    Keep the best box, drop each other box of its class that overlaps it by more than `iou_threshold`, and repeat
    until none is left or `limit` are kept. `boxes` is [N,4] corners or [N,5] rotated.
    """
    rivals = _Rivals(boxes, classes, measure_for(overlap, boxes))
    return _greedy(rivals, np.argsort(-scores, kind="stable"), iou_threshold, limit)


class _Rivals(NamedTuple):
    boxes: np.ndarray
    groups: np.ndarray
    measure: Measure

    def overlaps(self, one: int, others: np.ndarray) -> np.ndarray:
        """Of the candidate `one` with each of `others`: 0 for those of another class."""
        result = np.zeros(len(others), self.boxes.dtype if self.boxes.dtype.kind == "f" else np.float64)
        same = np.flatnonzero(self.groups[others] == self.groups[one])
        if len(same):
            result[same] = self.measure(self.boxes[one], self.boxes[others[same]])
        return result


def _clusters(rivals: _Rivals, waiting: np.ndarray, threshold: float) -> Iterator[np.ndarray]:
    """Greedy NMS: each kept candidate, followed by those that it drops."""
    while len(waiting):
        gone = rivals.overlaps(waiting[0], waiting) > max(float(threshold), 0.0)
        gone[0] = True
        yield waiting[gone]
        waiting = waiting[~gone]


def _greedy(rivals: _Rivals, order: np.ndarray, threshold: float, limit: int | None) -> np.ndarray:
    return np.array([cluster[0] for cluster in islice(_clusters(rivals, order, threshold), limit)], np.int64)


def _means(values: np.ndarray, scores: np.ndarray, clusters: list[np.ndarray]) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        means = [np.average(values[each], axis=0, weights=scores[each].astype(np.float64)) for each in clusters]
    return np.array(means, values.dtype).reshape(len(clusters), *values.shape[1:])


def floors(classes: np.ndarray, scores: np.ndarray, settings: Settings) -> np.ndarray:
    """Each candidate's confidence threshold."""
    result = np.full_like(scores, settings.conf)
    for number, own in settings.class_conf.items():
        result[classes == int(number)] = own
    return result


def _decay(
    rivals: _Rivals, waiting: np.ndarray, scores: np.ndarray, lowest: np.ndarray, settings: Settings, choose: Choose
) -> tuple[np.ndarray, np.ndarray]:
    """The rows kept and their scores. Matrix NMS decays all scores first, and soft NMS after each box that it keeps."""
    if settings.method == "matrix":
        scores = scores * np.exp(-_matrix_penalties(rivals, waiting) / settings.sigma).astype(scores.dtype)
    rows: list[int] = []
    final = []
    while len(rows) < settings.max_det:
        above = scores > lowest[waiting]
        waiting, scores = waiting[above], scores[above]
        if not len(waiting):
            break
        place = choose(len(rows), waiting, scores)
        rows.append(waiting[place])
        final.append(scores[place])
        waiting, scores = np.delete(waiting, place), np.delete(scores, place)
        if settings.method == "soft":
            scores = scores * np.exp(-(rivals.overlaps(rows[-1], waiting) ** 2) / settings.sigma).astype(scores.dtype)
    return np.array(rows, np.int64), np.array(final, scores.dtype)


def _matrix_penalties(rivals: _Rivals, order: np.ndarray) -> np.ndarray:
    """For each j, the most over better i of overlap(i,j)² - m(i)², where m(i) is i's largest with a better one."""
    largest, penalties = np.zeros((2, len(order)))
    for j in range(1, len(order)):
        overlaps = rivals.overlaps(order[j], order[:j]).astype(np.float64)
        largest[j] = overlaps.max()
        penalties[j] = (overlaps**2 - largest[:j] ** 2).max()
    return penalties
