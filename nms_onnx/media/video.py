"""Opening and decoding video through PyAV, which is imported only when there is one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nms_onnx.base.errors import InputError

SUFFIXES = frozenset(
    {".264", ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv"}
    | {".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise InputError('video needs PyAV. Run `pip install "nms-onnx[video]"`.') from error
    return av


@contextmanager
def open_video(source: Path) -> Iterator[Any]:
    """The main video stream of a file, as PyAV gives it."""
    av = pyav()
    try:
        container = av.open(str(source.absolute()), metadata_errors="replace")
    except av.FFmpegError as error:
        raise InputError(f"cannot read the video {source}: {error.strerror}. Check the file.") from error
    with container:
        stream = container.streams.best("video")
        if stream is None:
            raise InputError(f"{source} has no pictures. Give a video or a photo.")
        yield stream


def upright_pixels(frame: Any) -> np.ndarray:
    """A decoded frame as RGB uint8 [H,W,3], turned as a player would show it."""
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
