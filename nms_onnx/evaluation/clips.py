"""What `--fixed-camera` saves and loses on consecutive frames, against looking at each of them whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.background import in_batches
from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.core.timing import cpu_time
from nms_onnx.pipeline.results import Result
from nms_onnx.reference.matching import SURE, count_matches
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.media.frames import Frames
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source, Still, find_sources

_TURN = 10  # frames
_SECONDS, _MOST_FRAMES = 15, 300  # that the summary spends

Detect = Callable[[np.ndarray], Detections]


@dataclass(frozen=True)
class ClipGain:
    """Mean CPU times for one frame. Each pair counts detections, and those of them that the other way finds too."""

    frames: int
    whole_ms: float
    ms: float
    found: tuple[int, int]  # by looking at the whole frame
    sure: tuple[int, int]  # of those
    own_found: tuple[int, int]  # by looking at what changed
    own_sure: tuple[int, int]


class Turn(NamedTuple):
    results: list[tuple[Any, ...]]  # for each frame, what each call returned
    ms: np.ndarray  # [calls] CPU time for all of these frames


def run_in_turns(calls: Sequence[Callable[[np.ndarray], Any]], frames: Iterable[np.ndarray]) -> Iterator[Turn]:
    """Run each of `calls` on `frames`, on the calling thread.

    They take turns of several frames, so that drift falls on all alike, and each finds its weights in the cache.
    """
    for turn in in_batches(frames, _TURN):
        results, stamps = [], [cpu_time()]
        for call in calls:
            results.append([call(frame) for frame in turn])
            stamps.append(cpu_time())
        yield Turn(list(zip(*results, strict=True)), 1000 * np.diff(stamps))


def compare_on_clip(whole: Detect, stream: Detect, frames: Iterable[np.ndarray]) -> ClipGain:
    """Time and compare both on `frames`, of which there must be some."""
    ms, counts, total = np.zeros(2), np.zeros((4, 2), int), 0
    for turn in run_in_turns((whole, stream), frames):
        ms, total = ms + turn.ms, total + len(turn.results)
        for both in turn.results:
            pairs = [(one[one.scores > floor], other) for one, other in (both, both[::-1]) for floor in (0, SURE)]
            counts += [(len(wanted), count_matches(wanted, others)) for wanted, others in pairs]
    return ClipGain(total, *(ms / total).tolist(), *map(tuple, counts.tolist()))


def measure_clip(result: Result, images: PathLike | None) -> ClipGain | None:
    """On the start of the video `images`, for the summary. None unless it is one, and `result` has a fixed camera."""
    if images is None or not result.settings.fixed_camera:
        return None
    with suppress(InputError):  # a damaged video does not undo a model that is saved already
        sources = find_sources(images, 2)
        if isinstance(sources[0], Still):
            detector, deadline = Detector(result, threads=1), cpu_time() + _SECONDS
            frames = takewhile(lambda _: cpu_time() < deadline, islice(read_clip(sources), _MOST_FRAMES))
            return compare_on_clip(detector, detector.stream(), frames)
    return None


def read_clip(sources: Sequence[Source]) -> Iterator[np.ndarray]:
    """RGB frames [H,W,3] in their order: all those of the first source's video, or else each of the photos."""
    if isinstance(sources[0], Still):
        return (frame.pixels for frame in Frames(sources[0].path, frames="all"))
    return map(read_photo, sources)


def generate_clip(picture: np.ndarray) -> Iterator[np.ndarray]:
    """Endless frames of `picture` [H,W,3], across which one square moves."""
    height, width = picture.shape[:2]
    for step in count():
        frame, left = picture.copy(), step * width // 100 % width
        frame[height // 2 : height // 2 + height // 8, left : left + height // 8] = 255
        yield frame
