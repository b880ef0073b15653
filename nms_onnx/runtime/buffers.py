"""Camera buffers: checking those that a caller gives, and making one from an ordinary photo or a decoder's planes."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.runtime.media.frames import Frame
from nms_onnx.runtime.media.photos import as_pixels
from nms_onnx.runtime.media.pixels import check_size, order_channels
from nms_onnx.runtime.media.video import Planes
from nms_onnx.spec import options
from nms_onnx.spec.frames import (
    COLOUR_SPACES,
    REGION_INPUT,
    ROTATION_INPUT,
    ROTATIONS,
    WIDTH_INPUT,
    Geometry,
    region_problem,
)
from nms_onnx.spec.settings import Settings, read_options


class Buffer(NamedTuple):
    """One frame that is in a model's own format already, as its camera gives it."""

    data: np.ndarray


Picture = np.ndarray | Buffer  # an upright RGB photo, or a camera's buffer


def read_geometry(settings: Settings, label: object, rotation: Any, width: Any, region: Any) -> Geometry:
    """The model's geometry, with the values that were given for one call. Those that it cannot take are refused."""
    geometry = settings.geometry
    if rotation is not None:
        if isinstance(rotation, bool) or not isinstance(rotation, Integral) or rotation not in ROTATIONS:
            raise InputError(
                Message("{--rotation} cannot be {!r}: expected 0, 90, 180 or 270 degrees clockwise.", rotation)
            )
        if rotation != geometry.rotation:
            _require_input(settings, label, ROTATION_INPUT, Option("rotate", "free"))
        geometry = geometry._replace(rotation=int(rotation))
    if width is not None:
        _require_input(settings, label, WIDTH_INPUT, Option("padded_rows", True))
        if isinstance(width, bool) or not isinstance(width, Integral) or width < 1:
            raise InputError(f"width cannot be {width!r}: expected the picture's width in pixels.")
        geometry = geometry._replace(width=int(width))
    if region is not None:
        _require_input(settings, label, REGION_INPUT, Option("region", "free"))
        box = read_options({"region": region})["region"]
        is_box = isinstance(box, tuple) and len(box) == 4
        if problem := region_problem(box) if is_box else "expected X1,Y1,X2,Y2. Only `append` takes a polygon":
            raise InputError(Message("{--region} cannot be {!r}: {}.", options.plain(region), problem))
        geometry = geometry._replace(region=box)
    return geometry


def _require_input(settings: Settings, label: object, name: str, option: Option) -> None:
    if name not in settings.geometry_inputs:
        raise InputError(
            Message("{} cannot take this {}. Run `nms-onnx append` on it with {}.", label, Option(name), option)
        )


def is_batch_of_buffers(value: Any, settings: Settings) -> bool:
    """Whether `value` is an array [B,H x 3/2,W], which has as many axes as one photo."""
    return settings.format.depth is None and isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[2] > 4


