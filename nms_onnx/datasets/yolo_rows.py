"""One YOLO label file: a row for each object, in fractions of the photo's width and height."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from nms_onnx.base import limits
from nms_onnx.base.files import read_text
from nms_onnx.datasets.dataset import Faults, Objects, Outline, Size, bounds, enclosed_area


class RowForm(NamedTuple):
    """What the rows of a data set may hold."""

    classes: frozenset[int] | None = None  # None: any
    keypoints: tuple[int, int] | None = None  # points, and values of each


class LabelRow(NamedTuple):
    number: int
    box: list[float]  # left, top, width, height
    polygon: np.ndarray | None = None  # [points,2]; a rotated box has four
    keypoints: np.ndarray | None = None  # [P,3]


def read_rows(path: Path, form: RowForm, faults: Faults) -> list[LabelRow]:
    rows: dict[tuple[float, ...], LabelRow] = {}
    for number, line in enumerate(read_text(path, "label file").splitlines(), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        try:
            values = _numbers(words)
            if values in rows:
                faults.add(f"{path}, line {number}", "it repeats an earlier line", harmless=True)
            else:
                rows[values] = _row(values, form)
        except ValueError as error:
            faults.add(f"{path}, line {number}", error)
        limits.enforce(f"the number of labels in {path}", len(rows), limits.MAX_LABELS)
    return list(rows.values())


def in_pixels(rows: list[LabelRow], places: dict[int, int], size: Size) -> Objects:
    boxes = np.reshape([row.box for row in rows], (-1, 4)) * [*size, *size]
    areas = boxes[:, 2] * boxes[:, 3]
    outlines: list[Outline | None] = []
    for index, row in enumerate(rows):
        outlines.append(None if row.polygon is None else [row.polygon * size])
        if row.polygon is not None:
            areas[index] = enclosed_area(row.polygon * size)
    keypoints = [None if row.keypoints is None else row.keypoints * [*size, 1] for row in rows]
    categories = np.array([places[row.number] for row in rows], int)
    return Objects(categories, boxes, areas, np.zeros(len(rows), bool), outlines, keypoints)


def _numbers(words: list[str]) -> tuple[float, ...]:
    try:
        return tuple(map(float, words))
    except ValueError:
        raise ValueError("it is not numbers with decimal points and spaces between, like `0 0.5 0.5 0.2 0.3`") from None


def _row(values: tuple[float, ...], form: RowForm) -> LabelRow:
    number, *rest = values
    if not (number.is_integer() and 0 <= number < limits.MAX_CLASSES):
        raise ValueError(f"{number:g} is not a class number")
    if form.classes is not None and int(number) not in form.classes:
        raise ValueError(f"the data set has no class {number:g}")
    points, width = form.keypoints or (0, 0)
    if len(rest) == 4:
        return LabelRow(int(number), _box(rest))
    if len(rest) == 4 + points * width:
        return LabelRow(int(number), _box(rest[:4]), keypoints=_keypoints(np.reshape(rest[4:], (points, width))))
    if form.keypoints:
        raise ValueError(f"it has {len(values)} numbers, where `kpt_shape` asks for {5 + points * width}")
    marks_visibility = len(rest) % 3 == 1 and 2 in rest[6::3]
    if len(rest) < 6 or len(rest) % 2 or marks_visibility:
        raise ValueError(
            f"its {len(values)} numbers are neither a box (5) nor a polygon. Keypoints need `kpt_shape` in data.yaml"
        )
    _check_fractions(rest)
    polygon = np.reshape(rest, (-1, 2))
    return LabelRow(int(number), _with_area(bounds(polygon.clip(0, 1))), polygon)


def _box(values: list[float]) -> list[float]:
    """Cut off at the photo's edges, as detections are."""
    _check_fractions(values)
    x, y, width, height = values
    left, top = max(x - width / 2, 0), max(y - height / 2, 0)
    return _with_area([left, top, min(x + width / 2, 1) - left, min(y + height / 2, 1) - top])


def _keypoints(points: np.ndarray) -> np.ndarray:
    _check_fractions(points[:, :2].ravel().tolist())
    return points if points.shape[1] == 3 else np.column_stack([points, (points >= 0).all(axis=1)])


def _check_fractions(values: list[float]) -> None:
    for value in values:
        if not -1 <= value <= 2:  # a corner may stick out of the photo
            raise ValueError(f"{value:g} is not in 0..1 units: YOLO labels are fractions of the photo, not pixels")


def _with_area(box: list[float]) -> list[float]:
    if min(box[2:]) <= 0:
        raise ValueError("its box has no area inside the photo")
    return box
