"""Running a Detector over many files, a batch at a time, past any that cannot be read."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from nms_onnx.base.errors import InputError
from nms_onnx.base.progress import track
from nms_onnx.media.photos import read_photo
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector


def sweep(
    detector: Detector, photos: Sequence[Path], unreadable: Callable[[str], object]
) -> Iterator[tuple[Path, np.ndarray, Detections]]:
    """Each photo's path, pixels and detections. `unreadable` gets the reason for each that is passed over."""
    for start in track(range(0, len(photos), detector.batch), "Detecting"):
        pixels = {}
        for photo in photos[start : start + detector.batch]:
            try:
                pixels[photo] = read_photo(photo)
            except InputError as error:
                unreadable(str(error))
        yield from zip(pixels, pixels.values(), detector(pixels.values()), strict=True)
