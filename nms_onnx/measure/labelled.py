"""A model's detections beside the labels of the same photos, both in terms of the data set's categories."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nms_onnx.base.errors import InputError
from nms_onnx.datasets.dataset import DataSet, Objects, Size
from nms_onnx.datasets.matching import can_match_by_name, match_categories
from nms_onnx.measure.subjects import Subject
from nms_onnx.runtime.detections import Detections


@dataclass(frozen=True)
class ClassMap:
    """`places` gives, for each of a model's classes, its place in the data set's categories, or -1."""

    places: np.ndarray
    scored: np.ndarray  # bool, for each category

    def detections(self, found: Detections) -> Detections:
        places = self.places[found.classes]
        return replace(found, classes=places) if (places >= 0).all() else self.detections(found[places >= 0])

    def objects(self, objects: Objects) -> Objects:
        return objects.take(np.flatnonzero(self.scored[objects.categories]))


def class_maps(subjects: Sequence[Subject], data: DataSet) -> list[ClassMap]:
    """One for each model, over the categories that all of them have."""
    known = [_places(subject, data) for subject in subjects]
    shared = set.intersection(*(set(places.tolist()) for places in known))
    scored = np.isin(np.arange(len(data.categories)), list(shared))
    if not any(category.label_count for category, counts in zip(data.categories, scored, strict=True) if counts):
        whose = "the model's classes" if len(subjects) == 1 else "the classes that all these models have"
        raise InputError(f"there is no labelled object of {whose}. Use other labels, or other models.")
    return [ClassMap(np.where(scored[places], places, -1), scored) for places in known]


def class_notes(subject: Subject, classes: ClassMap, data: DataSet) -> Iterator[str]:
    absent = [
        str(each)
        for each, scored in zip(data.categories, classes.scored, strict=True)
        if each.label_count and not scored
    ]
    if absent:
        yield f"the figures leave out labelled classes that a model lacks: {len(absent)}, such as {absent[0]!r}."
    if not can_match_by_name(data, subject.record):
        yield "with no class names to compare, classes are matched to the labels by their numbers."


def photo_labels(
    data: DataSet, classes: ClassMap, photo: Path, size: Size, unusable: Callable[[str], object]
) -> Objects | None:
    try:
        return classes.objects(data.objects(photo, size))
    except InputError as error:
        unusable(str(error))
        return None


def check_scored(photos: int, labels: int, skipped: Sequence[str]) -> None:
    if not photos:
        raise InputError(f"no photo could be used. The first: {skipped[0]}")
    if not labels:
        raise InputError("these photos have no labelled object of the model's classes. Use other photos or labels.")


def _places(subject: Subject, data: DataSet) -> np.ndarray:
    place_of = {category: place for place, category in enumerate(data.categories)}
    places, kept = np.full(subject.head.scores.classes or 1, -1), subject.record.settings.classes
    for number, category in match_categories(data, subject.record, subject.name).items():
        if kept is None or str(number) in kept:
            places[number] = place_of[category]
    return places
