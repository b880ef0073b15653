"""Writing pictures as an MP4 video, each at its own time."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.out_of_memory import raise_if_memory_is_short
from nms_onnx.runtime.media.listing import DRAWN_MARK
from nms_onnx.runtime.media.video import pyav

_TICK = Fraction(1, 90_000)  # of a second; every usual frame rate is a whole number of these
_BT601 = 6  # FFmpeg's number for the colours that it converts RGB to. Unless told, players assume others for HD.
_H264 = {"preset": "superfast", "crf": "21", "bf": "0"}  # with B-frames, an MP4 of uneven times can lose frames
# Until it is finished, the file is a series of fragments of one second, which play even if the rest is never written.
_MP4 = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "1000000"}


class Recording:
    """H.264 with no sound, at the size of the first picture."""

    def __init__(self, file: BinaryIO) -> None:
        self.added = 0
        self._name = file.name
        self._stream: Any = None
        self._last_tick, self._has_failed = -1, False

    def add(self, pixels: np.ndarray, time: float, rate: Fraction) -> None:
        """RGB uint8 `pixels` [H,W,3], to be shown `time` seconds from the start of a video of about this `rate`."""
        if pixels.shape[0] % 2 or pixels.shape[1] % 2:  # players need even sides
            pixels = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
        with _explain_errors():
            if self._stream is None:
                self._start(pixels.shape[1], pixels.shape[0], rate)
            frame = pyav().VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = self._last_tick = max(round(time / _TICK), self._last_tick + 1)
            frame.time_base = _TICK
            try:
                # No Python code runs between the two steps, so Ctrl-C cannot lose a packet that later frames need.
                list(map(self._stream.container.mux, map(self._stream.encode, [frame])))
            except OSError:
                self._has_failed = True
                raise
        self.added += 1

    def finish(self) -> None:
        with _explain_errors(), self._stream.container as container:
            if not self._has_failed:  # FFmpeg crashes if it is given more after a write that failed
                container.mux(self._stream.encode())

    def repair(self) -> bool:
        """Cut the file after its last whole fragment, and return whether it has any."""
        size, start, end, kinds = Path(self._name).stat().st_size, 0, 0, set()
        with Path(self._name).open("r+b") as file:
            while len(header := file.read(16)) == 16:  # an MP4 is a series of boxes, each with its length first
                length, kind, long_length = struct.unpack(">I4sQ", header)
                start += long_length if length == 1 else length
                if not length or start > size:
                    break
                kinds.add(kind)
                end = end if kind == b"moof" else start  # that only describes the data in the next box
                file.seek(start)
            file.truncate(end)
        return {b"moov", b"mdat"} <= kinds

    def _start(self, width: int, height: int, rate: Fraction) -> None:
        container = pyav().open(self._name, "w", format="mp4", container_options=dict(_MP4))
        container.metadata["comment"] = DRAWN_MARK
        stream = container.add_stream("h264", rate, dict(_H264))
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        stream.time_base = encoder.time_base = _TICK
        encoder.colorspace = _BT601
        self._stream = stream


@contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise_if_memory_is_short()
        raise  # a full disk, which whoever opened the file reports with its name
    except (pyav().FFmpegError, ValueError) as error:
        raise_if_memory_is_short()
        raise InputError(Message("FFmpeg cannot write this video as H.264: {}. Leave out {--draw}.", error)) from error
