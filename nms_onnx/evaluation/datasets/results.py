"""Detections as a COCO results file, written as they come so that memory stays flat."""

import json
import os
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike
from nms_onnx.evaluation.datasets.coco import read_coco
from nms_onnx.evaluation.datasets.dataset import Id
from nms_onnx.evaluation.datasets.matching import match_categories
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.media.frames import Frame
from nms_onnx.runtime.media.sources import Source

# The blanks mark a file as ours. No JSON reader sees them, and a tool that writes the results again drops them.
_START, _END = b"[ \t \t", b"\n]\n"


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
    named = {detector.names[number] for number in categories} if detector.names else set()
    for group in [group for group in detector.record.settings.groups.merged if group.name not in named]:
        template = "{} has no category for the merged class {!r}. Add one, or leave out {--labels}."
        raise InputError(Message(template, labels, group.name))
    return Ids({photo: ids[photo] for photo in files}, {number: each.id for number, each in categories.items()})


class ResultsWriter:
    """Writes a JSON list with one detection on each line, and nothing at all until a photo or frame is added."""

    def __init__(self, stream: BinaryIO, ids: Ids, is_file: bool = True) -> None:
        self.added = 0
        self.stream, self._ids, self._is_file = stream, ids, is_file
        self._ends = deque[int](maxlen=2)  # the file's size after each of the last photos that had detections
        self._last_id = max((each for each in ids.images.values() if isinstance(each, int)), default=0)

    def add_photo(self, photo: Source, found: Detections) -> None:
        origin: dict[str, Any] = {"image_id": self._ids.images[photo]}
        if isinstance(photo, Path):
            self._add(origin | {"file_name": photo.as_posix()}, found)
        else:
            self._add(origin | {"file_name": photo.path.as_posix(), "frame": photo.number}, found)

    def add_frame(self, video: str, frame: Frame, found: Detections, live: bool = False) -> None:
        """With `live`, others can read the results at once: every line is ended, and a file is left as valid JSON."""
        self._last_id += 1
        origin = {"image_id": self._last_id, "file_name": video, "frame": frame.number, "time": frame.time}
        self._add(origin, found, live)

    def finish(self) -> None:
        self.stream.write(_END if self._ends else _START + _END)
        self.stream.flush()

    def repair(self) -> bool:
        """End the list after the last whole photo, or after the one before if the disk has no room for that."""
        for end in reversed(self._ends or [0]):
            with suppress(OSError), Path(self.stream.name).open("r+b") as file:
                file.seek(end)
                file.write(_END if end else _START + _END)
                file.truncate()
                return True
        return False

    def _add(self, origin: dict[str, Any], found: Detections, live: bool = False) -> None:
        entries, ids = found.to_dict(**origin), self._ids.categories
        if ids is not None:
            entries = [
                each | {"category_id": ids[each["category_id"]]} for each in entries if each["category_id"] in ids
            ]
        text = ending = b""
        if entries:
            lines = ",\n".join(map(json.dumps, entries)) + ("\n" if live else "")
            text = (b",\n" if self._ends else _START + b"\n") + lines.encode()
        if live and self._is_file:  # the next comma takes the bracket's place, so `tail -f` misses nothing
            ending = b"]\n" if text or self._ends else _START + _END
        self.stream.write(text + ending)  # in one piece, so that an interruption cannot fall inside a line
        self.stream.flush()
        if ending:
            self.stream.seek(-len(ending), os.SEEK_CUR)
        if text:
            self._ends.append(len(text) + max(self._ends, default=0))
        self.added += 1


def holds_our_results(path: Path) -> bool:
    """Whether a file is empty or has ResultsWriter's mark."""
    with path.open("rb") as stream:
        return stream.read(len(_START)) in (b"", _START)
