"""Which categories of a data set are scored, and which of them each class of a model stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.evaluation.datasets.dataset import DataSet, Objects, Size
from nms_onnx.evaluation.datasets.matching import can_match_by_name, match_categories, match_names
from nms_onnx.evaluation.models import EvalModel
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.names import number_classes
from nms_onnx.spec.settings import Settings


@dataclass(frozen=True)
class ClassMap:
    categories: np.ndarray  # for each class of the model, the index of its category, or -1 if it is not scored
    scored: np.ndarray  # bool, for each category
    notes: list[str]

    def select_detections(self, found: Detections) -> Detections:
        """Return the detections that are scored, with categories in place of their classes."""
        is_scored = self.categories[found.classes] >= 0
        found = found if is_scored.all() else found[is_scored]
        return replace(found, classes=self.categories[found.classes])

    def read_objects(self, data: DataSet, photo: Path, size: Size, skipped: list[str]) -> Objects | None:
        """Return the labels of a photo that are scored. If they cannot be used, add the reason to `skipped`."""
        try:
            objects = data.objects(photo, size)
        except InputError as error:
            skipped.append(str(error))
            return None
        return objects.take(np.flatnonzero(self.scored[objects.categories]))


def map_classes(models: Sequence[EvalModel], data: DataSet, chosen: Sequence[str] | None = None) -> list[ClassMap]:
    """Return a map for each model. All are scored on the classes `chosen`, or else on those that any of them has."""
    all_indices = [_index_categories(model, data) for model in models]
    own_indices = [_drop_unreturned(model, indices) for model, indices in zip(models, all_indices, strict=True)]
    wanted = [index for name in chosen or () for index in _find_categories(name, models, all_indices, data)]
    everything = np.arange(len(data.categories))
    scored = np.isin(everything, wanted if chosen else np.concatenate(own_indices))
    labelled = np.array([each.label_count > 0 for each in data.categories])
    if not (labelled & scored).any():
        whose = (
            Message("{--classes}") if chosen else "the model's classes" if len(models) == 1 else "these models' classes"
        )
        raise InputError(f"there is no labelled object of {whose}. Use other labels, or other classes.")

    def describe(which: np.ndarray) -> str:
        return f"{which.sum()}, such as {str(data.categories[int(which.argmax())])!r}"

    maps = []
    for model, indices in zip(models, own_indices, strict=True):
        notes, left_out, lacking = [], labelled & ~scored, labelled & scored & ~np.isin(everything, indices)
        if left_out.any() and not chosen:
            notes.append(f"the figures leave out labelled classes that no model here has: {describe(left_out)}.")
        if lacking.any():
            notes.append(
                Message("it lacks classes whose labels count as missed: {}. See {--classes}.", describe(lacking))
            )
        if not can_match_by_name(data, model.record):
            notes.append("with no class names to compare, classes are matched to the labels by their numbers.")
        maps.append(ClassMap(np.where(scored[indices], indices, -1), scored, notes))
    return maps


def _index_categories(model: EvalModel, data: DataSet) -> np.ndarray:
    index_of = {category: index for index, category in enumerate(data.categories)}
    indices = np.full(model.head.scores.classes or 1, -1)
    for number, category in match_categories(data, model.record, model.name).items():
        indices[number] = index_of[category]
    return indices


def _drop_unreturned(model: EvalModel, indices: np.ndarray) -> np.ndarray:
    """A model that was written with --classes returns no others."""
    kept = model.record.settings.classes
    return indices if kept is None else np.where(np.isin(np.arange(len(indices)), list(map(int, kept))), indices, -1)


def _find_categories(name: str, models: Sequence[EvalModel], all_indices: list[np.ndarray], data: DataSet) -> set[int]:
    """Return the category, if any, that one word of --classes means: by the labels' name, or as the models read it."""
    if not name.isdecimal() and (named := match_names(data, [name])):
        return {data.categories.index(named[0])}
    found, errors = set[int](), []
    for model, indices in zip(models, all_indices, strict=True):
        try:
            numbers = number_classes(Settings(classes=(name,)), model.record.names, len(indices)).mentioned_classes
            found.update(indices[numbers].tolist())
        except InputError as error:
            errors.append(error)
    if len(errors) == len(models):
        raise errors[0]
    if len(found - {-1}) > 1:
        raise InputError(
            Message("{--classes}: {!r} is not the same class in all these models. Give its name in the labels.", name)
        )
    return found
