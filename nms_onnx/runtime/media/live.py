"""What live sources need beyond decoding: telling them from files, timing their frames, and reconnecting."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from threading import Event
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.runtime.media.video import Planes

RECONNECT_SECONDS = 300  # by default; enough for a camera to restart
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0  # seconds between attempts to reconnect
# A stream has caught up once it gains less than `_GAIN` seconds on the clock in `_STEADY` seconds.
_GAIN, _STEADY = 0.1, 0.5
_MOST_PACKETS, _MOST_SECONDS = 1000, 10  # a source that has not caught up after either is no camera
_RECOVERY = 0.02  # the share of a lasting delay that each packet writes off, as when a camera's clock is slow


class DecodedFrame(NamedTuple):
    """A frame that is not converted to an array yet, since it may be dropped."""

    time: float | None  # seconds since the first frame; None for a page
    convert: Callable[[], np.ndarray | Planes]
    due: float = math.inf  # for a live source, when it would have come with no delay, by `time.monotonic`


DecodedFrames = Generator[DecodedFrame, None, None]


class Arrivals:
    """Iterates over a stream's packets, and sets `due` to when the current one would have come with no delay.

    Packets come late while the stream is being opened, and after a stall. The one that came soonest for its timestamp
    shows how the stream's clock relates to ours. If it has no timestamps, a packet is due when it comes.
    """

    def __init__(self, packets: Iterator[Any], start: float, has_timestamps: bool) -> None:
        self.due = math.inf
        self._stamp, self._has_timestamps = start, has_timestamps
        self._offset = self._last_delay = math.inf  # our clock less the stream's: at best, and for the last packet
        self._packets, self._read_ahead = map(self._note_arrival, packets), deque[tuple[Any, float]]()

    def catch_up(self) -> bool:
        """Read ahead until packets come no quicker than they play, and return whether they do. A file's never do."""
        started = steady_since = monotonic()
        offset = math.inf
        for packet, stamp in self._packets:
            self._read_ahead.append((packet, stamp))
            if packet is None or len(self._read_ahead) > _MOST_PACKETS or monotonic() > started + _MOST_SECONDS:
                break
            if self._offset < offset - _GAIN:
                offset, steady_since = self._offset, monotonic()
            elif monotonic() > steady_since + _STEADY:
                return True
        return False

    def __iter__(self) -> Iterator[Any]:
        while item := self._read_ahead.popleft() if self._read_ahead else next(self._packets, None):
            packet, stamp = item
            self.due = stamp + self._offset
            yield packet

    def _note_arrival(self, packet: Any) -> tuple[Any, float]:
        now, last_stamp = monotonic(), self._stamp
        if not self._has_timestamps:
            self._stamp = now
        elif packet is not None and packet.dts is not None:
            self._stamp = float(packet.dts * packet.time_base)
        delay = now - self._stamp
        if self._last_delay - delay < (self._stamp - last_stamp) / 2:  # it is not catching up
            self._offset += _RECOVERY * (delay - self._offset)
        self._offset, self._last_delay = min(self._offset, delay), delay
        return packet, self._stamp


def play_in_real_time(frames: DecodedFrames, stop: Event) -> DecodedFrames:
    """Yield each of `frames` no sooner than a player would show it, until `stop` is set."""
    started = monotonic()
    with closing(frames):
        for frame in frames:
            if stop.wait(started + (frame.time or 0) - monotonic()):
                return
            yield frame


def reconnect_after_drops(
    frames: DecodedFrames,
    connect: Callable[[], DecodedFrames],
    seconds: float,
    label: str,
    warn: Callable[[str], object],
    stop: Event,
) -> DecodedFrames:
    """Yield `frames`, which must not be empty, and whenever they end or fail, those of a new connection.

    Times go on across the gap, by our clock. Raises InputError if no attempt gives a frame within `seconds` of a drop,
    and ends without another attempt once `stop` is set.
    """
    lost_at, pause = None, _FIRST_PAUSE
    time, origin = 0.0, math.inf  # the last frame's time, and what our clock showed at time 0
    while True:
        shift, problem = 0.0, f"{label} ended its stream."
        try:
            with closing(frames):
                for frame in frames:
                    if lost_at:
                        shift, lost_at, pause = max(frame.due - origin, time + 0.001), None, _FIRST_PAUSE
                        warn(f"{label} is back, after {shift - time:.1f} s without frames.")
                    time = round((frame.time or 0) + shift, 6)
                    origin = min(origin, frame.due - time)
                    yield frame._replace(time=time)
        except InputError as error:
            problem = str(error)
        if not lost_at and not stop.is_set():
            warn(f"lost {label}. Trying to reconnect" + (f" for {seconds:g} s." if seconds < math.inf else "."))
        lost_at = lost_at or monotonic()
        left = lost_at + seconds - monotonic()
        if left <= 0:
            template = "gave up reconnecting after {:g} s: {} To try for longer, raise {--reconnect}."
            raise InputError(Message(template, seconds, problem))
        if stop.wait(min(pause, left)):
            return
        frames, pause = connect(), min(2 * pause, _LONGEST_PAUSE)
