"""Which photos and videos the user means by some paths: files, folders and patterns."""

import glob
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from PIL import Image

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.runtime.media import video

DRAWN_MARK = "drawn by nms-onnx"  # a comment in each picture and video that we draw
_MARK_WITHIN = 256  # bytes from a picture's start

# HEIC needs a Pillow plugin. It is listed so that such a photo is reported as unreadable instead of passed over.
_PHOTO_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Labels and the like, which lie beside the photos of a data set.
_COMPANION_SUFFIXES = frozenset({".cache", ".csv", ".json", ".onnx", ".txt", ".xml", ".yaml", ".yml"})
# Those, and files in which Pillow would find only a preview.
_OTHER_SUFFIXES = _COMPANION_SUFFIXES | {".arw", ".cr2", ".dng", ".msk", ".nef", ".ovr", ".pef", ".srw", ".thm"}
_SIGNED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "JPEG2000", "PPM")  # known by their first bytes


class _Kind(Enum):
    PHOTO = "photos"
    VIDEO = "videos beside photos (name them to include them)"
    DRAWN = "drawn by nms-onnx"
    OTHER = "not photos"


@dataclass(frozen=True)
class Listing:
    photos: list[Path]  # sorted, each once, as are the videos
    videos: list[Path]
    passed_over: str  # a sentence that counts what was left out; empty if nothing was


def list_media(paths: PathLike | Iterable[PathLike], expects_labels: bool = False) -> Listing:
    """The files named, and the photos below the folders named or matching a pattern. Hidden entries are left out.

    A folder's videos count only if it has no photos: cameras mix the two, and a video takes far longer. Where the
    caller `expects_labels` beside the photos, those are not reported as passed over.
    """
    given = as_paths(paths)
    taken: dict[str, tuple[Path, _Kind]] = {}
    left: dict[str, tuple[Path, _Kind]] = {}
    for path in given:
        try:
            files = list(_files_of(path))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}. Check the path.") from error
        wanted = _Kind.PHOTO if any(kind is _Kind.PHOTO for _, kind in files) else _Kind.VIDEO
        for file, kind in files:
            key = os.path.abspath(file)  # noqa: PTH100  (a link counts as a photo of its own)
            (taken if kind is wanted else left).setdefault(key, (file, kind))
    expected = _COMPANION_SUFFIXES if expects_labels and taken else ()
    note = _count(
        [(file, kind) for key, (file, kind) in left.items() if key not in taken and file.suffix not in expected]
    )
    if not taken:
        where = ", ".join(map(str, given)) or "an empty list"
        sentences = (
            f"there are no photos in {where}.",
            note and f"It {note}",
            "Give JPEG, PNG or similar files, or a folder of them.",
        )
        raise InputError(" ".join(filter(None, sentences)))
    photos = sorted(file for file, kind in taken.values() if kind is _Kind.PHOTO)
    videos = sorted(file for file, kind in taken.values() if kind is _Kind.VIDEO)
    return Listing(photos, videos, note)


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)
    found = []
    for path in paths if several else [paths]:  # type: ignore[union-attr]
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"photos are given by the paths of files or folders here, not as {type(path).__name__}.")
        refuse_address(path)
        found.append(Path(path))
    return found


def is_drawn(path: Path, mark: str = DRAWN_MARK) -> bool:
    """Whether a picture or video carries one of our marks."""
    with suppress(OSError, InputError):
        if path.suffix.lower() in video.SUFFIXES:
            with video.open_video(path) as stream:
                return stream.container.metadata.get("comment") == mark
        with path.open("rb", buffering=0) as start:
            return mark.encode() in start.read(_MARK_WITHIN)
    return False


def is_video(path: Path) -> bool:
    """Whether a file or device that the user named is one for PyAV."""
    suffix = path.suffix.lower()
    if suffix in video.SUFFIXES or path.is_char_device():
        return True
    if suffix in _PHOTO_SUFFIXES | _OTHER_SUFFIXES or not path.is_file() or _is_signed_photo(path):
        return False
    with suppress(InputError), video.open_video(path) as stream:
        return not stream.container.format.name.endswith(("image2", "_pipe"))  # FFmpeg's names for single pictures
    return False


def _files_of(path: Path) -> Iterator[tuple[Path, _Kind]]:
    if not os.path.lexists(path) and glob.escape(str(path)) != str(path):  # Windows' shells leave patterns to us
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207  (this skips hidden entries)
        if not matches:
            raise InputError(f"no file matches {path}. Check the path.")
        yield from _walk(matches)
    elif path.is_dir():
        yield from _walk(_entries(path), path)
    else:
        path.stat()
        yield path, _Kind.VIDEO if is_video(path) else _Kind.PHOTO


def _walk(entries: Iterable[Path], root: Path | None = None) -> Iterator[tuple[Path, _Kind]]:
    """Each folder is entered once, which ends loops of links, and under its real name if it has one here."""
    waiting, links = deque(entries), deque[Path]()
    entered = {root.resolve()} if root else set()
    above = set(root.resolve().parents) if root else set()
    while waiting or links:
        from_links = not waiting
        entry = (links if from_links else waiting).popleft()
        if not entry.is_dir():
            yield entry, _kind_in_folder(entry)
        elif entry.is_symlink() and not from_links:
            links.append(entry)
        elif not os.access(entry, os.R_OK | os.X_OK):
            yield entry, _Kind.PHOTO  # which is then reported as unreadable
        elif entry.resolve() not in entered and entry.resolve() not in above:
            entered.add(entry.resolve())
            waiting.extend(_entries(entry))


def _entries(folder: Path) -> list[Path]:
    return sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=str)


def _kind_in_folder(file: Path) -> _Kind:
    suffix = file.suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        return _Kind.OTHER
    if not file.is_file():  # a broken link counts, so that it is reported; a pipe would never answer
        return _Kind.PHOTO if suffix in _PHOTO_SUFFIXES and not file.exists() else _Kind.OTHER
    if is_drawn(file):
        return _Kind.DRAWN
    if suffix in video.SUFFIXES:
        return _Kind.VIDEO
    return _Kind.PHOTO if suffix in _PHOTO_SUFFIXES or _is_signed_photo(file) else _Kind.OTHER


def _is_signed_photo(file: Path) -> bool:
    try:
        with file.open("rb") as opened:  # Pillow leaves a file that it opened itself open if a read fails
            Image.open(opened, formats=_SIGNED_FORMATS)
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def _count(left: list[tuple[Path, _Kind]]) -> str:
    parts = []
    for kind in _Kind:
        if files := [file for file, own in left if own is kind]:
            parts.append(f"{kind.value}: {len(files):,}, such as {files[0]}")
    return f"passed over files that are {'; '.join(parts)}." if parts else ""
