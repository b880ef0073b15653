"""Decoding photo files with Pillow, and making up for what it would lose or refuse in the files that people have."""

import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.runtime.media.pixels import check_size, to_eight_bits, to_rgb

# For each EXIF orientation, what makes the photo upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AS_BANDS = {"RGBa": "RGBA"}  # Pillow would divide the colours by a fourth band that may be infrared
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}
_PAGED_FORMATS = ("TIFF", "GIF", "PNG", "WEBP", "AVIF")  # a phone's MPO holds previews and depth maps instead
_OVERVIEW_OR_MASK = 0b101  # in a TIFF page's NewSubfileType
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_END = b"\xff\xd9"
_TO_PLAIN_TIFF = (
    "Save its red, green and blue bands alone, such as with "
    "`gdal_translate -b 1 -b 2 -b 3 -co PHOTOMETRIC=RGB -co INTERLEAVE=PIXEL`."
)


@contextmanager
def open_photo(file: PathLike | BinaryIO, label: object = None) -> Iterator[Image.Image]:
    """A path or a seekable file as a PIL image. Whatever goes wrong with it inside the block becomes an InputError."""
    label = label or file
    with _explain_errors(label):
        try:
            opened = Image.open(file)
        except UnidentifiedImageError as error:
            with Path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
                stream.seek(0)
                if stream.read(4) in _TIFF_SIGNATURES:
                    raise InputError(f"{label} is a damaged or multispectral TIFF. {_TO_PLAIN_TIFF}") from error
            raise
        with opened as image:
            if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
                raise UnidentifiedImageError
            yield image


def page_numbers(image: Image.Image) -> list[int]:
    """What to `seek` for each picture of a multi-page TIFF or an animation. A plain photo has one."""
    if image.format not in _PAGED_FORMATS or not getattr(image, "is_animated", False):
        return [0]
    numbers = list(range(getattr(image, "n_frames", 1)))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        numbers = [number for number in numbers if not _is_overview(image, number)] or [0]
        image.seek(numbers[0])
    return numbers


def pixels_of(image: Image.Image, label: object) -> np.ndarray:
    """The image's current page as upright RGB uint8 [H,W,3]."""
    check_size(image.width, image.height, label)
    if image.mode == "F":
        raise InputError(f"{label} holds floating-point pixels, which have no set range. Save it with 8 or 16 bits.")
    with _explain_errors(label):
        _check_bands(image, label)
        packing = _packing(image)
        if image.mode.startswith("I"):
            return to_rgb(to_eight_bits(_deep_grey(image, label)))
        if packing.startswith("RGB") and ";16" in packing:  # Pillow keeps one byte of each colour, so ask for both
            high, low = (_unpack(image, _AS_BANDS | swaps) for swaps in ({}, _OTHER_BYTE))
            return to_rgb(to_eight_bits(high.astype(np.uint16) << 8 | low))
        if packing == "LA;16B":  # grey and alpha, whose four bytes fit where four colours would
            grey_and_alpha = _unpack(image, {"LA": "RGBA", ";16B": ""}).view(">u2")
            return to_rgb(to_eight_bits(grey_and_alpha.take([0, 0, 0, 1], axis=2)))
        if packing == "RGBa":
            return to_rgb(_unpack(image, _AS_BANDS))
        image = _upright(_load(image))
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return to_rgb(np.asarray(image if image.mode == mode else image.convert(mode)))


@contextmanager
def _explain_errors(label: object) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{label} is not a photo that Pillow can read. Save it as JPEG or PNG.") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{label} is past Pillow's size limit: {error} Scale it down.") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read the photo {label}: {error.strerror}. Check the path.") from error
        raise InputError(f"{label} is damaged or incomplete: {error}. Copy or save it again.") from error


def _is_overview(image: TiffImagePlugin.TiffImageFile, number: int) -> bool:
    image.seek(number)
    return bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _OVERVIEW_OR_MASK)


def _check_bands(image: Image.Image, label: object) -> None:
    """Refuse the TIFFs that Pillow would misread."""
    tags = getattr(image, "tag_v2", {})
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if bands > 2 and len(image.getbands()) == 1:
        raise InputError(f"{label} has {bands} bands and does not say which are colours. {_TO_PLAIN_TIFF}")
    if bands > 1 and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and 16 in tags[TiffImagePlugin.BITSPERSAMPLE]:
        raise InputError(f"{label} stores 16-bit bands one after another, which Pillow cannot read. {_TO_PLAIN_TIFF}")


def _deep_grey(image: Image.Image, label: object) -> np.ndarray:
    values = np.asarray(_upright(image))
    if int(values.max()) >= 1 << 16:
        raise InputError(f"{label} holds pixels of more than 16 bits. Save it with 8 or 16 bits.")
    return values.clip(0).astype(np.uint16)[..., None]


def _packing(image: Image.Image) -> str:
    """Pillow's name for how a PNG or TIFF that is not loaded yet stores its pixels, such as RGB;16B."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF"):
        return ""
    arguments = tiles[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def _unpack(image: Any, swaps: Mapping[str, str]) -> np.ndarray:
    """The image's file decoded afresh, with parts of its `_packing` swapped."""
    twin = Image.open(image.fp)
    twin.seek(image.tell())
    layout, semicolon, depth = _packing(twin).partition(";")
    packing = "".join(swaps.get(part, part) for part in (layout, semicolon + depth))
    twin.tile = [
        tile._replace(args=(packing, *tile.args[1:]) if isinstance(tile.args, tuple) else packing) for tile in twin.tile
    ]
    return np.asarray(_upright(twin))


def _load(image: Any) -> Image.Image:
    """`image` decoded, even if it is a JPEG that lacks only its end marker, as many cameras' streams do."""
    try:
        image.load()
        return image
    except OSError:
        if image.format != "JPEG" or image.fp is None:
            raise
        image.fp.seek(0)
        start = image.fp.read()
        # If no pixel is missing, then nothing that follows can change one.
        ended, padded = (Image.open(io.BytesIO(start + tail + _JPEG_END)) for tail in (b"", b"\xa5\x5a" * 256))
        if ended.tobytes() != padded.tobytes():
            raise
        return ended


def _upright(image: Image.Image) -> Image.Image:
    """Turned as its EXIF data says. ImageOps would write the other tags again too, and fail on a mistyped one."""
    image.load()  # which turns a TIFF by itself
    orientation = 1
    with suppress(Exception):  # viewers show such a photo as it is stored
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
