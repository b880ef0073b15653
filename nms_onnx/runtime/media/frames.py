"""The frames of a video or a camera, or the pages of a photo file, in order."""

import errno
import logging
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from threading import Event
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.addresses import is_address
from nms_onnx.core.background import in_batches, iterate_in_thread, take_newest
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.out_of_memory import raise_if_memory_is_short
from nms_onnx.core.process import keep_after_fork
from nms_onnx.runtime.media import live
from nms_onnx.runtime.media.decoding import open_photo, page_numbers, pixels_of
from nms_onnx.runtime.media.listing import is_video
from nms_onnx.runtime.media.live import DecodedFrame, DecodedFrames
from nms_onnx.runtime.media.video import PATIENCE, FrameConverter, Planes, Video, label_of, open_video, pyav
from nms_onnx.spec.frames import ColourSpaceName

_LOG = logging.getLogger("nms_onnx")
_USUAL_RATE = 25  # for a stream that gives neither times nor a rate
_SHORTFALL = 1.0  # seconds by which a whole video's frames may end before its header says
_LONGEST_WAIT = 0.2  # seconds for which a late frame waits for the next
_B_FRAME = 3  # FFmpeg's number for this picture type
_UNKNOWN_AVI_LENGTH = 2**30  # what FFmpeg puts in the header of an AVI that it streams
_LIVE_SCHEMES = ("rtsp", "rtmp", "rtp", "srt", "udp", "rist")  # others, such as http, carry files too
_SEGMENTED = ("hls", "dash")  # these formats bring several seconds of frames at once
_WITHOUT_TIMESTAMPS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes some up


class Frame(NamedTuple):
    number: int  # from 0, counting those that were dropped
    time: float | None  # seconds since the first frame; None for a page
    picture: np.ndarray | Planes
    dropped: int = 0  # how many of the frames before this one were left out for a newer one

    @property
    def pixels(self) -> np.ndarray:
        """RGB uint8 [H,W,3], as a player shows it."""
        return self.picture.pixels if isinstance(self.picture, Planes) else self.picture


def may_be_live(source: Video) -> bool:
    """Return whether `source` is an address or a device. An address may still prove to be a file's."""
    with suppress(OSError):  # whoever opens it will say what is wrong
        return is_address(source) or (isinstance(source, str | os.PathLike) and Path(source).is_char_device())
    return False


