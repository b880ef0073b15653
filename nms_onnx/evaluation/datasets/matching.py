"""Matching a model's classes to the labels' categories, and photos on disk to the file names in a COCO file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from nms_onnx.core.errors import InputError, Message
from nms_onnx.evaluation.datasets.dataset import Category, DataSet
from nms_onnx.spec.record import Record

Item = TypeVar("Item")
Paths = list[tuple[str, Item]]  # each with the part of its path that is still to be compared


def match_categories(labels: DataSet, record: Record, label: object) -> dict[int, Category]:
    """Return the category of each class that has one. They match by name, or by order if either side has no names."""
    if not can_match_by_name(labels, record):
        return _match_by_order(labels, record, label)
    matches = match_names(labels, record.names or ())
    if not matches:
        raise InputError(
            f"no class of {label} ({_quote_some(record.names or ())}) is among the labels' categories "
            f"({_quote_some(map(str, labels.categories))}). Use the labels of its data set, or rename its classes with "
            "`nms-onnx append --names`."
        )
    return matches


def match_names(labels: DataSet, names: Sequence[str]) -> dict[int, Category]:
    # Some tools add an unused parent category under the same name, so the most used one wins.
    by_count = sorted(labels.categories, key=lambda each: each.label_count)
    named = {_class_key(each.name): each for each in by_count if each.name is not None}
    return {number: named[key] for number, key in enumerate(map(_class_key, names)) if key in named}


def can_match_by_name(labels: DataSet, record: Record) -> bool:
    made_up = all(re.fullmatch(rf"class_?{number}", name) for number, name in enumerate(record.names or ()))
    return not made_up and any(each.name is not None for each in labels.categories)


def _match_by_order(labels: DataSet, record: Record, label: object) -> dict[int, Category]:
    count = len(record.names) if record.names else record.head.scores.classes if record.head else None
    ordered = sorted(labels.categories, key=lambda each: (len(str(each.id)), str(each.id)))
    if count != len(ordered):
        ordered = [each for each in ordered if not each.placeholder]
    if count == len(ordered):
        return dict(enumerate(ordered))
    by_id = {each.id: each for each in ordered if isinstance(each.id, int)}
    has_gaps = len(by_id) == len(ordered) > 0 and min(by_id) == 1 and max(by_id) > len(by_id)
    if has_gaps and count in (max(by_id), max(by_id) + 1):  # a class for every id, as with COCO's 80 among 90
        first = 1 if count == max(by_id) else 0
        return {number - first: each for number, each in by_id.items()}
    if all(each.name is None for each in ordered):
        if len(ordered) < (count or 0):  # the last classes happen to have no labels
            return dict(enumerate(ordered))
        raise InputError(f"{label} has {count} classes, but the labels have {len(ordered)}. Use its own data set.")
    raise InputError(
        f"{label} has {count} classes without names, and the labels have {len(ordered)} categories. "
        + Message("Give its class names with {--names}.")
    )


def match_photos(file_names: Sequence[str], photos: Iterable[Path], label: object) -> dict[Path, str]:
    """Return which of `file_names` each photo is, if any. Where names repeat, folders and then letter case decide."""
    on_disk = _group_by_last_part([(path_key(photo.absolute().as_posix()), photo) for photo in photos])
    listed = _group_by_last_part([(path_key(_as_posix(name)), name) for name in file_names])
    matches: dict[Path, str] = {}
    for name, namesakes in on_disk.items():
        if name in listed:
            matches.update(_match_by_folder(namesakes, listed[name], label))
    if not matches:
        some = _quote_some(file_names)
        raise InputError(f"none of the photos is listed in {label} ({some}). Give the photos that it labels.")
    return dict(sorted(matches.items(), key=lambda pair: str(pair[0])))


def path_key(path: str) -> str:
    """Return text that is equal for paths that differ only in letter case, or in how their accents are stored."""
    return unicodedata.normalize("NFC", path).casefold()


def _match_by_folder(photos: Paths[Path], file_names: Paths[str], label: object) -> Iterator[tuple[Path, str]]:
    """Pair photos and file names whose paths end alike. Each level of recursion compares one more folder."""
    if len(photos) == len(file_names) == 1:
        yield photos[0][1], file_names[0][1]
        return
    on_disk, listed = _group_by_last_part(photos), _group_by_last_part(file_names)
    shared = {folder for folder in on_disk if folder and folder in listed}
    for folder in shared:
        yield from _match_by_folder(on_disk.pop(folder), listed.pop(folder), label)
    if shared:  # then folders do tell these apart, and an entry in another folder is another photo
        listed = {"": listed.get("", [])}
    other_photos = [photo for group in on_disk.values() for _, photo in group]
    other_names = [name for group in listed.values() for _, name in group]
    if other_photos and other_names:
        yield from _match_by_case(other_photos, other_names, label)


def _match_by_case(photos: Sequence[Path], file_names: Sequence[str], label: object) -> list[tuple[Path, str]]:
    if len(photos) == len(file_names) == 1:
        return [(photos[0], file_names[0])]
    on_disk = {photo.name: photo for photo in photos}
    listed = {_as_posix(name).rpartition("/")[2]: name for name in file_names}
    if len(on_disk) < len(photos) or len(listed) < len(file_names) or on_disk.keys().isdisjoint(listed):
        raise InputError(
            f"cannot tell whether {photos[0]} is the photo {file_names[0]!r} of {label}, since that name "
            "repeats. Give only the labelled folder, or put folder names in `file_name`."
        )
    return [(photo, listed[name]) for name, photo in on_disk.items() if name in listed]


def _group_by_last_part(paths: Paths[Item]) -> dict[str, Paths[Item]]:
    groups = defaultdict(list)
    for path, item in paths:
        start, _, last = path.rpartition("/")
        groups[last].append((start, item))
    return dict(groups)


def _as_posix(name: str) -> str:
    return re.sub(r"[\\/]+", "/", name.strip()).removeprefix("./")


def _class_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", path_key(name))


def _quote_some(names: Iterable[str]) -> str:
    first = [repr(name) for name in islice(names, 4)]
    return ", ".join([*first[:3], "..."] if len(first) > 3 else first) or "none"
