"""Opening and decoding video through PyAV, which is imported only when there is one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nms_onnx.base.errors import InputError
from nms_onnx.base.exhaustion import raise_if_memory_is_short
from nms_onnx.base.files import PathLike
from nms_onnx.media.pixels import check_size

Video = PathLike | BinaryIO  # a file, a device, an address such as rtsp://camera/1, or an open file

SUFFIXES = frozenset(
    {".264", ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv"}
    | {".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
_PATIENCE = 30  # seconds without an answer from an address


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise InputError('video needs PyAV. Run `pip install "nms-onnx[video]"`.') from error
    return av


def is_address(source: object) -> bool:
    return isinstance(source, str) and re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", source) is not None


def label_of(source: Video) -> str:
    """A name for messages and results. An address loses its password and its query, which often holds one."""
    if is_address(source):
        scheme, _, rest = str(source).partition("://")
        return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
    return Path(source).as_posix() if isinstance(source, str | os.PathLike) else "the video"


@contextmanager
def open_video(source: Video) -> Iterator[Any]:
    """The main video stream of `source`, as PyAV gives it."""
    av, label = pyav(), label_of(source)
    try:
        if is_address(source):
            container = av.open(source, metadata_errors="replace", timeout=_PATIENCE)
        elif isinstance(source, str | os.PathLike):  # absolute, or FFmpeg takes 12:30.mp4 for an address
            container = av.open(str(Path(source).absolute()), metadata_errors="replace")
        elif hasattr(source, "read"):
            container = av.open(source, "r", metadata_errors="replace")
        else:
            raise InputError(f"a video is a path, an address or an open binary file, not {type(source).__name__}.")
    except (OSError, av.FFmpegError) as error:  # not chained: PyAV's message repeats the whole address
        raise_if_memory_is_short()
        raise InputError(_cannot_open(label, error)) from None
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{label} has no pictures that FFmpeg can decode. Give a video or a photo.")
        check_size(stream.width or 1, stream.height or 1, label)  # a live stream may not know its size yet
        yield stream


def upright_pixels(frame: Any, converter: Any = None) -> np.ndarray:
    """A decoded frame as RGB uint8 [H,W,3], turned and mirrored as a player would show it.

    A `converter`, one of PyAV's VideoReformatters, saves setting one up for each frame.
    """
    pixels = (converter or pyav().video.reformatter.VideoReformatter()).reformat(frame, format="rgb24").to_ndarray()
    display = frame.side_data.get("DISPLAYMATRIX")
    if display is None:
        return pixels
    (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(display, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(x_to_y) > abs(x_to_x):
        pixels, across, down = pixels.swapaxes(0, 1), y_to_x, x_to_y
    else:
        across, down = x_to_x, y_to_y
    pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    turned = np.empty(pixels.shape, np.uint8)
    for channel in range(3):  # several times faster than one copy whose inner loop is three bytes long
        turned[..., channel] = pixels[..., channel]
    return turned


def _cannot_open(label: str, error: Any) -> str:
    if isinstance(error, OSError) or is_address(label):
        return f"cannot open the video {label}: {error.strerror}. Check the path or address."
    return (
        f"{label} is not a video that FFmpeg can read, or is cut short: {error.strerror}. "
        "Copy it again. An MP4 whose recording was not stopped lacks its index, and must be repaired first."
    )
