"""Every frame of a video, or page of a photo file, in order and one at a time."""

import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.base.errors import InputError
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
        return self._video()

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
            duration = _duration(stream)
            self.count = stream.frames or round(duration / clock.step) or None
            aspect = stream.sample_aspect_ratio
            damage: list[float] = []
            number = -1
            for number, frame in enumerate(_decoded(stream, clock, damage)):
                check_size(frame.width, frame.height, self.label)
                pixels = upright_pixels(frame, converter)
                self.pixel_aspect = 1 / aspect if aspect and pixels.shape[1] != frame.width else aspect
                yield Frame(number, clock.tick(frame), pixels)
        if number < 0:
            raise InputError(f"{self.label} has no frame that can be read. Copy or record it again.")
        if damage:
            problem = f"is damaged at {damage[0]:.1f} s"
        elif clock.end < duration - max(_SHORTFALL, 3 * clock.step):
            problem = f"stops at {clock.end:.1f} s of {duration:.1f} s"
        else:
            return
        raise InputError(f"{self.label} {problem}. The {number + 1:,} frames that could be read were used.")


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


def _decoded(stream: Any, clock: _Clock, damage: list[float]) -> Iterator[Any]:
    """Every frame that decodes. The time of each fault is added to `damage`."""
    failure = pyav().FFmpegError
    try:
        for packet in stream.container.demux(stream):
            try:
                frames, whole = packet.decode(), not packet.is_corrupt
            except failure:
                frames, whole = [], False
            whole = whole and not any(frame.is_corrupt for frame in frames)
            if not whole and clock.now is not None and not damage:  # a live stream starts between keyframes
                damage.append(clock.end)
            yield from frames
    except failure:
        damage.append(clock.end)
        with suppress(failure):
            yield from stream.decode(None)  # those that the decoder still holds


def _duration(stream: Any) -> float:
    """The seconds of video that the header promises, or 0. The whole file's may be those of a longer sound track."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    with suppress(KeyError, ValueError):
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))  # Matroska's, which is the end
        return 3600 * hours + 60 * minutes + seconds - float((stream.start_time or 0) * stream.time_base)
    return 0
