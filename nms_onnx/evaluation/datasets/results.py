"""Detections as a COCO results file, written as they come so that memory stays flat."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike
from nms_onnx.evaluation.datasets.coco import read_coco
from nms_onnx.evaluation.datasets.dataset import Id
from nms_onnx.evaluation.datasets.matching import match_categories
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.masks import Crop
from nms_onnx.runtime.media.frames import Frame
from nms_onnx.runtime.media.sources import Source

# The blanks mark a file as ours. No JSON reader sees them, and a tool that writes the results again drops them.
_START, _END = b"[ \t \t", b"\n]\n"
_BITS = 5  # of a number in each letter
_MORE, _FIRST_LETTER = 32, 48
_MOST_LETTERS = 7  # enough for the pixel count of any photo


class Ids(NamedTuple):
    images: Mapping[Source, Id]
    categories: Mapping[int, Id] | None = None  # None: the class numbers. A class that is missing here is left out.


def choose_ids(photos: Sequence[Source], detector: Detector, labels: PathLike | None) -> Ids:
    """The ids of a label file. Without one, photos go by the numbers that name them, as in COCO, or else from 1."""
    files = [photo for photo in photos if isinstance(photo, Path)]
    if labels is None:
        numbers = [int(file.stem) for file in files if file.stem.isdecimal()]
        usable = len(set(numbers)) == len(photos) and max(numbers, default=0) < 2**52
        return Ids(dict(zip(photos, numbers if usable else range(1, len(photos) + 1), strict=True)))
    data, ids = read_coco(labels, files)
    if unlisted := [photo for photo in photos if photo not in ids]:
        raise InputError(
            Message("{} is not listed in {}. Give only listed photos, or leave out {--labels}.", unlisted[0], labels)
        )
    categories = match_categories(data, detector.record, detector.label)
    return Ids({photo: ids[photo] for photo in files}, {number: each.id for number, each in categories.items()})


class ResultsWriter:
    """Writes a JSON list with one detection on each line, and nothing at all until a photo or frame is added."""

    def __init__(self, stream: BinaryIO, ids: Ids) -> None:
        self.added = 0
        self._stream, self._ids = stream, ids
        self._ends = deque[int](maxlen=2)  # the file's size after each of the last photos that had detections
        self._last_id = max((each for each in ids.images.values() if isinstance(each, int)), default=0)

    def add_photo(self, photo: Source, found: Detections) -> None:
        origin: dict[str, Any] = {"image_id": self._ids.images[photo]}
        if isinstance(photo, Path):
            self._add(origin | {"file_name": photo.as_posix()}, found)
        else:
            self._add(origin | {"file_name": photo.path.as_posix(), "frame": photo.number}, found)

    def add_frame(self, video: str, frame: Frame, found: Detections) -> None:
        self._last_id += 1
        self._add({"image_id": self._last_id, "file_name": video, "frame": frame.number, "time": frame.time}, found)

    def finish(self) -> None:
        self._stream.write(_END if self._ends else _START + _END)
        self._stream.flush()

    def repair(self) -> bool:
        """End the list after the last whole photo, or after the one before if the disk has no room for that."""
        for end in reversed(self._ends or [0]):
            with suppress(OSError), Path(self._stream.name).open("r+b") as file:
                file.seek(end)
                file.write(_END if end else _START + _END)
                file.truncate()
                return True
        return False

    def _add(self, origin: dict[str, Any], found: Detections) -> None:
        lines = [json.dumps(origin | entry) for entry in _entries(found, self._ids.categories)]
        if lines:  # in one piece, so that an interruption cannot fall inside a line
            text = (b",\n" if self._ends else _START + b"\n") + ",\n".join(lines).encode()
            self._stream.write(text)
            self._stream.flush()
            self._ends.append(len(text) + max(self._ends, default=0))
        self.added += 1


def holds_our_results(path: Path) -> bool:
    """Whether a file is empty or has ResultsWriter's mark."""
    with path.open("rb") as stream:
        return stream.read(len(_START)) in (b"", _START)


def coco_boxes(found: Detections) -> np.ndarray:
    """[N,4] left, top, width, height."""
    boxes = found.xyxy.astype(np.float64)
    return np.hstack([np.minimum(boxes[:, :2], boxes[:, 2:]), np.abs(boxes[:, 2:] - boxes[:, :2])])


def _entries(found: Detections, categories: Mapping[int, Id] | None) -> Iterator[dict[str, Any]]:
    rows = zip(found.classes.tolist(), found.labels, _round(coco_boxes(found)), _round(found.scores, 5), strict=True)
    corners = found.corners
    flags = {name: True for name in ("inexact", "capped") if getattr(found, name)}
    for index, (number, name, box, score) in enumerate(rows):
        category = number if categories is None else categories.get(number)
        if category is None:
            continue
        entry = {"category_id": category, "category_name": name, "bbox": box, "score": score}
        if found.rotated:
            entry["rotated_box"] = _round(found.boxes[index], 4)
            entry["segmentation"] = [_round(corners[index].ravel())]
        if found.keypoints is not None:
            points = found.keypoints[index]
            entry["keypoints"] = _round(np.pad(points, [(0, 0), (0, 3 - points.shape[1])], constant_values=1).ravel())
        if found.masks is not None:
            entry["segmentation"] = encode_rle(found.masks[index], found.masks.size)
        yield entry | flags


def _round(values: np.ndarray, digits: int = 2) -> Any:
    """Plain numbers for JSON, which has no NaN or infinity."""
    return np.nan_to_num(values).astype(np.float64).round(digits).tolist()


def run_lengths(crop: Crop, size: tuple[int, int]) -> list[int]:
    """COCO's uncompressed RLE of a mask in a photo of `size`: runs of 0 and 1 in turn, column by column."""
    width, height = size
    column, row = np.nonzero(np.diff(crop.pixels.T, axis=1, prepend=False, append=False))
    edges, times = np.unique((column + crop.left) * height + row + crop.top, return_counts=True)
    edges = edges[(times == 1) & (edges < width * height)]  # a run that goes on in the next column has no edge there
    return np.diff(edges, prepend=0, append=width * height).tolist()


def encode_rle(crop: Crop, size: tuple[int, int]) -> dict[str, Any]:
    """The form that pycocotools decodes.

    From the fourth on, a run is stored as its difference from the one before the last. Each number takes as many
    letters as it needs, low bits first, until all that is left of it is its sign.
    """
    runs = np.array(run_lengths(crop, size), np.int64)
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    shifted = numbers[:, None] >> (_BITS * np.arange(_MOST_LETTERS))
    more = (shifted < -(_MORE // 2)) | (shifted >= _MORE // 2)
    used = np.pad(more[:, :-1], [(0, 0), (1, 0)], constant_values=True)
    letters = _FIRST_LETTER + shifted % _MORE + np.where(more, _MORE, 0)
    return {"size": [size[1], size[0]], "counts": letters[used].astype(np.uint8).tobytes().decode()}
