"""Labelled photos in one form, whichever tool wrote them."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nms_onnx.core.errors import InputError

Id = int | str
Size = tuple[int, int]  # width, height


class Category(NamedTuple):
    id: Id
    name: str | None  # None where the labels only number their classes
    label_count: int = 0
    placeholder: bool = False  # an unused parent of the others, as Roboflow adds

    def __str__(self) -> str:
        return str(self.id) if self.name is None else self.name


class RunLengths(Struct, frozen=True):
    """A mask of a whole photo, in COCO's run-length encoding."""

    size: tuple[int, int]  # height, width
    counts: str | list[int]


Outline = list[np.ndarray] | RunLengths  # polygons, each [points,2] in pixels, or a mask


class Objects(NamedTuple):
    """The N labelled objects of one photo, in its pixels."""

    categories: np.ndarray  # [N] indices into the data set's categories
    boxes: np.ndarray  # [N,4] left, top, width, height
    areas: np.ndarray  # [N]
    crowds: np.ndarray  # bool [N]: a region in which detections count neither as right nor as wrong
    outlines: Sequence[Outline | None]
    keypoints: Sequence[np.ndarray | None]  # each [P,3]: x, y, and above 0 if the point is labelled

    def take(self, which: np.ndarray) -> "Objects":
        arrays = self.categories[which], self.boxes[which], self.areas[which], self.crowds[which]
        return Objects(*arrays, [self.outlines[i] for i in which], [self.keypoints[i] for i in which])


@dataclass(frozen=True)
class DataSet:
    """Photos and their categories. Each photo's labels are read only when they are needed."""

    categories: Sequence[Category]
    photos: Sequence[Path]
    objects: Callable[[Path, Size], Objects]  # one photo's labels; raises InputError if they do not fit that photo
    files: Callable[[], Iterable[Path]] = list  # every file of the data set, none of which an output may replace
    notes: Sequence[str] = ()
    skipped_labels: int = 0
    has_outlines: bool = False  # most objects have a polygon or a mask
    keypoint_count: int = 0
    keypoint_sigmas: Sequence[float] | None = None
    keypoint_area_share: float = 1.0  # keypoint similarity takes an object to fill this share of its label's area

    def find_folder(self) -> Path:
        """Return the deepest folder that holds all the photos, as an absolute path."""
        parts = [folder.resolve().parts for folder in {photo.parent for photo in self.photos}]
        return Path(*os.path.commonprefix(parts))  # noqa: RUF071  (these are whole names, and drives may differ)


class SkippedLabels:
    """A count of the labels that cannot be used. A few are skipped, but many mean that the file is misread."""

    def __init__(self, source: object) -> None:
        self._source, self._example = source, ""
        self._malformed = self.count = 0

    def add(self, where: str, why: object, harmless: bool = False) -> None:
        """Count one label. A `harmless` one, such as a repeat, casts no doubt on the others."""
        if not self._example or not (harmless or self._malformed):
            self._example = f"{where}: {why}"
        self.count += 1
        self._malformed += not harmless

    def report(self, usable: int) -> list[str]:
        """Return a note on the skipped labels, or raise if the malformed ones outnumber the `usable` ones."""
        if not self.count:
            return []
        if self._malformed > usable or not usable:
            raise InputError(
                f"{self.count:,} of the {self.count + usable:,} labels of {self._source} cannot be used, such as "
                f"{self._example}. Export the labels again: see docs/evaluating.md."
            )
        return [f"skipped {self.count:,} of the {self.count + usable:,} labels, such as {self._example}."]


def bounds(points: np.ndarray) -> list[float]:
    """Return the left, top, width and height of the box around `points` [N,2]."""
    return [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]
