"""Reading a COCO label file."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike, read_text
from nms_onnx.datasets.dataset import Category, Id, Objects, Outline, RunLengths, Size, SkippedLabels, bounding_box

_Coordinate = Annotated[float, Meta(ge=-1e6, le=1e6)]
_NOT_A_NUMBER = re.compile(r"(?<=[\[,:\s])-?(?:NaN|Infinity)(?=\s*[,\]}])")  # Python writes these, and JSON has none


class Picture(Struct, frozen=True):
    """An entry of `images`."""

    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _CategoryEntry(Struct, frozen=True):
    id: Id
    name: str | int
    supercategory: object = None


class _File(Struct, frozen=True):
    images: list[Picture]
    categories: list[_CategoryEntry]
    annotations: list[Raw] = []  # each is read alone, so that one bad one costs no other. A test set has none.


class _Annotation(Struct, frozen=True):
    image_id: Id
    category_id: Id
    bbox: list[_Coordinate] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: list[list[_Coordinate] | _Coordinate] | RunLengths | None = None
    keypoints: list[_Coordinate] | None = None

    def outline(self) -> Outline | None:
        if not isinstance(self.segmentation, list):
            return self.segmentation
        nested = [part for part in self.segmentation if isinstance(part, list)]
        parts = nested or [[value for value in self.segmentation if not isinstance(value, list)]]
        return [np.reshape(part, (-1, 2)) for part in parts if len(part) >= 6 and len(part) % 2 == 0] or None

    def box(self) -> list[float]:
        if self.bbox:
            box = self.bbox
        elif isinstance(outline := self.outline(), list):
            box = bounding_box(np.vstack(outline))
        else:
            raise ValueError("it has no `bbox`")
        if len(box) != 4:
            raise ValueError(f"its `bbox` has {len(box)} numbers instead of left, top, width and height")
        if min(box[2:]) <= 0:
            raise ValueError("its box has no area")
        return box


_decode_annotation = msgspec.json.Decoder(_Annotation, strict=False).decode


@dataclass(frozen=True)
class Labels:
    """The contents of a COCO file. Ids are compared as text, since tools differ on whether they quote them."""

    images: list[Picture]
    categories: list[Category]
    annotations: Mapping[str, list[tuple[int, Raw]]]  # by image id: an index into `categories`, and the JSON
    notes: list[str]
    skipped: int
    has_outlines: bool
    keypoint_count: int

    def objects(self, picture: Picture, photo: Path, size: Size) -> Objects:
        labelled_at = (picture.width or size[0], picture.height or size[1])
        if labelled_at != size:
            raise InputError(
                f"{photo} is {size[0]}x{size[1]} once upright, but was labelled at {labelled_at[0]:g}x"
                f"{labelled_at[1]:g}. Use the photo as it was labelled, without resizing or EXIF rotation."
            )
        stored = self.annotations[str(picture.id)]
        found = [_decode_annotation(text) for _, text in stored]
        boxes = np.reshape([each.box() for each in found], (-1, 4))
        areas = np.array([each.area or 0 for each in found], float)
        return Objects(
            np.array([index for index, _ in stored], int),
            boxes,
            np.where((areas > 0) & (areas < limits.MAX_PHOTO_PIXELS), areas, boxes[:, 2] * boxes[:, 3]),
            np.array([bool(each.iscrowd) for each in found], bool),
            [each.outline() for each in found],
            [np.reshape(each.keypoints or [], (-1, 3)) if _count_points(each) else None for each in found],
        )


def read_labels(path: PathLike) -> Labels:
    file = _read_file(path)
    indices = {str(each.id): index for index, each in enumerate(file.categories)}
    widths = {str(each.id): each.width for each in file.images}
    annotations: dict[str, list[tuple[int, Raw]]] = {key: [] for key in widths}
    skipped, seen = SkippedLabels(path), Counter[str]()
    label_counts, points = Counter[int](), Counter[int]()
    for number, text in enumerate(file.annotations):
        try:
            each = _decode_annotation(text)
            left, top, width, height = each.box()
        except (ValueError, RecursionError) as error:
            skipped.add(f"annotations[{number}]", error)
            continue
        image, category = str(each.image_id), str(each.category_id)
        if category not in indices:
            skipped.add(f"annotations[{number}]", f"its category id {category} is not listed")
        elif image not in annotations:
            skipped.add(f"annotations[{number}]", f"its image id {image} is not listed", harmless=True)
        else:
            annotations[image].append((indices[category], text))
            label_counts[indices[category]] += 1
            points[_count_points(each)] += 1
            seen["outline"] += bool(each.segmentation)
            seen["fraction"] += max(left, top, width, height) <= 1.01
            seen["corners"] += left < width <= (widths[image] or 0) + 1 and top < height
            seen["outside"] += left + width > 1.1 * (widths[image] or np.inf)
    usable = label_counts.total()
    notes = skipped.report(usable)
    _check_units(path, seen, usable)
    most = max(map(len, annotations.values()), default=0)
    limits.enforce(f"the number of labels of one photo in {path}", most, limits.MAX_LABELS)
    del points[0]
    keypoint_count = points.most_common(1)[0][0] if points else 0
    categories = _make_categories(file.categories, label_counts)
    return Labels(
        file.images, categories, annotations, notes, skipped.count, 2 * seen["outline"] > usable, keypoint_count
    )


def _read_file(path: PathLike) -> _File:
    text = read_text(path, "label file", limits.MAX_COCO_BYTES)
    if "NaN" in text or "Infinity" in text:
        text = _NOT_A_NUMBER.sub("null", text)
    try:
        file = msgspec.json.decode(text, type=_File, strict=False)
        for kind, entries in (("image", file.images), ("category", file.categories)):
            for key, count in Counter(str(entry.id) for entry in entries).items():
                if count > 1:
                    raise ValueError(f"the {kind} id {key} is listed twice")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a usable COCO label file: {error}. Export the labels as COCO JSON, with `images`, "
            "`annotations` and `categories`, or give a YOLO data.yaml as --data."
        ) from error
    return file


def _count_points(annotation: _Annotation) -> int:
    count, rest = divmod(len(annotation.keypoints or ()), 3)
    return 0 if rest else count


def _check_units(path: PathLike, seen: Counter[str], usable: int) -> None:
    if 2 * seen["fraction"] > usable:
        raise InputError(
            f"the boxes of {path} are in 0..1 units, as YOLO's are, but COCO's are in pixels. "
            "Multiply them by each photo's width and height, or give the YOLO data set as --data."
        )
    if seen["corners"] == usable and 10 * seen["outside"] > usable:
        raise InputError(
            f"the boxes of {path} run past their photos, and look like x1, y1, x2, y2. "
            "Write each `bbox` as left, top, width, height."
        )


def _make_categories(listed: list[_CategoryEntry], label_counts: Counter[int]) -> list[Category]:
    parents = {str(each.supercategory) for each in listed if each.supercategory != each.name}
    parents |= {str(each.name) for index, each in enumerate(listed) if label_counts[index]}
    return [
        Category(
            each.id, str(each.name), label_counts[index], placeholder=not label_counts[index] and each.name in parents
        )
        for index, each in enumerate(listed)
    ]
