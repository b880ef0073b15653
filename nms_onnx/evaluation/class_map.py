"""Which categories of a data set are scored, and which of them each class of a model stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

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
    counted_as: np.ndarray  # for each category, the one that its labels count for: another where classes are merged
    names: list[str]  # for each category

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
        objects = objects.take(np.flatnonzero(self.scored[objects.categories]))
        return objects._replace(categories=self.counted_as[objects.categories])


def map_classes(models: Sequence[EvalModel], data: DataSet, chosen: Sequence[str] | None = None) -> list[ClassMap]:
    """Return a map for each model. All are scored on the classes `chosen`, or else on those that any of them has."""
    all_indices = [_list_categories(model, data) for model in models]
    own_indices = [_drop_unreturned(model, indices) for model, indices in zip(models, all_indices, strict=True)]
    wanted = [index for name in chosen or () for index in _find_categories(name, models, all_indices, data)]
    everything = np.arange(len(data.categories))
    scored = np.isin(everything, wanted if chosen else [index for own in own_indices for each in own for index in each])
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
        has = np.isin(everything, [index for each in indices for index in each])
        notes, left_out, lacking = [], labelled & ~scored, labelled & scored & ~has
        if left_out.any() and not chosen:
            notes.append(f"the figures leave out labelled classes that no model here has: {describe(left_out)}.")
        if lacking.any():
            notes.append(
                Message("it lacks classes whose labels count as missed: {}. See {--classes}.", describe(lacking))
            )
        if not can_match_by_name(data, structs.replace(model.record, names=model.record.network_names)):
            notes.append("with no class names to compare, classes are matched to the labels by their numbers.")
        maps.append(_map_one(model, indices, data, scored, notes))
    return maps


def _list_categories(model: EvalModel, data: DataSet) -> list[list[int]]:
    """Return the categories of each class. A merged class has that of its own name, and those of its members."""
    record, index_of = model.record, {category: index for index, category in enumerate(data.categories)}
    groups, own = record.settings.groups, match_names(data, record.names or ())
    try:
        matches = match_categories(data, structs.replace(record, names=record.network_names), model.name)
    except InputError:
        if not (groups.merged and own):
            raise
        matches = {}
    merged = {group.members for group in groups.merged}
    found = [
        [own.get(number) if members in merged else None, *map(matches.get, members)]
        for number, members in enumerate(groups.list_members(model.head.scores.classes or 1))
    ]
    return [[index_of[category] for category in each if category] for each in found]


def _drop_unreturned(model: EvalModel, categories: list[list[int]]) -> list[list[int]]:
    """A model that was written with --classes returns no others."""
    kept = model.record.settings.classes
    return [each if kept is None or str(number) in kept else [] for number, each in enumerate(categories)]


def _map_one(
    model: EvalModel, categories: list[list[int]], data: DataSet, scored: np.ndarray, notes: list[str]
) -> ClassMap:
    """All the `categories` of one class count as its first, under the name of that class."""
    counted_as, names = np.arange(len(scored)), [str(category) for category in data.categories]
    indices, scored = np.full(len(categories), -1), scored.copy()
    merged = {group.name for group in model.record.settings.groups.merged}
    for number, own in enumerate(categories):
        if scored[own].any():
            indices[number], counted_as[own], scored[own] = own[0], own[0], True
            if model.record.names and (name := model.record.names[number]) in merged:
                notes.append(f"labels of {', '.join(names[index] for index in dict.fromkeys(own))} count as {name}.")
                names[own[0]] = name
    return ClassMap(indices, scored, notes, counted_as, names)


def _find_categories(
    name: str, models: Sequence[EvalModel], all_indices: list[list[list[int]]], data: DataSet
) -> set[int]:
    """Return the categories that one word of --classes means: by the labels' name, or as the models read it."""
    if not name.isdecimal() and (named := match_names(data, [name])):
        return {data.categories.index(named[0])}
    found, errors = set[tuple[int, ...]](), []
    for model, indices in zip(models, all_indices, strict=True):
        try:
            numbers = number_classes(Settings(classes=(name,)), model.record.names, len(indices)).mentioned_classes
            found.update(tuple(indices[number]) for number in numbers)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(models):
        raise errors[0]
    if len(found - {()}) > 1:
        raise InputError(
            Message("{--classes}: {!r} is not the same class in all these models. Give its name in the labels.", name)
        )
    return {index for each in found for index in each}
