"""Opening and decoding video through PyAV, which is imported only when there is one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import numpy as np

from nms_onnx.core.addresses import is_address, redact_address, refuse_address
from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.core.out_of_memory import raise_if_memory_is_short
from nms_onnx.runtime.media.pixels import check_size, order_channels
from nms_onnx.spec.frames import ColourSpaceName

Video = PathLike | BinaryIO  # a file, a device, an address such as rtsp://camera/1, or an open file

SUFFIXES = frozenset(
    {".264", ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv"}
    | {".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
PATIENCE = 30  # seconds without a frame from an address
# Colour matrices, by their numbers in ITU-T H.273.
_RESERVED, _YCGCO = 3, 8
_UNREADABLE_MATRICES = {
    10: "BT.2020 constant luminance",
    11: "SMPTE ST 2085",
    12: "chromaticity-derived",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_PLANAR = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")
_BT709, _BT601 = 1, (2, 5, 6)  # 2 is "not stated", which FFmpeg reads as BT.601


class Planes:
    """A decoded frame's Y, U and V as upright uint8 views. It becomes RGB only if `pixels` is read."""

    def __init__(self, arrays: dict[str, np.ndarray], convert: Callable[[], np.ndarray]) -> None:
        self.arrays, self._convert = arrays, convert

    @cached_property
    def pixels(self) -> np.ndarray:
        return self._convert()

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.pixels,)  # the decoder cannot be pickled


def pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise InputError('video needs PyAV. Run `pip install "nms-onnx[video]"`.') from error
    return av


def label_of(source: Video) -> str:
    """A name for messages and results, which holds no password."""
    if is_address(source):
        return redact_address(str(source))
    refuse_address(source)
    return Path(source).as_posix() if isinstance(source, str | os.PathLike) else "the video"


@contextmanager
def open_video(source: Video, label: str | None = None) -> Iterator[Any]:
    """The main video stream of `source`, as PyAV gives it."""
    av, label = pyav(), label or label_of(source)
    container = None
    try:
        if is_address(source):
            # This only frees a thread that was given up on. PyAV's own timeout would crash that thread at exit.
            option = "timeout" if label.lower().startswith(("rtsp", "udp")) else "rw_timeout"
            options = {option: f"{2 * PATIENCE}000000"}
            if label.lower().startswith("rtsp"):
                options["rtsp_flags"] = "prefer_tcp"  # UDP loses parts of frames
            container = av.open(source, container_options=options)
        elif isinstance(source, str | os.PathLike):  # absolute, or FFmpeg takes 12:30.mp4 for an address
            container = av.open(str(Path(source).absolute()))
        elif hasattr(source, "read"):
            container = av.open(source, "r")
        else:
            raise InputError(f"a video is a path, an address or an open binary file, not {type(source).__name__}.")
    except (OSError, av.FFmpegError) as error:
        problem = _cannot_open(label, error)
    if container is None:  # raised out here, or it would carry PyAV's error, which holds the whole address
        raise_if_memory_is_short()
        raise InputError(problem)
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{label} has no pictures that FFmpeg can decode. Give a video or a photo.")
        coded = stream.codec_context
        check_size(coded.width or 1, coded.height or 1, label)  # a live stream may not know its size yet
        yield stream


