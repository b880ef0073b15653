"""Saving drawn pictures: where each goes, so that none replaces anything but an earlier picture."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import atomic_writer, make_folder, refuse_overwrite
from nms_onnx.runtime.detections import Detections

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_COMMENT = "drawn by nms-onnx"
_SMALLEST_SIDE = 400  # below this, captions would cover the photo


def picture_paths(photos: Sequence[Path], folder: Path, other_inputs: Sequence[Path]) -> dict[Path, Path]:
    """A path under `folder` for each photo. The photos' own folders are mirrored from the point where they differ."""
    sources = [photo.parent.resolve() / photo.name for photo in photos]
    root = os.path.commonpath([source.parent for source in sources])
    inputs = {path.stat().st_ino: path for path in (*photos, *other_inputs) if path.exists()}
    paths, taken = {}, set()
    for photo, source in zip(photos, sources, strict=True):
        path = folder / source.relative_to(root)
        while path.suffix.lower() not in _FORMATS or str(path).casefold() in taken:
            path = path.with_name(path.name + ".jpg")
        taken.add(str(path).casefold())
        if os.path.exists(path):  # noqa: PTH110  (this one never raises)
            refuse_overwrite(path, filter(None, [inputs.get(path.stat().st_ino)]))
            if not is_drawn(path):
                raise InputError(f"--draw would replace {path}, which it did not draw. Choose another folder.")
        paths[photo] = path
    return paths


def is_drawn(path: Path) -> bool:
    """Whether a file carries the comment that `save_picture` writes."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get("comment") in (_COMMENT, _COMMENT.encode())
    return False


def save_picture(path: Path, photo: np.ndarray, found: Detections) -> None:
    picture = found.draw(photo, zoom=-(-_SMALLEST_SIDE // max(photo.shape[:2])))
    make_folder(path.parent)
    notes = PngInfo()
    notes.add_text("comment", _COMMENT)
    options: dict[str, Any] = {
        "quality": 92,
        "subsampling": 0,
        "comment": _COMMENT,
        "compress_level": 3,
        "pnginfo": notes,
    }
    with atomic_writer(path) as stream:
        picture.save(stream, _FORMATS[path.suffix.lower()], **options)
