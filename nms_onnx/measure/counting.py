"""Precision, recall, F1 and counting error: what a model gets right at the thresholds that it is deployed with."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nms_onnx.datasets.dataset import Objects
from nms_onnx.measure.overlaps import MATCH, Measure, overlaps_of
from nms_onnx.runtime.detections import Detections

RIGHT, WRONG, NOT_COUNTED = 1, -1, 0


@dataclass(frozen=True)
class Quality:
    """Over all objects alike. The first three are percentages, and None where they would be 0 of 0."""

    precision: float | None  # of the detections, those that are right
    recall: float | None  # of the labels, those that are found
    f1: float | None
    counting_error: float  # objects too many or too few in a photo, class by class, on average

    @staticmethod
    def shares(right: int, found: int, labels: int) -> tuple[float | None, float | None, float | None]:
        return _percent(right, found), _percent(right, labels), _percent(2 * right, found + labels)


@dataclass(frozen=True)
class Tally:
    """Sums over photos. Each array has one entry for each category."""

    labels: np.ndarray
    found: np.ndarray
    right: np.ndarray
    miscounted: np.ndarray
    photos: int

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def quality(self, categories: int | slice = slice(None)) -> Quality:
        counts = self.labels, self.found, self.right, self.miscounted
        labels, found, right, miscounted = (int(np.sum(each[categories])) for each in counts)
        return Quality(*Quality.shares(right, found, labels), miscounted / max(self.photos, 1))


class Fits(NamedTuple):
    """The pairs of a detection and a label that overlap enough. A detection's come best first, and crowds last."""

    detections: np.ndarray
    labels: np.ndarray  # -1 for a crowd, which any number of detections may lie in


def find_fits(measure: Measure, found: Detections, objects: Objects, least: float = MATCH) -> Fits:
    overlaps = overlaps_of(measure, found, objects)
    rows, columns = np.nonzero(overlaps >= least)
    order = np.lexsort((-columns, -overlaps[rows, columns], objects.crowds[columns]))
    return Fits(rows[order], np.where(objects.crowds[columns], -1, columns)[order])


def claim(fits: Fits, kept: np.ndarray, count: int) -> np.ndarray:
    """The verdict on each of `kept`, which are among `count` detections: in turn, each claims its best free label."""
    turns = np.full(count, -1)
    turns[kept] = np.arange(len(kept))
    turns = turns[fits.detections]
    order = np.argsort(turns, kind="stable")[np.count_nonzero(turns < 0) :]
    verdicts, taken, settled = np.full(len(kept), WRONG, np.int8), set(), -1
    for turn, label in zip(turns[order].tolist(), fits.labels[order].tolist(), strict=True):
        if turn != settled and label not in taken:
            settled, verdicts[turn] = turn, NOT_COUNTED if label < 0 else RIGHT
            if label >= 0:
                taken.add(label)
    return verdicts


def tally(measure: Measure, found: Detections, objects: Objects, category_count: int) -> Tally:
    """One photo. `found` is best first, and its classes are places in the data set's categories."""
    verdicts = claim(find_fits(measure, found, objects), np.arange(len(found)), len(found))
    members = objects.categories[~objects.crowds], found.classes[verdicts != NOT_COUNTED], found.classes[verdicts > 0]
    labels, counted, right = (np.bincount(each, minlength=category_count) for each in members)
    return Tally(labels, counted, right, np.abs(counted - labels), 1)


def no_tally(category_count: int) -> Tally:
    nothing = np.zeros(category_count, int)
    return Tally(nothing, nothing, nothing, nothing, 0)


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None
