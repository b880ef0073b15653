"""Every frame of a video, or page of a photo file, in order and one at a time."""

import errno
import math
import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.addresses import is_address
from nms_onnx.core.background import iterate_in_thread
from nms_onnx.core.errors import InputError
from nms_onnx.core.out_of_memory import raise_if_memory_is_short
from nms_onnx.core.process import keep_after_fork
from nms_onnx.runtime.media.decoding import open_photo, page_numbers, pixels_of
from nms_onnx.runtime.media.listing import is_video
from nms_onnx.runtime.media.video import PATIENCE, FrameConverter, Video, label_of, open_video, pyav

_USUAL_RATE = 25  # for a stream that gives neither times nor a rate
_SHORTFALL = 1.0  # seconds by which a whole video's frames may end before its header says
_B_FRAME = 3  # FFmpeg's number for this picture type
_UNKNOWN_AVI_LENGTH = 2**30  # what FFmpeg puts in the header of an AVI that it streams


class Frame(NamedTuple):
    number: int  # from 0
    time: float | None  # seconds since the first frame; None for a page
    pixels: np.ndarray  # RGB uint8 [H,W,3], as a player shows it


class Frames:
    """Iterates over a source's frames. If it is damaged, those that can be read come first and then an InputError."""

    def __init__(self, source: Video, label: str | None = None) -> None:
        self.source, self.label = source, label or label_of(source)
        self.count: int | None = None  # about how many there are, once the first has come; None if nobody knows
        self.rate = Fraction(_USUAL_RATE)  # frames a second, on average

    def __iter__(self) -> Generator[Frame, None, None]:
        source, video = self.source, keep_after_fork(self._video())
        if not isinstance(source, str | os.PathLike):
            return video
        if not is_address(source) and not is_video(Path(source)):
            return self._pages(Path(source))
        return video if os.path.isfile(source) else self._live(video)  # noqa: PTH113  (this one never raises)

    def _live(self, video: Generator[Frame, None, None]) -> Generator[Frame, None, None]:
        """An address, a device or a pipe can stall, and FFmpeg does not return for Ctrl-C while it waits."""
        try:
            yield from iterate_in_thread(video, PATIENCE if is_address(self.source) else None)
        except TimeoutError:
            raise InputError(
                f"{self.label} sent no frame for {PATIENCE} seconds. Check the camera and the network."
            ) from None

    def _pages(self, path: Path) -> Generator[Frame, None, None]:
        with open_photo(path) as image:
            pages = page_numbers(image)
            self.count = len(pages)
            for number, page in enumerate(pages):
                image.seek(page)
                yield Frame(number, None, pixels_of(image, path))

    def _video(self) -> Generator[Frame, None, None]:
        with open_video(self.source, self.label) as stream:
            self.rate = stream.guessed_rate or stream.average_rate or self.rate
            converter, decoder = FrameConverter(stream, self.label), _Decoder(stream, float(1 / self.rate))
            seconds = decoder.promised_end - decoder.start
            self.count = stream.frames % _UNKNOWN_AVI_LENGTH or round(seconds * self.rate) or None
            number, damaged_at = -1, None
            for number, frame in enumerate(decoder):
                if damaged_at is None and decoder.is_damaged:
                    damaged_at = decoder.clock.end
                yield Frame(number, decoder.time_of(frame), converter.convert(frame))
        if number < 0:
            raise InputError(f"{self.label} has no frame that can be read. Copy or record it again.")
        if decoder.is_damaged:
            damaged_at = decoder.clock.end if damaged_at is None else damaged_at
            raise InputError(
                f"{self.label} is damaged or breaks off at {damaged_at:.1f} s. "
                f"The {number + 1:,} frames that could be read were used. For the rest, copy or record it again."
            )


