"""Labelled photos in one form, whichever tool wrote them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from nms_onnx.base.errors import InputError

Id = int | str
Size = tuple[int, int]  # width, height


class Category(NamedTuple):
    id: Id
    name: str | None  # None where the labels only number their classes
    uses: int = 0
    placeholder: bool = False  # an unused parent of the others, as Roboflow adds

    def __str__(self) -> str:
        return str(self.id) if self.name is None else self.name


class RunLengths(Struct, frozen=True):
    """COCO's mask of a whole photo."""

    size: tuple[int, int]  # height, width
    counts: str | list[int]


Outline = list[np.ndarray] | RunLengths  # polygons, each [points,2] in pixels, or a mask


class Objects(NamedTuple):
    """The N labelled objects of one photo, in its pixels."""

    categories: np.ndarray  # [N] places in the data set's categories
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
    """`objects(photo, size)` reads one photo's labels, and raises InputError if they do not fit that photo."""

    categories: Sequence[Category]
    photos: Sequence[Path]
    objects: Callable[[Path, Size], Objects]
    notes: Sequence[str] = ()
    skipped_labels: int = 0
    has_outlines: bool = False  # most objects do
    keypoint_count: int = 0
    keypoint_sigmas: Sequence[float] | None = None
    area_share: float = 1.0  # of a label's area that its object is taken to fill, where keypoints are scored


class Faults:
    """Labels that cannot be used. A few are skipped and counted, but many mean that the file is misread."""

    def __init__(self, source: object) -> None:
        self._source, self._first = source, ""
        self.malformed = self.harmless = 0

    def __len__(self) -> int:
        return self.malformed + self.harmless

    def add(self, where: str, why: object, harmless: bool = False) -> None:
        """A `harmless` one, such as a repeat, says nothing against the others."""
        if not self._first or not (harmless or self.malformed):
            self._first = f"{where}: {why}"
        self.harmless += harmless
        self.malformed += not harmless

    def notes(self, usable: int) -> list[str]:
        if not len(self):
            return []
        if self.malformed > usable or not usable:
            raise InputError(
                f"{len(self):,} of the {len(self) + usable:,} labels of {self._source} cannot be used, such as "
                f"{self._first}. Export the labels again: see docs/evaluating.md."
            )
        return [f"skipped {len(self):,} of the {len(self) + usable:,} labels, such as {self._first}."]


def bounds(points: np.ndarray) -> list[float]:
    """Left, top, width and height of `points` [N,2]."""
    return [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]


def enclosed_area(polygon: np.ndarray) -> float:
    x, y = polygon.T
    return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2