def read_picture(value: Any, settings: Settings, geometry: Geometry, bgr: bool, is_upright: bool) -> Picture:
    """What a caller passed. An array in the model's own layout is a camera's buffer, and anything else is a photo.

    With `bgr`, an array's colours are in OpenCV's order. Unless a photo `is_upright`, it is rotated as a buffer is.
    """
    if isinstance(value, np.ndarray) and not settings.takes_plain_frames:
        layout, has_colours = settings.format, value.ndim == 3 and value.shape[2] in (3, 4)
        if layout.is_yuv and not has_colours:
            return Buffer(value)
        if not layout.is_yuv and (layout.depth != 1) == has_colours and _fits_frame(value, settings, geometry):
            colours = order_channels(as_pixels(value, bgr), layout.channels) if has_colours else np.atleast_3d(value)
            return Buffer(colours)
    if geometry.width:
        raise InputError(f"width describes a buffer of {settings.frame_format}, and this is a photo. Leave it out.")
    pixels = as_pixels(value, bgr)
    return pixels if is_upright else np.rot90(pixels, -geometry.rotation // 90)


def _fits_frame(array: np.ndarray, settings: Settings, geometry: Geometry) -> bool:
    if settings.frame is None or geometry.width or array.ndim < 2:
        return True
    width, height = settings.frame
    return len(array) == height and (array.shape[1] >= width if settings.padded_rows else array.shape[1] == width)


def measure_picture(buffer: np.ndarray, settings: Settings, geometry: Geometry) -> tuple[int, int]:
    """The (width, height) of the picture in one buffer, without its row padding and before it is rotated."""
    stored, height = settings.format.size(buffer.shape)
    return geometry.width or (settings.frame[0] if settings.frame and settings.padded_rows else stored), height


def check_buffer(buffer: np.ndarray, settings: Settings, geometry: Geometry, label: object) -> None:
    """Raise InputError unless the model can take `buffer`."""
    name, layout = settings.frame_format, settings.format
    has_axes = buffer.ndim == (3 if layout.depth else 2)
    if buffer.dtype != np.uint8 or not has_axes or list(buffer.shape) != layout.shape(*layout.size(buffer.shape)):
        shape = f"height, width, {layout.depth}" if layout.depth else "height x 3/2, width"
        raise InputError(
            f"a buffer of {name} must be uint8 [{shape}], not {buffer.dtype} {list(buffer.shape)}. "
            "Pass it as the camera gives it, or pass a photo with 3 channels."
        )
    (stored, height), size = layout.size(buffer.shape), measure_picture(buffer, settings, geometry)
    check_size(stored, height, "the buffer")
    if size[0] > stored:
        raise InputError(f"a width of {size[0]} is beyond the buffer's rows of {stored} pixels. Give it in pixels.")
    if problem := layout.size_problem(size) or layout.size_problem((stored, height)):
        raise InputError(f"{name} {problem}, but this is {size[0]}x{height} in rows of {stored}. Check the buffer.")
    if settings.frame and size != settings.frame:
        raise InputError(
            f"{label} takes frames of {settings.frame[0]}x{settings.frame[1]}, and this buffer holds "
            f"{size[0]}x{size[1]}. " + Message("Run `nms-onnx append` on it with another {--frame}, or {--frame off}.")
        )


def encode_photo(photo: np.ndarray, settings: Settings, geometry: Geometry) -> np.ndarray:
    """The buffer that a camera would give for an upright RGB photo [H,W,3], whose size suits the format."""
    layout = settings.format
    if "r" in layout.channels:
        return order_channels(np.rot90(photo, geometry.rotation // 90), layout.channels)
    image, space = Image.fromarray(photo), COLOUR_SPACES[settings.colour_space]
    if not layout.is_yuv:
        return pack_planes({"y": np.asarray(image.convert("L"))}, settings, geometry)
    small = image.reduce(geometry.turn(layout.multiple))
    planes = zip("yuv", (image, small, small), space.matrix, space.black, strict=True)
    return pack_planes(
        {name: np.asarray(each.convert("L", (*row, black))) for name, each, row, black in planes}, settings, geometry
    )


def read_frame(frame: Frame, settings: Settings, geometry: Geometry) -> Picture:
    """A video's frame as a buffer of the decoder's own planes where their size suits the model, or else as a photo."""
    if isinstance(frame.picture, Planes):
        height, width = frame.picture.arrays["y"].shape
        size = geometry.turn((width, height))
        if settings.frame in (None, size) and not settings.format.size_problem(size):
            return Buffer(pack_planes(frame.picture.arrays, settings, geometry))
    return frame.pixels


def pack_planes(upright: Mapping[str, np.ndarray], settings: Settings, geometry: Geometry) -> np.ndarray:
    """A buffer from the planes "y", "u" and "v" of an upright picture. Chroma is repeated or skipped to fit."""
    planes = {name: np.rot90(values, geometry.rotation // 90) for name, values in upright.items()}
    height, width = planes["y"].shape
    buffer = np.empty([int(length) for length in settings.format.shape(width, height)], np.uint8)
    for plane in settings.format.planes:
        cells = buffer.reshape(-1, plane.row_bytes(width) // len(plane.channels), len(plane.channels))
        own = cells[height // 2 * plane.start :][: height // plane.shared_by[1], plane.offset :: plane.step]
        for index, name in enumerate(plane.channels):
            own[..., index] = _resize_chroma(planes[name], own.shape[:2])
    return buffer


def _resize_chroma(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, (length, wanted) in enumerate(zip(values.shape, shape, strict=True)):
        if length != wanted:
            values = values.take(np.arange(wanted) * length // wanted, axis)
    return values
