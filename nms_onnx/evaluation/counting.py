"""Precision, recall, F1 and counting error: what a model gets right at the thresholds that it is deployed with."""

from dataclasses import dataclass

import numpy as np

from nms_onnx.core.errors import InputError


@dataclass(frozen=True)
class Quality:
    """Figures in which every object counts alike. The first three are percentages, or None for 0 of 0."""

    precision: float | None  # of the detections, those that are right
    recall: float | None  # of the labels, those that are found
    f1: float | None
    counting_error: float  # objects too many or too few in a photo, class by class, on average


@dataclass(frozen=True)
class Counts:
    """Sums over photos. Each array has one entry for each category."""

    labels: np.ndarray
    found: np.ndarray
    right: np.ndarray
    miscounted: np.ndarray
    photos: int

    @classmethod
    def zero(cls, category_count: int) -> "Counts":
        zeros = np.zeros(category_count, int)
        return cls(zeros, zeros, zeros, zeros, 0)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def quality(self, categories: int | slice = slice(None)) -> Quality:
        counts = self.labels, self.found, self.right, self.miscounted
        labels, found, right, miscounted = (int(np.sum(each[categories])) for each in counts)
        return Quality(*precision_recall_f1(right, found, labels), miscounted / max(self.photos, 1))


def count_objects(labels: np.ndarray, found: np.ndarray, right: np.ndarray, category_count: int, photos: int) -> Counts:
    """Count labels, detections and right detections. Each is given as its photo x `category_count` + its category."""
    keys, members = np.unique(np.concatenate([labels, found]), return_inverse=True)
    surplus = np.bincount(members, np.repeat([-1, 1], [len(labels), len(found)]))
    labels, found, right = (np.bincount(each % category_count, None, category_count) for each in (labels, found, right))
    return Counts(labels, found, right, np.bincount(keys % category_count, np.abs(surplus), category_count), photos)


def precision_recall_f1(right: int, found: int, labels: int) -> tuple[float | None, float | None, float | None]:
    return _percent(right, found), _percent(right, labels), _percent(2 * right, found + labels)


def check_scored(photos: int, labels: int, skipped: list[str]) -> None:
    if not photos:
        raise InputError(f"no photo could be used. The first: {skipped[0]}")
    if not labels:
        raise InputError("these photos have no labelled object of the model's classes. Use other photos or labels.")


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None
