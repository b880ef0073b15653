"""Every frame of a video, or page of a photo file, in order and one at a time."""

import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.base.errors import InputError
from nms_onnx.base.exhaustion import raise_if_memory_is_short
from nms_onnx.base.forking import keep_after_fork
from nms_onnx.media.decoding import open_photo, page_numbers, pixels_of
from nms_onnx.media.listing import is_video
from nms_onnx.media.pixels import check_size
from nms_onnx.media.video import Video, is_address, label_of, open_video, pyav, upright_pixels

_USUAL_RATE = 25  # for a stream that gives neither times nor a rate
_SHORTFALL = 1.0  # seconds by which a whole video's frames may end before its header says


class Frame(NamedTuple):
    number: int  # from 0
    time: float | None  # seconds since the first frame; None for a page
    pixels: np.ndarray  # RGB uint8 [H,W,3], upright


class Frames:
    """Iterates over a source's frames. If it is damaged, those that can be read come first and then an InputError."""

    def __init__(self, source: Video) -> None:
        self.source, self.label = source, label_of(source)
        self.count: int | None = None  # about how many there are, once the first has come; None if nobody knows
        self.rate = Fraction(_USUAL_RATE)  # frames a second, on average
        self.pixel_aspect: Fraction | None = None  # an upright pixel's width over its height

    def __iter__(self) -> Generator[Frame, None, None]:
        source = self.source
        if isinstance(source, str | os.PathLike) and not is_address(source) and not is_video(Path(source)):
            return self._pages(Path(source))
        return keep_after_fork(self._video())

    def _pages(self, path: Path) -> Generator[Frame, None, None]:
        with open_photo(path) as image:
            pages = page_numbers(image)
            self.count = len(pages)
            for number, page in enumerate(pages):
                image.seek(page)
                yield Frame(number, None, pixels_of(image, path))

    def _video(self) -> Generator[Frame, None, None]:
        with open_video(self.source) as stream:
            self.rate = stream.guessed_rate or stream.average_rate or self.rate
            converter, clock = pyav().video.reformatter.VideoReformatter(), _Clock(float(1 / self.rate))
            decoder, aspect = _Decoder(stream), stream.sample_aspect_ratio
            self.count = stream.frames or round((decoder.promised_end - decoder.start) * self.rate) or None
            number, damaged_at = -1, None
            for number, frame in enumerate(decoder):
                if damaged_at is None and decoder.is_damaged:
                    damaged_at = clock.end
                check_size(frame.width, frame.height, self.label)
                pixels = upright_pixels(frame, converter)
                self.pixel_aspect = 1 / aspect if aspect and pixels.shape[1] != frame.width else aspect
                yield Frame(number, clock.tick(frame), pixels)
        if number < 0:
            raise InputError(f"{self.label} has no frame that can be read. Copy or record it again.")
        if decoder.is_damaged:
            raise InputError(
                f"{self.label} is damaged or breaks off at {clock.end if damaged_at is None else damaged_at:.1f} s. "
                f"The {number + 1:,} frames that could be read were used. For the rest, copy or record it again."
            )


class _Decoder:
    """Iterates over every frame of a stream that decodes, and notes whether any is damaged or missing."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.is_damaged = stream, False
        self.start = float((stream.start_time or 0) * stream.time_base)
        self.promised_end = self.start  # by the track's own header: the file's may count a longer sound track
        if stream.duration:
            self.promised_end += float(stream.duration * stream.time_base)
        else:
            with suppress(KeyError, ValueError):
                hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))  # Matroska's
                self.promised_end = 3600 * hours + 60 * minutes + seconds

    def __iter__(self) -> Iterator[Any]:
        stream, failure = self._stream, pyav().FFmpegError
        started, packets, end = False, 0, self.start
        try:
            for packet in stream.container.demux(stream, *stream.container.streams.audio):
                tick = packet.dts if packet.pts is None else packet.pts
                if tick is not None:
                    end = max(end, float((tick + (packet.duration or 0)) * packet.stream.time_base))
                if packet.stream.index != stream.index:  # sound counts for the end: WMV promises only the longest track
                    continue
                packets += packet.size > 0
                try:
                    frames, faulty = packet.decode(), packet.is_corrupt
                except failure:
                    raise_if_memory_is_short()
                    frames, faulty = [], True
                if started:  # a camera's stream may start between keyframes
                    self.is_damaged |= faulty or any(frame.is_corrupt for frame in frames)
                started |= bool(frames)
                yield from frames
        except failure:
            raise_if_memory_is_short()
            with suppress(failure):
                yield from stream.decode(None)  # those that the decoder still holds
            self.is_damaged = True
        if end < self.promised_end - _SHORTFALL and packets != stream.frames:
            self.is_damaged = True


class _Clock:
    """Each frame's own time, since rates vary. Where a frame has none, or the times start again, it counts on."""

    def __init__(self, step: float) -> None:
        self.step = step
        self.now: float | None = None
        self.end = 0.0  # of the last frame
        self._zero: float | None = None

    def tick(self, frame: Any) -> float:
        time = self.end
        if frame.time is not None:
            if self._zero is None or (self.now is not None and frame.time - self._zero < self.now):
                self._zero = frame.time - time
            time = frame.time - self._zero
        lasts = float(frame.duration * frame.time_base) if frame.duration > 0 and frame.time_base else self.step
        self.now, self.end = time, time + lasts
        return round(time, 6)
