"""Running a Detector over many files, past any that cannot be read. The next ones are decoded meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from nms_onnx.base.background import map_ahead
from nms_onnx.base.errors import InputError
from nms_onnx.base.progress import track
from nms_onnx.media.photos import read_photo
from nms_onnx.media.sources import Source
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector

Named = TypeVar("Named", bound=Source)


def read_ahead(
    photos: Sequence[Named], unreadable: Callable[[str], object], description: str = "Detecting"
) -> Iterator[tuple[Named, np.ndarray]]:
    """Each photo with its pixels, under a progress bar. `unreadable` gets the reason for each that is passed over."""
    for photo, pixels in zip(track(photos, description), map_ahead(_read, photos), strict=True):
        if isinstance(pixels, InputError):
            unreadable(str(pixels))
        else:
            yield photo, pixels


def sweep(
    detector: Detector, photos: Sequence[Named], unreadable: Callable[[str], object]
) -> Iterator[tuple[Named, np.ndarray, Detections]]:
    """Each photo with its pixels and detections, in order."""
    waiting = read_ahead(photos, unreadable)
    while some := list(islice(waiting, detector.batch)):
        names, pixels = zip(*some, strict=True)
        yield from zip(names, pixels, detector(pixels), strict=True)


def _read(photo: Source) -> np.ndarray | InputError:
    try:
        return read_photo(photo)
    except InputError as error:
        return error
