"""Saving drawn pictures and videos: where each goes, so that none replaces anything but an earlier one."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import atomic_writer, make_folder, refuse_overwrite
from nms_onnx.runtime.media.listing import DRAWN_MARK, is_drawn
from nms_onnx.runtime.media.sources import Source, file_of

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_SMALLEST_SIDE = 400  # below this, captions would cover the photo


def choose_paths(
    photos: Sequence[Source], videos: Sequence[Path | str], given: Sequence[Path], folder: Path
) -> dict[Source | str, Path]:
    """A path of its own under `folder` for each photo and video, which the user named by the files and folders `given`.

    A video that is no Path is the label of an address.
    """
    files = {item: file_of(item) for item in photos}
    places = _relative_places([*files.values(), *(video for video in videos if isinstance(video, Path))], given)
    wanted: list[tuple[Source | str, Path, str]] = []
    for photo in photos:
        place = places[files[photo]]
        wanted.append((photo, place if isinstance(photo, Path) else Path(f"{place}.{photo.number}"), ".jpg"))
    for video in videos:
        place = places[video] if isinstance(video, Path) else Path(re.sub(r"\W+", "-", video)[:100])
        wanted.append((video, place.with_suffix(".mp4"), ".mp4"))
    paths, taken = {}, set()
    for item, place, suffix in wanted:
        path, suffixes = folder / place, _FORMATS if suffix == ".jpg" else [suffix]
        while path.suffix.lower() not in suffixes or str(path).casefold() in taken:
            path = path.with_name(path.name + suffix)
        taken.add(str(path).casefold())
        paths[item] = path
    return paths


def check_drawing_paths(paths: Iterable[Path], kept: Iterable[Path]) -> None:
    """Raise InputError if one of `paths` is among the files `kept`, or holds anything but an earlier drawing."""
    inputs = {path.stat().st_ino: path for path in kept if path.exists()}
    for path in filter(os.path.exists, paths):  # this one never raises
        refuse_overwrite(path, filter(None, [inputs.get(path.stat().st_ino)]))
        if not is_drawn(path):
            raise InputError(Message("{--draw} would replace {}, which it did not draw. Choose another folder.", path))


def zoom_for(shape: tuple[int, ...]) -> int:
    """How many times to enlarge a photo of this array shape."""
    return -(-_SMALLEST_SIDE // max(shape[:2]))


def save_picture(path: Path, picture: Image.Image, photo: Source) -> None:
    """Only those who can read `photo` can read its picture."""
    make_folder(path.parent)
    notes = PngInfo()
    notes.add_text("comment", DRAWN_MARK)
    options: dict[str, Any] = {
        "quality": 92,
        "subsampling": 0,
        "comment": DRAWN_MARK,
        "compress_level": 3,
        "pnginfo": notes,
    }
    with atomic_writer(path, [file_of(photo)]) as stream:
        picture.save(stream, _FORMATS[path.suffix.lower()], **options)


def _relative_places(files: Iterable[Path], given: Sequence[Path]) -> dict[Path, Path]:
    """Subfolders of a given folder are kept. Of the folders above, only enough names to tell several apart."""
    folders = {path for path in given if path.is_dir()}
    groups = defaultdict(list)
    for file in files:
        start = next((parent for parent in reversed(file.parents) if parent in folders), file.parent)
        groups[start.resolve()].append((file, file.relative_to(start)))
    if len(groups) == 1:
        (members,) = groups.values()
        shared = os.path.commonpath([below.parent for _, below in members])
        return {file: below.relative_to(shared) for file, below in members}
    tails = Counter(start.parts[-depth:] for start in groups for depth in range(1, len(start.parts)))
    here = Path().resolve()
    places: dict[Path, Path] = {}
    for start, members in groups.items():
        own = (start.parts[-depth:] for depth in range(1, len(start.parts)) if tails[start.parts[-depth:]] == 1)
        prefix = Path() if start == here else Path(*next(own, [start.name]))
        places |= {file: prefix / below for file, below in members}
    return places
