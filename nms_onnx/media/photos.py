"""Finding and reading photos as people have them, as upright RGB uint8 arrays."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike
from nms_onnx.media.stills import Still

Photo = PathLike | Still | Image.Image | np.ndarray

# HEIC needs a Pillow plugin. It is listed so that such a photo is reported as unreadable instead of passed over.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)


def find_photos(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The files named and the photos anywhere below the folders named, sorted, each once.

    In a folder, hidden entries and files of other kinds are passed over.
    """
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    found: dict[str, Path] = {}
    for path in given:
        try:
            path.stat()
            for photo in _photos_below(path) if path.is_dir() else [path]:
                found.setdefault(os.path.abspath(photo), photo)  # noqa: PTH100  (a link counts as a photo of its own)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}. Check the path.") from error
    if not found:
        where = ", ".join(map(str, given)) or "an empty list"
        raise InputError(f"there are no photos in {where}. Give JPEG, PNG or similar files, or a folder of them.")
    return sorted(found.values())


def read_photo(path: PathLike | Still) -> np.ndarray:
    """The photo in a file as RGB uint8 [H,W,3], turned as its EXIF data says. Transparent parts are white."""
    if isinstance(path, Still):
        return path.read()
    try:
        with Image.open(path) as image:
            if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
                raise UnidentifiedImageError
            return _pixels(image, str(path))
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not a photo that Pillow can read. Save it as JPEG or PNG.") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is past Pillow's size limit: {error} Scale it down.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise _unreadable(str(path), error) from error


def is_photo(value: object) -> bool:
    """Whether `value` is one photo, as opposed to several."""
    return (
        value.ndim != 4
        if isinstance(value, np.ndarray)
        else isinstance(value, str | bytes | os.PathLike | Still | Image.Image)
    )


def as_pixels(photo: Photo) -> np.ndarray:
    """RGB uint8 [H,W,3] from a path, a PIL image, or a uint8 array that is grey, RGB or RGBA (alpha is dropped)."""
    if isinstance(photo, str | os.PathLike | Still):
        return read_photo(photo)
    if isinstance(photo, Image.Image):
        return _pixels(photo, "the image")
    if not isinstance(photo, np.ndarray):
        raise InputError(f"a photo is a path, a PIL image or a NumPy array, not {type(photo).__name__}.")
    pixels = photo[..., None] if photo.ndim == 2 else photo
    if photo.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not photo.size:
        raise InputError(
            f"a photo must be uint8 [height, width, 3] with values from 0 to 255, not {photo.dtype} "
            f"{list(photo.shape)}. Pass the pixels as they are, without resizing or scaling them."
        )
    _check_size(pixels.shape[1], pixels.shape[0], "the array")
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


def _photos_below(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name.startswith("."):
            continue
        if entry.is_dir() and not entry.is_symlink():  # links to folders can form a loop
            readable = os.access(entry, os.R_OK | os.X_OK)
            yield from _photos_below(entry) if readable else [entry]  # which is then reported as unreadable
        elif entry.suffix.lower() in SUFFIXES and (entry.is_file() or not entry.exists()):
            yield entry  # a broken link too, so that it is reported


def _pixels(image: Image.Image, label: str) -> np.ndarray:
    _check_size(image.width, image.height, label)
    if image.mode == "F":
        raise InputError(f"{label} holds floating-point pixels, which have no set range. Save it with 8 or 16 bits.")
    try:
        image.load()
        if image.getexif().get(0x0112, 1) != 1:  # the orientation; an upright photo needs no copy
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips instead of scaling
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise _unreadable(label, error) from error


def _check_size(width: int, height: int, label: str) -> None:
    if not width or not height:
        raise InputError(f"{label} has no pixels. Give a photo of at least 1x1.")
    limits.enforce(f"the longer side of {label}", max(width, height), limits.MAX_PHOTO_SIDE)
    limits.enforce(f"the pixel count of {label}", width * height, limits.MAX_PHOTO_PIXELS)


def _unreadable(label: str, error: Exception) -> InputError:
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"cannot read the photo {label}: {error.strerror}. Check the path.")
    return InputError(f"{label} is damaged or incomplete: {error}. Copy or save it again.")
