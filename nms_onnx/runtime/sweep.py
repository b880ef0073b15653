"""Running a Detector over many files, past any that cannot be read. The next ones are decoded meanwhile."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

import numpy as np

from nms_onnx.core.background import map_ahead
from nms_onnx.core.console import progress_bar
from nms_onnx.core.errors import InputError, Message
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.preprocessor import Preprocessor, make_preprocessor
from nms_onnx.spec.frames import Geometry

Named = TypeVar("Named", bound=Source)


def sweep(
    detector: Detector,
    photos: Sequence[Named],
    unreadable: Callable[[str], object],
    geometry: Geometry | None = None,
    rotation: int = 0,
) -> Generator[tuple[Named, np.ndarray, Detections], None, None]:
    """Each photo with its pixels and detections, in order. `unreadable` gets the reason for each that is left out.

    `geometry` has the values that the model leaves free. `rotation` is the degrees clockwise that make photos upright.
    """
    with progress_bar("Detecting") as show:
        preprocessor = make_preprocessor(detector.record, detector.label)._replace(given=geometry)
        upright = ((photo, np.rot90(pixels, -rotation // 90)) for photo, pixels in _readable(photos, unreadable))
        usable = keep_usable(preprocessor, detector.label, upright, unreadable)
        results = detector.detect_in_background(usable, len(photos), geometry=geometry)
        for done, result in enumerate(results):
            show(done, len(photos))
            yield result


def read_ahead(
    photos: Sequence[Named], unreadable: Callable[[str], object], description: str = "Detecting"
) -> Iterator[tuple[Named, np.ndarray]]:
    """As `sweep`, for a caller that runs the model itself."""
    with progress_bar(description) as show:
        for done, result in enumerate(_readable(photos, unreadable)):
            show(done, len(photos))
            yield result


def _readable(photos: Sequence[Named], unreadable: Callable[[str], object]) -> Iterator[tuple[Named, np.ndarray]]:
    for photo, pixels in zip(photos, map_ahead(_read, photos), strict=True):
        if isinstance(pixels, InputError):
            unreadable(Message("{}", pixels))
        else:
            yield photo, pixels


def keep_usable(
    preprocessor: Preprocessor, label: str, photos: Iterator[tuple[Named, np.ndarray]], unfit: Callable[[str], object]
) -> Iterator[tuple[Named, np.ndarray]]:
    """Those of `photos` whose shape the model can take."""
    for photo, pixels in photos:
        try:
            preprocessor.check_shape(pixels, label)
        except InputError as error:
            unfit(Message("{} was left out: {}", photo, error))
        else:
            yield photo, pixels


def _read(photo: Source) -> np.ndarray | InputError:
    try:
        return read_photo(photo)
    except InputError as error:
        return error