class Frames:
    """Iterates over a source's frames. If it is damaged, those that can be read come first and then an InputError.

    `frames` and `reconnect` are as for `Detector.video`. `warn` is told when a connection is lost and when it is back.
    If `unreadable` is given, it gets the InputError, which is then not raised. `colour_space` and `rotation` are as
    for FrameConverter.
    """

    def __init__(
        self,
        source: Video,
        label: str | None = None,
        *,
        frames: str | None = None,
        reconnect: float | None = None,
        warn: Callable[[str], object] = _LOG.warning,
        unreadable: Callable[[InputError], object] | None = None,
        colour_space: ColourSpaceName | None = None,
        rotation: int = 0,
    ) -> None:
        self._colour_space, self._rotation = colour_space, rotation
        self.source, self.label = source, label or label_of(source)
        self._wanted, self._reconnect, self._warn, self._unreadable = frames, reconnect, warn, unreadable
        if frames not in (None, "newest", "all"):
            raise InputError(Message("{--frames} cannot be {!r}: expected newest or all.", frames))
        if reconnect is not None:
            if isinstance(reconnect, bool) or not isinstance(reconnect, int | float) or not reconnect >= 0:
                raise InputError(Message("{--reconnect} cannot be {!r}: expected 0 or more seconds.", reconnect))
            if not may_be_live(source):
                raise self._refuse_reconnecting()
        # These are known once the first frame has come.
        self.count: int | None = None  # about how many frames there are; None if nobody knows
        self.rate = Fraction(_USUAL_RATE)  # frames a second, on average
        self.is_live = False
        self._comes_early = False  # whether frames can be read long before a player would show them

    @property
    def takes_newest(self) -> bool:
        return self._wanted == "newest" if self._wanted else self.is_live

    def __iter__(self) -> Generator[Frame, None, None]:
        return (frame for batch in self.batches(1) for frame in batch)

    def batches(self, size: int) -> Generator[list[Frame], None, None]:
        """Yield lists of `size` frames. Where the newest are taken, a list is never kept waiting to fill up."""
        stop, used = Event(), 0
        try:
            for batch in self._choose(size, stop):
                yield [
                    Frame(number, each.time, each.convert(), number - used - index)
                    for index, (number, each) in enumerate(batch)
                ]
                used += len(batch)
        except InputError as error:
            if self._unreadable is None:
                raise
            self._unreadable(error)
        finally:
            stop.set()

    def _choose(self, size: int, stop: Event) -> Iterator[list[tuple[int, DecodedFrame]]]:
        """Open the source, and return batches of the frames that are to be used, each with its number."""
        rest = self._connect()
        frames = keep_after_fork(_prepend(next(rest), rest))  # so a first connection that fails is an error
        if self.is_live and self._reconnect != 0:
            seconds = self._reconnect or live.RECONNECT_SECONDS
            frames = live.reconnect_after_drops(frames, self._connect, seconds, self.label, self._warn, stop)
        elif self._reconnect:
            raise self._refuse_reconnecting()
        if not self.takes_newest:
            return in_batches(enumerate(frames), size)
        if self._comes_early:
            frames = live.play_in_real_time(frames, stop)
        return take_newest((each for each in enumerate(frames)), size, lambda each: self._hold(each[1]))

    def _hold(self, frame: DecodedFrame) -> float:
        """Return the seconds to wait for a newer frame. One that is late is often the first of a backlog."""
        late = monotonic() - frame.due
        return min(late / 3, _LONGEST_WAIT) if late > 1 / self.rate else 0

    def _refuse_reconnecting(self) -> InputError:
        return InputError(Message("{--reconnect} is for live sources, and {} is a file. Leave it out.", self.label))

    def _connect(self) -> DecodedFrames:
        source, video = self.source, self._video()
        if not isinstance(source, str | os.PathLike):
            return video
        if not is_address(source) and not self.is_live and not is_video(Path(source)):
            return self._pages(Path(source))
        return video if os.path.isfile(source) else self._watch(video)  # noqa: PTH113  (this one never raises)

    def _watch(self, video: DecodedFrames) -> DecodedFrames:
        """An address, a device or a pipe can stall, and FFmpeg does not return for Ctrl-C while it waits."""
        try:
            yield from iterate_in_thread(video, PATIENCE if is_address(self.source) else None)
        except TimeoutError:
            raise InputError(
                f"{self.label} sent no frame for {PATIENCE} seconds. Check the camera and the network."
            ) from None

    def _pages(self, path: Path) -> DecodedFrames:
        with open_photo(path) as image:
            if self._wanted == "newest":
                raise InputError(Message("{--frames newest} is for video, and {} is a photo. Leave it out.", path))
            pages = page_numbers(image)
            self.count = len(pages)
            for page in pages:
                image.seek(page)
                yield DecodedFrame(None, partial(np.rot90, pixels_of(image, path), -self._rotation // 90))

    def _video(self) -> DecodedFrames:
        with open_video(self.source, self.label) as stream:
            self.rate = stream.guessed_rate or stream.average_rate or self.rate
            converter = FrameConverter(stream, self.label, self._colour_space, self._rotation)
            decoder = _Decoder(stream, float(1 / self.rate))
            seconds = decoder.promised_end - decoder.start
            has_timestamps = stream.container.format.name not in _WITHOUT_TIMESTAMPS
            arrivals = live.Arrivals(decoder.packets(), decoder.start, has_timestamps)
            self._find_out_if_live(stream, arrivals)
            if not self.is_live:
                self.count = stream.frames % _UNKNOWN_AVI_LENGTH or round(seconds * self.rate) or None
            number, damaged_at = -1, None
            for number, frame in enumerate(decoder.decode(arrivals)):
                if damaged_at is None and decoder.is_damaged:
                    damaged_at = decoder.clock.end
                if number == 0:
                    first_due = arrivals.due
                by_arrival = self.is_live and not has_timestamps
                time = round(arrivals.due - first_due, 6) if by_arrival else decoder.time_of(frame)
                yield DecodedFrame(time, converter.defer(frame), arrivals.due)
        if number < 0:
            raise InputError(f"{self.label} has no frame that can be read. Copy or record it again.")
        if decoder.is_damaged:
            damaged_at = decoder.clock.end if damaged_at is None else damaged_at
            raise InputError(
                f"{self.label} is damaged or breaks off at {damaged_at:.1f} s. "
                f"The {number + 1:,} frames that could be read were used. For the rest, copy or record it again."
            )

    def _find_out_if_live(self, stream: Any, arrivals: live.Arrivals) -> None:
        """A source is live if it states no length and, where it could be a file, comes no quicker than it plays."""
        if _states_length(stream):
            self._comes_early = True
        elif stream.container.format.name in _SEGMENTED:
            self.is_live, self._comes_early = may_be_live(self.source), True
        elif may_be_live(self.source):
            always = not is_address(self.source) or self.label.lower().startswith(_LIVE_SCHEMES)
            self.is_live |= arrivals.catch_up() or always
            self._comes_early = not self.is_live


def _states_length(stream: Any) -> bool:
    container, kind = stream.container, stream.container.format.name
    if kind not in _SEGMENTED and (container.size or 0) > 0:  # a playlist's size says nothing of its video
        return True
    if kind == "avi" or "mp4" in kind:  # FFmpeg gives these a duration even when they are streamed
        return bool(stream.frames % _UNKNOWN_AVI_LENGTH)
    return (container.duration or 0) > 0


def _prepend(first: DecodedFrame, rest: DecodedFrames) -> DecodedFrames:
    with closing(rest):
        yield first
        yield from rest


class _Decoder:
    """Decodes every frame of a stream that it can, and notes whether any is damaged or missing.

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

    def decode(self, packets: Iterable[Any]) -> Iterator[Any]:
        started, last_pts = False, -math.inf
        for packet in packets:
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

    def packets(self) -> Iterator[Any]:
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
