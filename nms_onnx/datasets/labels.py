"""A COCO label file, and how a model's classes and the photos on disk map to its ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike, read_text
from nms_onnx.spec.record import Record

_MAX_BYTES = 2**31  # COCO train2017 takes a quarter of this

Id = int | str
Coordinate = Annotated[float, Meta(ge=-1e9, le=1e9)]
Length = Annotated[float, Meta(ge=0, le=1e9)]


class Picture(Struct, frozen=True):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(Struct, frozen=True):
    id: Id
    name: str


class Annotation(Struct, frozen=True):
    image_id: Id
    category_id: Id
    bbox: tuple[Coordinate, Coordinate, Length, Length]
    area: float | None = None
    iscrowd: bool | float | None = None


class Labels(Struct, frozen=True):
    """Ids are compared as text, since tools differ on whether they quote them."""

    images: list[Picture]
    categories: list[Category]
    annotations: list[Annotation] = []  # a test set has none

    def __post_init__(self) -> None:
        for kind, entries, used in (
            ("image", self.images, {str(each.image_id) for each in self.annotations}),
            ("category", self.categories, {str(each.category_id) for each in self.annotations}),
        ):
            ids = Counter(str(entry.id) for entry in entries)
            if repeated := [key for key, count in ids.items() if count > 1]:
                raise ValueError(f"the {kind} id {repeated[0]} is listed twice")
            if unknown := used - ids.keys():
                raise ValueError(f"an annotation has the {kind} id {min(unknown)}, which is not listed")


def read_labels(path: PathLike) -> Labels:
    text = read_text(path, "label file", _MAX_BYTES)
    try:
        return msgspec.json.decode(text, type=Labels, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a usable COCO label file: {error}. "
            "Export the labels as COCO JSON, with `images`, `annotations` and `categories`."
        ) from error


def match_categories(labels: Labels, record: Record, label: object) -> dict[int, Category]:
    """The category of each class that has one: by name, or by order for a model without names."""
    count = len(record.names) if record.names else record.head.scores.classes if record.head else None
    if record.names:
        uses = Counter(str(each.category_id) for each in labels.annotations)
        # Some tools add an unused parent category under the same name, so the most used one wins.
        named = {_key(each.name): each for each in sorted(labels.categories, key=lambda each: uses[str(each.id)])}
        matches = {number: named[_key(name)] for number, name in enumerate(record.names) if _key(name) in named}
    elif count == len(labels.categories):
        matches = dict(enumerate(sorted(labels.categories, key=lambda each: (len(str(each.id)), str(each.id)))))
    else:
        raise InputError(
            f"{label} has {count} classes without names, and the labels have {len(labels.categories)} categories. "
            "Run `nms-onnx append` on the original again with --names."
        )
    if not matches:
        raise InputError(
            f"no class of {label} ({_some(record.names or ())}) is among the labels' categories "
            f"({_some(each.name for each in labels.categories)}). "
            "Use the labels of its data set, or run `nms-onnx append` on the original again with --names."
        )
    return matches


def match_photos(labels: Labels, photos: Iterable[Path], label: object) -> dict[Path, Picture]:
    """The entry of each photo that has one: by file name, and by folder where names repeat."""
    namesakes = defaultdict(list)
    for photo in photos:
        namesakes[photo.name.casefold()].append(photo)
    claims = defaultdict(list)
    for picture in labels.images:
        parts = re.split(r"[\\/]+", picture.file_name.strip())
        fits = {photo: _fit(photo, parts) for photo in namesakes.get(parts[-1].casefold(), ())}
        best = [photo for photo, fit in fits.items() if fit == max(fits.values())]
        for photo in best:
            claims[photo].append((fits[photo], len(best) == 1, picture))
    matches = {}
    for photo, rivals in sorted(claims.items()):
        closest = [(alone, picture) for fit, alone, picture in rivals if fit == max(rival[0] for rival in rivals)]
        if len(closest) > 1 or not closest[0][0]:
            raise InputError(
                f"cannot tell whether {photo} is the photo {closest[0][1].file_name!r} of {label}, since that name "
                "repeats. Give only the labelled folder, or put folder names in `file_name`."
            )
        matches[photo] = closest[0][1]
    if not matches:
        listed = _some(each.file_name for each in labels.images)
        raise InputError(f"none of the photos is listed in {label} ({listed}). Give the photos that it labels.")
    return matches


def _fit(photo: Path, parts: list[str]) -> tuple[int, bool]:
    """How many trailing parts of the two paths agree, then whether the name's letter case does."""
    agree = [a.casefold() == b.casefold() for a, b in zip(photo.absolute().parts[::-1], parts[::-1], strict=False)]
    return [*agree, False].index(False), photo.name == parts[-1]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(map(repr, listed[:3])) + ", ..." * (len(listed) > 3) if listed else "none"
