"""Photos in every form that people have them, as upright RGB uint8 arrays."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.runtime.media import video
from nms_onnx.runtime.media.decoding import open_photo, page_numbers, pixels_of
from nms_onnx.runtime.media.listing import list_media
from nms_onnx.runtime.media.pixels import check_size, to_rgb
from nms_onnx.runtime.media.sources import Still

Encoded = bytes | bytearray | memoryview  # the contents of a JPEG, PNG or similar file
Photo = PathLike | Still | Encoded | BinaryIO | Image.Image | np.ndarray

_ONE_BY_ONE = "`nms-onnx detect` and Detector.video go through them all."


def find_photos(paths: PathLike | Iterable[PathLike], notes: list[str] | None = None) -> list[Path]:
    """The photos that `list_media` finds, where a video will not do. What else was there is counted in `notes`."""
    listing = list_media(paths, expects_labels=True)
    if notes is not None and listing.passed_over:
        notes.append(listing.passed_over)
    if listing.videos:
        raise InputError(f"{listing.videos[0]} is a video, and photos are needed here. Give a folder of its frames.")
    return listing.photos


def read_photo(path: PathLike | Still) -> np.ndarray:
    """The photo in a file as RGB uint8 [H,W,3], turned as its EXIF data says."""
    if isinstance(path, Still):
        return path.read()
    refuse_address(path)
    if Path(path).suffix.lower() in video.SUFFIXES:
        raise InputError(f"{path} is a video of many frames, not one photo. {_ONE_BY_ONE}")
    return _decode(path, path)


def _decode(file: PathLike | BinaryIO, label: object) -> np.ndarray:
    with open_photo(file, label) as image:
        pages = page_numbers(image)
        if len(pages) > 1:
            raise InputError(f"{label} holds {len(pages)} pages, not one photo. {_ONE_BY_ONE}")
        return pixels_of(image, label)


def _as_seekable(file: Any) -> BinaryIO:
    """Return an open binary file itself, or its contents if it cannot go back, as a pipe or a download cannot."""
    try:
        if isinstance(file.read(0), bytes):
            return file if hasattr(file, "seekable") and file.seekable() else io.BytesIO(file.read())
    except (OSError, ValueError) as error:
        raise InputError(f'cannot read the photo\'s file: {error}. Give one that is open in the mode "rb".') from error
    raise InputError('the photo\'s file does not give bytes. Open it in the mode "rb", or pass its contents.')


def is_photo(value: object) -> bool:
    """Whether `value` is meant as one photo, as opposed to several."""
    if hasattr(value, "ndim"):  # an array, or another library's tensor
        return value.ndim != 4
    is_file = hasattr(value, "read")
    return is_file or isinstance(value, str | Encoded | os.PathLike | Mapping) or not isinstance(value, Iterable)


def is_bgr(channels: object) -> bool:
    if not isinstance(channels, str) or channels.lower() not in ("rgb", "bgr"):
        raise InputError(f'channels cannot be {channels!r}: expected "rgb", or "bgr" for OpenCV\'s arrays.')
    return channels.lower() == "bgr"


def as_pixels(photo: Photo, bgr: bool = False) -> np.ndarray:
    """RGB uint8 [H,W,3] from a path, a file's bytes, an open file, a PIL image, or a grey, RGB or RGBA uint8 array.

    With `bgr`, an array's colours are in OpenCV's order, and a view of it comes back.
    """
    if isinstance(photo, str | os.PathLike | Still):
        return read_photo(photo)
    if isinstance(photo, Image.Image):
        return pixels_of(photo, "the image")
    if isinstance(photo, Encoded):
        return _decode(io.BytesIO(bytes(photo)), "the data")
    if hasattr(photo, "read"):
        return _decode(_as_seekable(photo), "the file")
    if not isinstance(photo, np.ndarray):
        hint = " OpenCV gives None for a file or frame that it could not read." if photo is None else ""
        kinds = "a path, bytes, a binary file, a PIL image or a NumPy array"
        raise InputError(f"a photo is {kinds}, not {type(photo).__name__}.{hint}")
    pixels = photo[..., None] if photo.ndim == 2 else photo
    if photo.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not photo.size:
        raise InputError(
            f"a photo must be uint8 [height, width, 3] with values from 0 to 255, not {photo.dtype} "
            f"{list(photo.shape)}. Pass the pixels as they are, without resizing or scaling them."
        )
    check_size(pixels.shape[1], pixels.shape[0], "the array")
    return to_rgb(pixels)[..., ::-1] if bgr and pixels.shape[2] > 1 else to_rgb(pixels)
