"""Samples of the user's pictures, from files, folders or videos. A video's frames are decoded only when read."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.runtime.media.decoding import open_photo, page_numbers, pixels_of
from nms_onnx.runtime.media.listing import list_media
from nms_onnx.runtime.media.video import FrameConverter, open_video, pyav

VIDEO_STILLS = 128


@dataclass(frozen=True)
class Still:
    """One frame of a video, to stand where a photo's path would."""

    path: Path
    number: int  # from 0
    read: Callable[[], np.ndarray] = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return f"{self.path.name} frame {self.number}"

    def __str__(self) -> str:
        return f"{self.path} frame {self.number}"


def pages_of(path: Path, count: int | None = None) -> list[Still]:
    """The pages of a multi-page TIFF or an animation, or `count` of them. Any other file has none."""
    pages = []
    # Most photos need not be opened to tell, and a pipe can be read only once.
    if path.suffix.lower() not in (".jpg", ".jpeg") and path.is_file():
        with suppress(InputError), open_photo(path) as image:  # whoever reads it will say what is wrong
            pages = page_numbers(image)
    if len(pages) < 2:
        return []
    numbers = _spread(0, len(pages), count or len(pages))
    reader = _PageReader(path, pages[numbers[-1]])
    return [Still(path, number, partial(reader.read, pages[number])) for number in numbers]


def stills_of(path: Path, count: int) -> list[Still]:
    """Up to `count` frames of a video."""
    with open_video(path) as stream:
        is_key = [packet.is_keyframe for packet in _packets(stream)]
    if not is_key:
        raise InputError(f"{path} has no frame that can be read. Copy or record it again.")
    keyframes = np.flatnonzero(is_key).tolist() or [0]
    numbers = _spread(keyframes[0], len(is_key), count)
    quicker = sorted({_keyframe_before(number, keyframes) for number in numbers})
    if len(quicker) == len(numbers):  # as well spread, and each decodes without the frames before it
        numbers = quicker
    reader = _VideoReader(path, keyframes)
    return [Still(path, number, partial(reader.read, number)) for number in numbers]


def _spread(start: int, stop: int, count: int) -> list[int]:
    """The middles of `count` equal parts."""
    return sorted({start + (2 * part + 1) * (stop - start) // (2 * count) for part in range(count)})


class _PageReader:
    """Keeps the file open until its `last` page is read, since an animation's pages build on the ones before."""

    def __init__(self, path: Path, last: int) -> None:
        self._path, self._last = path, last
        self._lock, self._open_file = Lock(), ExitStack()
        self._image: Any = None

    def read(self, page: int) -> np.ndarray:
        with self._lock, self._open_file as held:
            image, self._image = self._image or held.enter_context(open_photo(self._path)), None
            image.seek(page)
            pixels = pixels_of(image, self._path)
            if page != self._last:
                self._image, self._open_file = image, held.pop_all()
            return pixels


class _VideoReader:
    """Decodes onwards from where it is, so that stills read in order cost at most one decoding of the video.

    It counts packets instead of seeking, which raw streams and damaged files do not allow.
    """

    def __init__(self, path: Path, keyframes: Sequence[int]) -> None:
        self._path, self._keyframes = path, keyframes
        self._lock, self._open_file = Lock(), ExitStack()
        self._stream: Any = None
        self._packets: Iterator[Any] = iter(())
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self._packets_read, self._number = 0, -1

    def read(self, number: int) -> np.ndarray:
        with self._lock:
            keyframe = _keyframe_before(number, self._keyframes)
            if not keyframe <= self._number <= number:
                self._go_to(keyframe)
            while self._number < number:
                self._frame = next(self._frames, self._frame)  # trimmed and damaged packets give no frame
                self._number += 1
            if self._frame is None:
                raise InputError(f"{self._path} is damaged at frame {number}. Copy or record it again.")
            return self._converter.convert(self._frame)

    def _go_to(self, keyframe: int) -> None:
        if self._stream is None or keyframe < self._packets_read:
            self._open_file.close()
            self._stream = self._open_file.enter_context(open_video(self._path))
            self._packets, self._packets_read = _packets(self._stream), 0
            self._converter = FrameConverter(self._stream, self._path)
        while self._packets_read < keyframe:
            self._next_packet()
        self._stream.codec_context.flush_buffers()
        self._frames, self._frame, self._number = self._decode(), None, keyframe - 1

    def _next_packet(self) -> Any:
        self._packets_read += 1
        return next(self._packets, None)

    def _decode(self) -> Iterator[Any]:
        for packet in chain(iter(self._next_packet, None), [None]):  # None asks for the frames that are held back
            with suppress(pyav().FFmpegError):
                yield from self._stream.decode(packet)


def _keyframe_before(number: int, keyframes: Sequence[int]) -> int:
    return keyframes[bisect_right(keyframes, number) - 1]


def _packets(stream: Any) -> Iterator[Any]:
    """One for each frame, as far as the file can be read."""
    with suppress(pyav().FFmpegError):
        yield from (packet for packet in stream.container.demux(stream) if packet.size)


Source = Path | Still  # each has a `name` and prints as where it comes from; `read_photo` reads it


def file_of(source: Source) -> Path:
    return source if isinstance(source, Path) else source.path


def find_sources(paths: PathLike | Iterable[PathLike], stills: int = VIDEO_STILLS) -> list[Source]:
    """The photos and pages among `paths`, and about `stills` evenly spread frames that the videos among them share."""
    listing = list_media(paths)
    sources: list[Source] = []
    for photo in listing.photos:
        sources += pages_of(photo, stills) or [photo]
    for video in listing.videos:
        sources += stills_of(video, -(-stills // len(listing.videos)))
    return sources