class FrameConverter:
    """Converts the decoded frames of one stream to RGB uint8 [H,W,3], as a player would show them.

    Pixels that are not square are stretched along one side, so that no detail is lost. A frame that is in
    `colour_space` already is left as Planes. Each is then turned clockwise by `rotation` degrees.
    """

    def __init__(
        self, stream: Any, label: object, colour_space: ColourSpaceName | None = None, rotation: int = 0
    ) -> None:
        self._decoder, self._label, self._colour_space, self._rotation = (
            stream.codec_context,
            label,
            colour_space,
            rotation,
        )
        self._reformatter, self._lock = pyav().video.reformatter.VideoReformatter(), Lock()
        # A pixel's width over its height. The container's value overrides the one that the decoder starts with.
        self._aspect = self._first_aspect = stream.sample_aspect_ratio
        self._first_coded_aspect = self._decoder.sample_aspect_ratio

    def convert(self, frame: Any) -> np.ndarray:
        return self._to_rgb(frame, self._display_size(frame))

    def defer(self, frame: Any) -> Callable[[], np.ndarray | Planes]:
        """Return a function that converts `frame`. Another thread may call it after the decoder has moved on."""
        size = self._display_size(frame)
        to_rgb = partial(self._to_rgb, frame, size)
        if self._colour_space and size == (frame.width, frame.height) and _colour_space_of(frame) == self._colour_space:
            return partial(self._to_planes, frame, to_rgb)
        return to_rgb

    def _to_planes(self, frame: Any, to_rgb: Callable[[], np.ndarray]) -> Planes:
        check_size(frame.width, frame.height, self._label)
        rows = (np.frombuffer(x, np.uint8).reshape(x.height, x.line_size)[:, : x.width] for x in frame.planes)
        return Planes({name: self._upright(each, frame) for name, each in zip("yuv", rows, strict=True)}, to_rgb)

    def _reformat(self, *arguments: Any, **options: Any) -> Any:
        with self._lock:  # the pixels of Planes may be read on any thread
            return self._reformatter.reformat(*arguments, **options)

    def _to_rgb(self, frame: Any, size: tuple[int, int]) -> np.ndarray:
        matrix = None if frame.format.is_rgb else frame.colorspace
        check_size(*size, self._label)
        if matrix == _YCGCO:  # FFmpeg has no conversion for it, so it only resamples the planes
            planes = self._reformat(frame, *size, "yuv444p", src_colorspace="ITU601", dst_colorspace="ITU601")
            pixels = _ycgco_to_rgb(planes.to_ndarray(), full_range=planes.color_range == 2)
            return _copy_if_turned(self._upright(pixels, frame), pixels)
        if matrix in _UNREADABLE_MATRICES:
            raise InputError(
                f"{self._label} stores its colours with the {_UNREADABLE_MATRICES[matrix]} matrix, which FFmpeg "
                "cannot convert to RGB here. Export or convert it with BT.709 colours."
            )
        if matrix == _RESERVED or (matrix or 0) > max(_UNREADABLE_MATRICES):  # players take these for "not stated"
            frame.colorspace = 2
        rgb = self._reformat(frame, *size, "rgb24")
        pixels = rgb.to_ndarray().copy() if rgb is frame else rgb.to_ndarray()  # the decoder may build on its own frame
        return _copy_if_turned(self._upright(pixels, frame), pixels)

    def _upright(self, pixels: np.ndarray, frame: Any) -> np.ndarray:
        """A view of `pixels`, turned and mirrored as their frame's display matrix says, and then by `rotation`."""
        if (display := frame.side_data.get("DISPLAYMATRIX")) is not None:
            (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(display, np.int32).reshape(3, 3)[:2, :2].tolist()
            if abs(x_to_y) > abs(x_to_x):
                pixels, across, down = pixels.swapaxes(0, 1), y_to_x, x_to_y
            else:
                across, down = x_to_x, y_to_y
            pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        return np.rot90(pixels, -self._rotation // 90)

    def _display_size(self, frame: Any) -> tuple[int, int]:
        decoder = self._decoder
        if (decoder.width, decoder.height) == (frame.width, frame.height):  # or it is ahead, at a change of format
            coded = decoder.sample_aspect_ratio
            self._aspect = self._first_aspect if coded == self._first_coded_aspect else coded
        aspect = self._aspect or 1
        return round(frame.width * max(aspect, 1)), round(frame.height / min(aspect, 1))


def _ycgco_to_rgb(planes: np.ndarray, full_range: bool) -> np.ndarray:
    """Return RGB uint8 [H,W,3] for the uint8 planes Y, Cg and Co [3,H,W]."""
    luma, green, orange = planes.astype(np.int16) - np.array([0, 128, 128], np.int16)[:, None, None]
    rgb = np.dstack([luma - green + orange, luma + green, luma - green - orange])
    return (rgb if full_range else np.rint((rgb - 16) * np.float32(255 / 219))).clip(0, 255).astype(np.uint8)


def _colour_space_of(frame: Any) -> ColourSpaceName | None:
    """That of a frame with three planes of 8-bit YUV, where it is one that a model can take."""
    if frame.format.name not in _PLANAR or frame.planes[0].line_size < 0:
        return None
    if frame.color_range == 2 or frame.format.name.startswith("yuvj"):
        return "jpeg" if frame.colorspace in _BT601 else None
    return "bt601" if frame.colorspace in _BT601 else "bt709" if frame.colorspace == _BT709 else None


def _copy_if_turned(view: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return pixels if view.strides == pixels.strides else order_channels(view, "rgb")


def _cannot_open(label: str, error: Any) -> str:
    if is_address(label):
        return f"cannot open the video {label}: {error.strerror}. Check the address, and percent-encode its password."
    if isinstance(error, OSError):
        return f"cannot open the video {label}: {error.strerror}. Check the path."
    return (
        f"{label} is not a video that FFmpeg can read, or is cut short: {error.strerror}. "
        "Copy it again. An MP4 whose recording was not stopped lacks its index, and must be repaired first."
    )
