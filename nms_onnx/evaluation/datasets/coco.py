"""Reading a COCO label file."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike, read_text
from nms_onnx.evaluation.datasets.dataset import (
    Category,
    DataSet,
    Id,
    Objects,
    Outline,
    RunLengths,
    Size,
    SkippedLabels,
    bounds,
)
from nms_onnx.evaluation.datasets.matching import match_photos

_Coordinate = Annotated[float, Meta(ge=-1e6, le=1e6)]
_NOT_A_NUMBER = re.compile(r"(?<=[\[,:\s])-?(?:NaN|Infinity)(?=\s*[,\]}])")  # Python writes these, and JSON has none


class _Image(Struct, frozen=True):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(Struct, frozen=True):
    id: Id
    name: str | int
    supercategory: object = None


class _File(Struct, frozen=True):
    images: list[_Image]
    categories: list[_Category]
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
            box = bounds(np.vstack(outline))
        else:
            raise ValueError("it has no `bbox`")
        if len(box) != 4:
            raise ValueError(f"its `bbox` has {len(box)} numbers instead of left, top, width and height")
        if min(box[2:]) <= 0:
            raise ValueError("its box has no area")
        return box

    def count_points(self) -> int:
        count, rest = divmod(len(self.keypoints or ()), 3)
        return 0 if rest else count


_decode_annotation = msgspec.json.Decoder(_Annotation, strict=False).decode


def read_coco(path: PathLike, photos: Sequence[Path], notes: Sequence[str] = ()) -> tuple[DataSet, dict[Path, Id]]:
    """Return the data set of those `photos` that the file lists, and the image id of each.

    Ids are compared as text, since tools differ on whether they quote them.
    """
    file = _read_file(path)
    indices = {str(each.id): index for index, each in enumerate(file.categories)}
    widths = {str(each.id): each.width for each in file.images}
    annotations: dict[str, list[tuple[int, Raw]]] = {key: [] for key in widths}  # each with its category's index
    skipped, seen = SkippedLabels(path), Counter[str]()
    label_counts, point_counts = Counter[int](), Counter[int]()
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
            point_counts[each.count_points()] += 1
            seen["outline"] += bool(each.segmentation)
            seen["fraction"] += max(left, top, width, height) <= 1.01
            seen["corners"] += left < width <= (widths[image] or 0) + 1 and top < height
            seen["outside"] += left + width > 1.1 * (widths[image] or np.inf)
    usable = label_counts.total()
    notes = [*skipped.report(usable), *notes]
    _check_units(path, seen, usable)
    most = max(map(len, annotations.values()), default=0)
    limits.enforce(f"the number of labels of one photo in {path}", most, limits.MAX_LABELS)
    by_name = {each.file_name: each for each in file.images}
    matches = match_photos([each.file_name for each in file.images], photos, path)
    images = {photo: by_name[name] for photo, name in matches.items()}
    if len(images) < len(file.images):
        notes.append(f"only {len(images):,} of the {len(file.images):,} labelled photos are present.")
    data = DataSet(
        _make_categories(file.categories, label_counts),
        list(images),
        lambda photo, size: _read_objects(annotations[str(images[photo].id)], images[photo], photo, size),
        lambda: [Path(path), *photos],
        notes,
        skipped.count,
        has_outlines=2 * seen["outline"] > usable,
        keypoint_count=next((count for count, _ in point_counts.most_common() if count), 0),
    )
    return data, {photo: image.id for photo, image in images.items()}


def _read_objects(annotations: list[tuple[int, Raw]], image: _Image, photo: Path, size: Size) -> Objects:
    labelled_at = (image.width or size[0], image.height or size[1])
    if labelled_at != size:
        raise InputError(
            f"{photo} is {size[0]}x{size[1]} once upright, but was labelled at {labelled_at[0]:g}x"
            f"{labelled_at[1]:g}. Use the photo as it was labelled, without resizing or EXIF rotation."
        )
    found = [_decode_annotation(text) for _, text in annotations]
    boxes = np.reshape([each.box() for each in found], (-1, 4))
    areas = np.array([each.area or 0 for each in found], float)
    return Objects(
        np.array([index for index, _ in annotations], int),
        boxes,
        np.where((areas > 0) & (areas < limits.MAX_PHOTO_PIXELS), areas, boxes[:, 2] * boxes[:, 3]),
        np.array([bool(each.iscrowd) for each in found], bool),
        [each.outline() for each in found],
        [np.reshape(each.keypoints or [], (-1, 3)) if each.count_points() else None for each in found],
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
            f"{path} is not a usable COCO label file: {error}. "
            + Message(
                "Export the labels as COCO JSON, with `images`, `annotations` and `categories`, or give a YOLO "
                "data.yaml as {--data}."
            )
        ) from error
    return file


def _check_units(path: PathLike, seen: Counter[str], usable: int) -> None:
    if 2 * seen["fraction"] > usable:
        raise InputError(
            f"the boxes of {path} are in 0..1 units, as YOLO's are, but COCO's are in pixels. "
            + Message("Multiply them by each photo's width and height, or give the YOLO data set as {--data}.")
        )
    if seen["corners"] == usable and 10 * seen["outside"] > usable:
        raise InputError(
            f"the boxes of {path} run past their photos, and look like x1, y1, x2, y2. "
            "Write each `bbox` as left, top, width, height."
        )


def _make_categories(listed: list[_Category], counts: Counter[int]) -> list[Category]:
    parents = {str(each.supercategory) for each in listed if each.supercategory != each.name}
    parents |= {str(each.name) for index, each in enumerate(listed) if counts[index]}
    return [
        Category(each.id, str(each.name), counts[index], placeholder=not counts[index] and each.name in parents)
        for index, each in enumerate(listed)
    ]
