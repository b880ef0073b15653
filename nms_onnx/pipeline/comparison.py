"""Running two written models on the user's photos, to judge a speed-up that may change what is detected."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.preprocessor import make_preprocessor
from nms_onnx.spec.fixed_camera import STATE_INPUT
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.tapping import with_confidence

CONFIDENCE = 0.25
LEAST_PHOTOS = 16
_HOLD_BACK_EVERY = 4
_LEAST_CALIBRATED = 8


class ComparedModel:
    """A written model that detects at the confidence of the comparison, whatever its own is."""

    def __init__(self, loaded: LoadedModel, record: Record) -> None:
        assert record.input is not None
        self.settings = record.settings
        self._detector = Detector(
            with_confidence(loaded.proto, record, CONFIDENCE).SerializeToString(),
            feeds=other_feeds(
                loaded.proto, record.input.batch or 1, STATE_INPUT, *make_preprocessor(record, loaded.label).input_names
            ),
            data_folder=loaded.data_folder,
        )

    def __call__(self, pixels: np.ndarray) -> Detections:
        found = self._detector.detect_upright(pixels)
        return found[found.scores > CONFIDENCE]  # --class-conf may be lower


class PhotoSplit(NamedTuple):
    calibration: list[Source]
    held_back: list[Source]
    unused: list[Source]  # they have no detections


def split_photos(photos: Sequence[Source], detections: Sequence[int]) -> PhotoSplit:
    """Both used parts get their share of busy photos. Each keeps the order given, in which a video reads fastest."""
    order = sorted(range(len(photos)), key=lambda index: -detections[index])
    rest = [index for place, index in enumerate(order) if place % _HOLD_BACK_EVERY]
    # Ranges are means over photos, so many empty ones would pull them below what an object needs.
    wanted = max(_LEAST_CALIBRATED, sum(detections[index] > 0 for index in rest))
    parts = rest[:wanted], order[::_HOLD_BACK_EVERY], rest[wanted:]
    return PhotoSplit(*([photos[index] for index in sorted(part)] for part in parts))


def read_as_frame(photo: Source, settings: Settings) -> np.ndarray:
    """The photo's pixels, cut to the shape of `--frame` if the model takes no other."""
    pixels = read_photo(photo)
    if settings.upright_frame is None or settings.tile:
        return pixels
    width, height = settings.upright_frame
    scale = min(pixels.shape[1] / width, pixels.shape[0] / height)
    return centre_of(pixels, (max(1, round(width * scale)), max(1, round(height * scale))))


def centre_of(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """At most `size`, as (width, height)."""
    left, top = max(0, (pixels.shape[1] - size[0]) // 2), max(0, (pixels.shape[0] - size[1]) // 2)
    return pixels[top : top + size[1], left : left + size[0]]
