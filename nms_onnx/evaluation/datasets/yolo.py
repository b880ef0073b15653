"""YOLO labels: a text file for each photo, with a row for each object, in fractions of the photo's width and height."""

import os
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError
from nms_onnx.core.files import read_text
from nms_onnx.evaluation.datasets.dataset import Category, DataSet, Objects, Outline, Size, SkippedLabels, bounds
from nms_onnx.evaluation.datasets.matching import path_key

_BODY_SHARE = 0.53  # of its box that a person fills, which CrowdPose and Ultralytics assume where there is no mask

LabelFolders = Callable[[Path], list[Path]]  # from a photo's folder to those that may hold its labels
KeypointShape = tuple[int, int] | None  # the number of points, and of values for each


class _Row(NamedTuple):
    number: int  # of its class
    box: list[float]  # left, top, width, height
    polygon: np.ndarray | None = None  # [points,2]; a rotated box has four
    keypoints: np.ndarray | None = None  # [P,3]


def read_yolo_labels(
    source: Path,
    photos: Sequence[Path],
    folders: LabelFolders,
    names: Mapping[int, str | None],
    other_files: Sequence[Path],
    notes: list[str],
    keypoint_shape: KeypointShape = None,
) -> DataSet:
    """Check every label file now, so that a bad one stops no long run. Each is read again when its photo is scored.

    `source` names the data set in messages. If `names` is empty, the classes run up to the highest number in a row.
    """
    find, skipped = _make_label_finder(folders), SkippedLabels(source)
    label_counts, polygons, unlabelled = Counter[int](), 0, 0
    for file in map(find, photos):
        unlabelled += file is None
        for row in _read_rows(file, names, keypoint_shape, skipped):
            label_counts[row.number] += 1
            polygons += row.polygon is not None
    if unlabelled == len(photos):
        expected = folders(photos[0].parent)[0] / f"{photos[0].stem}.txt"
        raise InputError(f"no photo of {source} has a label file. That of {photos[0].name} belongs at {expected}.")
    if unlabelled:
        notes.append(f"{unlabelled:,} of the {len(photos):,} photos have no label file, so they count as empty scenes.")
    notes += skipped.report(label_counts.total())
    names = names or dict.fromkeys(range(max(label_counts, default=0) + 1))
    indices = {number: index for index, number in enumerate(names)}

    def read_objects(photo: Path, size: Size) -> Objects:
        return _to_pixels(_read_rows(find(photo), indices, keypoint_shape, SkippedLabels(source)), indices, size)

    return DataSet(
        [Category(number, name, label_counts[number]) for number, name in names.items()],
        photos,
        read_objects,
        lambda: chain(other_files, photos, filter(None, map(find, photos))),
        notes,
        skipped.count,
        has_outlines=2 * polygons > label_counts.total(),
        keypoint_count=keypoint_shape[0] if keypoint_shape else 0,
        keypoint_area_share=_BODY_SHARE,
    )


def _make_label_finder(folders: LabelFolders) -> Callable[[Path], Path | None]:
    """Return a function from a photo to its label file, whose name may differ in letter case or in its accents."""
    folders = lru_cache(8)(folders)

    @lru_cache(8)
    def spellings(folder: Path) -> dict[str, str]:
        return {path_key(file.name): file.name for file in folder.glob("*")}

    def find(photo: Path) -> Path | None:
        name = f"{photo.stem}.txt"
        for folder in folders(photo.parent):
            if os.path.lexists(folder / name):
                return folder / name
            if path_key(name) in spellings(folder):
                return folder / spellings(folder)[path_key(name)]
        return None

    return find


def _read_rows(file: Path | None, classes: Container[int], shape: KeypointShape, skipped: SkippedLabels) -> list[_Row]:
    rows: dict[tuple[float, ...], _Row] = {}
    for number, line in enumerate(read_text(file, "label file").splitlines() if file else (), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        try:
            values = _parse_numbers(words)
            if values in rows:
                skipped.add(f"{file}, line {number}", "it repeats an earlier line", harmless=True)
            else:
                rows[values] = _parse_row(values, classes, shape)
        except ValueError as error:
            skipped.add(f"{file}, line {number}", error)
        limits.enforce(f"the number of labels in {file}", len(rows), limits.MAX_LABELS)
    return list(rows.values())


def _to_pixels(rows: list[_Row], category_indices: Mapping[int, int], size: Size) -> Objects:
    boxes = np.reshape([row.box for row in rows], (-1, 4)) * [*size, *size]
    areas = boxes[:, 2] * boxes[:, 3]
    outlines: list[Outline | None] = [None] * len(rows)
    for index, row in enumerate(rows):
        if row.polygon is not None:
            polygon = row.polygon * size
            x, y = polygon.T
            outlines[index], areas[index] = [polygon], abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    keypoints = [None if row.keypoints is None else row.keypoints * [*size, 1] for row in rows]
    categories = np.array([category_indices[row.number] for row in rows], int)
    return Objects(categories, boxes, areas, np.zeros(len(rows), bool), outlines, keypoints)


def _parse_numbers(words: list[str]) -> tuple[float, ...]:
    try:
        return tuple(map(float, words))
    except ValueError:
        raise ValueError("it is not numbers with decimal points and spaces between, like `0 0.5 0.5 0.2 0.3`") from None


def _parse_row(values: tuple[float, ...], classes: Container[int], shape: KeypointShape) -> _Row:
    """Read a box, a box with keypoints, or a polygon. If `classes` is empty, any class number will do."""
    number, *rest = values
    if not (number.is_integer() and 0 <= number < limits.MAX_CLASSES):
        raise ValueError(f"{number:g} is not a class number")
    if classes and int(number) not in classes:
        raise ValueError(f"the data set has no class {number:g}")
    points, width = shape or (0, 0)
    if len(rest) == 4:
        return _Row(int(number), _parse_box(rest))
    if len(rest) == 4 + points * width:
        return _Row(int(number), _parse_box(rest[:4]), keypoints=_parse_keypoints(np.reshape(rest[4:], (-1, width))))
    if shape:
        raise ValueError(f"it has {len(values)} numbers, where `kpt_shape` asks for {5 + points * width}")
    marks_visibility = len(rest) % 3 == 1 and 2 in rest[6::3]
    if len(rest) < 6 or len(rest) % 2 or marks_visibility:
        raise ValueError(
            f"its {len(values)} numbers are neither a box (5) nor a polygon. Keypoints need `kpt_shape` in data.yaml"
        )
    _check_fractions(rest)
    polygon = np.reshape(rest, (-1, 2))
    return _Row(int(number), _require_area(bounds(polygon.clip(0, 1))), polygon)


def _parse_box(values: list[float]) -> list[float]:
    """Turn a centre and a size into left, top, width and height, clipped to the photo as detections are."""
    _check_fractions(values)
    x, y, width, height = values
    left, top = max(x - width / 2, 0), max(y - height / 2, 0)
    return _require_area([left, top, min(x + width / 2, 1) - left, min(y + height / 2, 1) - top])


def _parse_keypoints(points: np.ndarray) -> np.ndarray:
    _check_fractions(points[:, :2].ravel().tolist())
    return points if points.shape[1] == 3 else np.column_stack([points, (points >= 0).all(axis=1)])


def _check_fractions(values: list[float]) -> None:
    for value in values:
        if not -1 <= value <= 2:  # a corner may stick out of the photo
            raise ValueError(f"{value:g} is not in 0..1 units: YOLO labels are fractions of the photo, not pixels")


def _require_area(box: list[float]) -> list[float]:
    if min(box[2:]) <= 0:
        raise ValueError("its box has no area inside the photo")
    return box