class _Decoder:
    """Iterates over every frame of a stream that decodes, and notes whether any is damaged or missing.

    `step` is the usual number of seconds between frames.
    """

    def __init__(self, stream: Any, step: float) -> None:
        self._stream, self._step, self.is_damaged = stream, step, False
        self.clock = self._display_clock = _Clock()
        self._decoding_clock = _Clock()
        self._has_display_times = False  # shown by packets whose times go back, as those of B-frames do
        self.start = float((stream.start_time or 0) * stream.time_base)
        self.promised_end = self.start  # by the track's own header: the file's may count a longer sound track
        self._is_cut_avi = False
        if stream.container.format.name == "avi":
            # Its header counts ticks, not frames. FFmpeg lowers the duration if the file is shorter than it says.
            self.promised_end += float(stream.frames % _UNKNOWN_AVI_LENGTH * stream.time_base)
            self._is_cut_avi = (stream.duration or 0) < stream.frames
        elif stream.duration:
            self.promised_end += float(stream.duration * stream.time_base)
        else:
            with suppress(KeyError, ValueError):
                hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))  # Matroska's
                self.promised_end = 3600 * hours + 60 * minutes + seconds

    def __iter__(self) -> Iterator[Any]:
        started, last_pts = False, -math.inf
        for packet in self._packets():
            if packet is not None and packet.pts is not None:
                self._has_display_times |= packet.pts < last_pts
                last_pts = packet.pts
            try:
                frames, faulty = self._stream.decode(packet), packet is not None and packet.is_corrupt
            except pyav().FFmpegError:
                raise_if_memory_is_short()
                frames, faulty = [], True
            if started:  # a camera's stream may start between keyframes
                self.is_damaged |= faulty or any(frame.is_corrupt for frame in frames)
            started |= bool(frames)
            yield from frames

    def time_of(self, frame: Any) -> float:
        """Return the seconds since the first frame. Call it once for each frame, in order."""
        base = self._stream.time_base
        lasts = float(frame.duration * base) if frame.duration > 0 else self._step
        self._display_clock.tick(None if frame.pts is None else float(frame.pts * base), lasts)
        self._decoding_clock.tick(None if frame.dts is None else float(frame.dts * base), self._step)
        # AVI and ASF, and copies of them, have times only in decoding order. Players go by when a frame comes out.
        if not self._has_display_times and frame.dts is not None and frame.pict_type == _B_FRAME:
            self.clock = self._decoding_clock
        return round(self.clock.now, 6)

    def _packets(self) -> Iterator[Any]:
        """Yield the picture's packets, and then None, which asks for the frames that the decoder still holds."""
        stream, count, end = self._stream, 0, self.start
        # Sound counts for the end, since WMV promises only the longest track. A cut AVI must reach its very last frame.
        sounds, shortfall = ((), self._step / 2) if self._is_cut_avi else (stream.container.streams.audio, _SHORTFALL)
        try:
            for packet in stream.container.demux(stream, *sounds):
                tick = packet.dts if packet.pts is None or self._is_cut_avi else packet.pts
                if tick is not None:
                    end = max(end, float((tick + (packet.duration or 0)) * packet.stream.time_base))
                if packet.stream.index == stream.index and packet.size:
                    count += 1
                    yield packet
            breaks_off = False
        except pyav().FFmpegError as error:
            breaks_off = not _is_normal_end(error, stream)
        if breaks_off:
            raise_if_memory_is_short()
        yield None
        self.is_damaged |= breaks_off or (end < self.promised_end - shortfall and count != stream.frames)


def _is_normal_end(error: Any, stream: Any) -> bool:
    """Return whether this error from reading a packet is only FFmpeg's way to report the end of a whole stream."""
    container = stream.container
    if container.format.name == "mpjpeg" and isinstance(error, pyav().InvalidDataError):
        try:  # Motion JPEG over HTTP ends with a boundary that has no picture after it
            return not next(container.demux(stream)).size
        except pyav().FFmpegError as next_error:
            error = next_error
    # A server that gave no length can mark the end only by closing the connection.
    return error.errno == errno.EIO and container.name.lower().startswith("http") and (container.size or 0) <= 0


class _Clock:
    """Each frame's own time, since rates vary. Where a frame has none, or the times start again, it counts on."""

    def __init__(self) -> None:
        self.now = self.end = 0.0  # the start and end of the last frame, in seconds since the first
        self._zero: float | None = None

    def tick(self, stamp: float | None, lasts: float) -> None:
        time = self.end
        if stamp is not None:
            if self._zero is None or stamp - self._zero < self.now:
                self._zero = stamp - time
            time = stamp - self._zero
        self.now, self.end = time, time + lasts
