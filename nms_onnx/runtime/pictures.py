"""Saving drawn pictures: where each goes, so that none replaces an input or another picture."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nms_onnx.files import atomic_writer, make_folder, refuse_overwrite
from nms_onnx.runtime.detections import Detections

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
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
        if os.path.exists(path) and (same := inputs.get(path.stat().st_ino)):  # noqa: PTH110  (this one never raises)
            refuse_overwrite(path, [same])
        paths[photo] = path
    return paths


def save_picture(path: Path, photo: np.ndarray, found: Detections) -> None:
    picture = found.draw(photo, zoom=-(-_SMALLEST_SIDE // max(photo.shape[:2])))
    make_folder(path.parent)
    with atomic_writer(path) as stream:
        picture.save(stream, _FORMATS[path.suffix.lower()], quality=92, subsampling=0, compress_level=3)
