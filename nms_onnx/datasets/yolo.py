"""A YOLO data set: photos, with a text file of labels for each."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from nms_onnx.base.errors import InputError
from nms_onnx.datasets.dataset import Category, DataSet, Faults
from nms_onnx.datasets.matching import path_key
from nms_onnx.datasets.yolo_layout import Description, find_split, read_description
from nms_onnx.datasets.yolo_rows import LabelRow, RowForm, in_pixels, read_rows
from nms_onnx.media.photos import find_photos
from nms_onnx.spec.names import read_names

_BODY_SHARE = 0.53  # of its box that a person fills, which CrowdPose and Ultralytics assume where there is no mask

Folders = Callable[[Path], list[Path]]  # from a photo's folder to those that may hold its labels


def read_yaml(file: Path, split: str) -> DataSet:
    description, entries = read_description(file, split)
    names, notes = _names(file, description), list[str]()
    photos = find_split(file, description, entries, notes)
    data = _read(file, photos, _usual_folders, names, description.kpt_shape, notes)
    sigmas = description.kpt_oks_sigmas
    if sigmas and len(sigmas) != data.keypoint_count:
        raise InputError(f"{file} has {len(sigmas)} `kpt_oks_sigmas` for {data.keypoint_count} points. Give one each.")
    return replace(data, keypoint_sigmas=sigmas)


def read_folders(images: Sequence[Path], labels: Path) -> DataSet:
    """Labels in a folder that mirrors the photos', with their names in classes.txt if there is one."""

    def folders(folder: Path) -> list[Path]:
        return [labels / folder.relative_to(root) for root in images if folder.is_relative_to(root)] or [labels]

    names = dict(enumerate(read_names(labels / "classes.txt"))) if (labels / "classes.txt").is_file() else None
    notes: list[str] = []
    return _read(labels, find_photos(images, notes), folders, names, None, notes)


def _names(file: Path, description: Description) -> Mapping[int, str | None] | None:
    names: Sequence[str] | Mapping[int, str] | None
    names = read_names(file.parent / description.names) if isinstance(description.names, str) else description.names
    if not names:
        return dict.fromkeys(range(description.nc)) if description.nc else None
    if description.nc not in (None, len(names)):
        raise InputError(f"{file} has {len(names)} `names`, but `nc` is {description.nc}. Correct one of them.")
    return names if isinstance(names, Mapping) else dict(enumerate(names))


def _usual_folders(folder: Path) -> list[Path]:
    """`labels` in place of the last `images`, as Ultralytics has it, or else beside the photo, as Darknet has it."""
    parts = folder.absolute().parts
    for place in reversed(range(len(parts))):
        if parts[place].lower() in ("images", "jpegimages"):
            return [*(Path(*parts[:place], name, *parts[place + 1 :]) for name in ("labels", "Labels")), folder]
    return [folder, folder / "labels"]


def _label_finder(folders: Folders) -> Callable[[Path], Path | None]:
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


def _read(
    source: Path,
    photos: Sequence[Path],
    folders: Folders,
    names: Mapping[int, str | None] | None,
    keypoints: tuple[int, int] | None,
    notes: list[str],
) -> DataSet:
    """Every file is checked now, so that bad labels stop no long run, and is read again when its photo's turn comes."""
    form, find = RowForm(None if names is None else frozenset(names), keypoints), _label_finder(folders)
    faults, uses, polygons, unlabelled = Faults(source), Counter[int](), 0, 0
    for photo in photos:
        file = find(photo)
        unlabelled += file is None
        for row in read_rows(file, form, faults) if file else ():
            uses[row.number] += 1
            polygons += row.polygon is not None
    if unlabelled == len(photos):
        expected = folders(photos[0].parent)[0] / f"{photos[0].stem}.txt"
        raise InputError(f"no photo of {source} has a label file. That of {photos[0].name} belongs at {expected}.")
    if unlabelled:
        notes.append(f"{unlabelled:,} of the {len(photos):,} photos have no label file, so they count as empty scenes.")
    notes += faults.notes(uses.total())
    names = names or dict.fromkeys(range(max(uses, default=0) + 1))
    places = {number: place for place, number in enumerate(names)}

    def rows_of(photo: Path) -> list[LabelRow]:
        file = find(photo)
        return read_rows(file, form._replace(classes=frozenset(places)), Faults(source)) if file else []

    return DataSet(
        [Category(number, name, uses[number]) for number, name in names.items()],
        photos,
        lambda photo, size: in_pixels(rows_of(photo), places, size),
        notes,
        len(faults),
        has_outlines=2 * polygons > uses.total(),
        keypoint_count=keypoints[0] if keypoints else 0,
        area_share=_BODY_SHARE,
    )
