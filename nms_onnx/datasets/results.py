"""Detections as a COCO results file, written as they come so that memory stays flat."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike
from nms_onnx.datasets.labels import Id, match_categories, match_photos, read_labels
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.masks import Crop


class Ids(NamedTuple):
    images: Mapping[Path, Id]
    categories: Mapping[int, Id] | None = None  # None: the class numbers. A class that is missing here is left out.


def choose_ids(photos: Sequence[Path], detector: Detector, labels: PathLike | None) -> Ids:
    """The ids of a label file. Without one, photos go by the numbers that name them, as in COCO, or else from 1."""
    if labels is None:
        numbers = [int(photo.stem) for photo in photos if photo.stem.isdecimal()]
        usable = len(set(numbers)) == len(photos) and max(numbers) < 2**53
        return Ids(dict(zip(photos, numbers if usable else range(1, len(photos) + 1), strict=True)))
    listed = read_labels(labels)
    pictures = match_photos(listed, photos, labels)
    if unlisted := [photo for photo in photos if photo not in pictures]:
        raise InputError(f"{unlisted[0]} is not listed in {labels}. Give only listed photos, or leave out --labels.")
    categories = match_categories(listed, detector.record, detector.label)
    return Ids({photo: each.id for photo, each in pictures.items()}, {n: each.id for n, each in categories.items()})


class ResultsWriter:
    """Writes a JSON list with one detection on each line."""

    def __init__(self, stream: BinaryIO, ids: Ids) -> None:
        self._stream, self._ids, self._separator = stream, ids, b"\n"
        stream.write(b"[")

    def add(self, photo: Path, found: Detections) -> None:
        for entry in _entries(photo, found, self._ids):
            self._stream.write(self._separator + json.dumps(entry).encode())
            self._separator = b",\n"

    def finish(self) -> None:
        self._stream.write(b"\n]\n")


def holds_results(path: Path) -> bool:
    """Whether a file is empty or begins as ResultsWriter's do."""
    with path.open("rb") as stream:
        start = stream.read(16)
    return not start or start.startswith((b'[\n{"image_id"', b"[\n]"))


def coco_boxes(found: Detections) -> np.ndarray:
    """[N,4] left, top, width, height."""
    boxes = found.xyxy.astype(np.float64)
    return np.hstack([np.minimum(boxes[:, :2], boxes[:, 2:]), np.abs(boxes[:, 2:] - boxes[:, :2])])


def run_lengths(crop: Crop, size: tuple[int, int]) -> list[int]:
    """COCO's uncompressed RLE of a mask in a photo of `size`: runs of 0 and 1 in turn, column by column."""
    width, height = size
    column, row = np.nonzero(np.diff(crop.pixels.T, axis=1, prepend=False, append=False))
    edges, times = np.unique((column + crop.left) * height + row + crop.top, return_counts=True)
    edges = edges[(times == 1) & (edges < width * height)]  # a run that goes on in the next column has no edge there
    return np.diff(edges, prepend=0, append=width * height).tolist()


def _entries(photo: Path, found: Detections, ids: Ids) -> Iterator[dict[str, Any]]:
    rows = zip(
        found.classes.tolist(), found.labels, _rounded(coco_boxes(found)), _rounded(found.scores, 5), strict=True
    )
    corners = found.corners
    for index, (number, name, box, score) in enumerate(rows):
        category = number if ids.categories is None else ids.categories.get(number)
        if category is None:
            continue
        entry = {"image_id": ids.images[photo], "file_name": photo.as_posix(), "category_id": category}
        entry |= {"category_name": name, "bbox": box, "score": score}
        if found.rotated:
            entry["rotated_box"] = _rounded(found.boxes[index], 4)
            entry["segmentation"] = [_rounded(corners[index].ravel())]
        if found.keypoints is not None:
            points = found.keypoints[index]
            entry["keypoints"] = _rounded(np.pad(points, [(0, 0), (0, 3 - points.shape[1])], constant_values=1).ravel())
        if found.masks is not None:
            size = found.masks.size
            entry["segmentation"] = {"size": size[::-1], "counts": run_lengths(found.masks[index], size)}
        yield entry | {"inexact": True} if found.inexact else entry


def _rounded(values: np.ndarray, digits: int = 2) -> Any:
    """Plain numbers for JSON, which has no NaN or infinity."""
    return np.nan_to_num(values).astype(np.float64).round(digits).tolist()
