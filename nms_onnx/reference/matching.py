"""Pairing the rows of two lists one to one, as every comparison of two sets of detections needs."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from nms_onnx.reference.overlap import Measure, iou, probiou

SURE = 0.5  # reports count the detections above this score apart
_SAME_BOX = 0.5  # IoU


class Rows(Protocol):
    @property
    def boxes(self) -> np.ndarray: ...
    @property
    def scores(self) -> np.ndarray: ...
    @property
    def classes(self) -> np.ndarray: ...


def match_rows(affinities: Iterable[np.ndarray]) -> np.ndarray:
    """For each wanted row, the index of its partner, or -1.

    `affinities` holds, for each wanted row in turn, its likeness to every row that was found. Each takes the free
    one that it is most like. A likeness of 0 is no match.
    """
    partners: list[int] = []
    for row in affinities:
        free = row.astype(np.float32)
        free[[partner for partner in partners if partner >= 0]] = 0
        partners.append(int(free.argmax()) if free.max(initial=0) > 0 else -1)
    return np.array(partners, int)


def match_detections(wanted: Rows, found: Rows, likeness: Measure, score_gap: float | np.ndarray = 1) -> np.ndarray:
    """As `match_rows`. Partners share a class, have scores at most `score_gap` apart, and boxes of some `likeness`."""
    rows = zip(wanted.boxes, wanted.scores, wanted.classes, np.broadcast_to(score_gap, len(wanted.boxes)), strict=True)
    return match_rows(
        likeness(box, found.boxes) * ((found.classes == label) & (np.abs(found.scores - score) <= gap))
        for box, score, label, gap in rows
    )


def count_matches(expected: Rows, got: Rows) -> int:
    """Each expected detection, best first, takes the free one of its class that it overlaps most."""

    def likeness(box: np.ndarray, others: np.ndarray) -> np.ndarray:
        overlaps = (probiou if len(box) == 5 else iou)(box, others)
        return np.where(overlaps >= _SAME_BOX, overlaps, 0)

    return int((match_detections(expected, got, likeness) >= 0).sum())


def nearness(absolute: float = np.inf, relative: float = 0) -> Measure:
    """A likeness that is highest for equal boxes, and 0 where a coordinate differs by more than the tolerance."""

    def measure(box: np.ndarray, others: np.ndarray) -> np.ndarray:
        gaps = np.abs(others[:, : len(box)] - box).max(axis=1, initial=0)
        return np.where(gaps <= absolute + relative * np.abs(box).max(), 1 / (1e-6 + gaps), 0)

    return measure
