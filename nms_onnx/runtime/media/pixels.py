"""From arrays of any depth and number of bands to RGB uint8, by the same rules wherever they came from."""

import numpy as np
from PIL import Image

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError

_SENSOR_BITS = (8, 10, 12, 14, 16)
_ALPHA_SAMPLE_SIDE = 128


def check_size(width: int, height: int, label: object) -> None:
    if not width or not height:
        raise InputError(f"{label} has no pixels. Give a photo of at least 1x1.")
    limits.enforce(f"the longer side of {label}", max(width, height), limits.MAX_PHOTO_SIDE)
    limits.enforce(f"the pixel count of {label}", width * height, limits.MAX_PHOTO_PIXELS)


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """RGB [H,W,3] from uint8 [H,W,1, 3 or 4]. Transparent parts become white, and any other fourth band is left out."""
    if pixels.shape[2] == 1:
        return pixels.repeat(3, axis=2)
    if pixels.shape[2] == 4 and _is_transparency(pixels[..., 3]):
        image = Image.fromarray(pixels)
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return np.asarray(white)
    return pixels[..., :3]


def order_channels(photo: np.ndarray, channels: str) -> np.ndarray:
    """An RGB photo [H,W,3] as a contiguous array with `channels`, such as "bgra". It is copied only if it must be."""
    ordered = photo[..., ::-1] if channels.startswith("bgr") else photo
    if len(channels) == 3 and ordered.flags.c_contiguous:
        return ordered
    frame = np.full((*photo.shape[:2], len(channels)), 255, np.uint8)
    for channel in range(3):  # several times faster than one copy whose inner loop is three bytes long
        frame[..., channel] = ordered[..., channel]
    return frame


def to_eight_bits(pixels: np.ndarray) -> np.ndarray:
    """uint8 from uint16 [H,W,C]. Cameras store fewer bits in 16, so the scale is the least that holds the colours."""
    colours = pixels[..., :3]
    brightest = int(colours.max())
    bits = next(bits for bits in _SENSOR_BITS if brightest < 1 << bits)
    if bits > 8 and _was_stretched(colours):
        bits = 16  # merely dark
    alpha = pixels[..., 3:]
    alpha_bits = bits if alpha.max(initial=0) < 1 << bits else 16
    return np.dstack([(colours >> (bits - 8)).astype(np.uint8), (alpha >> (alpha_bits - 8)).astype(np.uint8)])


def _was_stretched(colours: np.ndarray) -> bool:
    """Whether 8-bit values were widened to 16 bits, with a low byte of 0 or a copy of the high one."""
    low = colours & 255
    return not low.any() or np.array_equal(low, colours >> 8)


def _is_transparency(band: np.ndarray) -> bool:
    """Whether a fourth band cuts something out. Files call infrared, depth and padding alpha too, so the values decide.

    A cut-out has more solid pixels than see-through ones.
    """
    rows, columns = (max(side // _ALPHA_SAMPLE_SIDE, 1) for side in band.shape)
    sample = band[::rows, ::columns]
    solid, clear = np.count_nonzero(sample == 255), np.count_nonzero(sample == 0)
    return bool(sample.size - solid - clear < solid < sample.size)
