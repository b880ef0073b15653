"""How far an int8 model's detections agree with the float model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nms_onnx.core.console import track
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.reference import iou, probiou
from nms_onnx.reference.matching import match_detections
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
LEAST_AGREEMENT = 0.8
_SAME_BOX = 0.5  # IoU
_CHANCE_MISSES = 2  # among a handful of detections, this many can cross the threshold by chance
LEAST_PHOTOS = 16
_HOLD_BACK_EVERY = 4
_LEAST_CALIBRATED = 8


@dataclass(frozen=True)
class Agreement:
    photos: int
    float_detections: int
    int8_detections: int
    matched: int  # pairs of one from each model

    @property
    def share(self) -> float:
        """Of both models' detections, those that have a partner."""
        return 2 * self.matched / max(1, self.float_detections + self.int8_detections)

    @property
    def percent(self) -> int:
        """Rounded down, so that a refused model never shows the figure that it missed."""
        return math.floor(round(100 * self.share, 6))

    @property
    def is_bad(self) -> bool:
        alone = self.float_detections + self.int8_detections - 2 * self.matched
        return self.share < LEAST_AGREEMENT and alone > (_CHANCE_MISSES if self.matched else 0)

    def __str__(self) -> str:
        return (
            f"{self.percent}% of detections at confidence {CONFIDENCE} "
            f"(float {self.float_detections}, int8 {self.int8_detections}, {self.matched} in both)"
        )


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


def compare(float_model: ComparedModel, int8_model: ComparedModel, photos: Sequence[Source]) -> Agreement:
    totals = np.zeros(3, int)
    for photo in track(photos, "Comparing"):
        pixels = read_as_frame(photo, int8_model.settings)
        expected, got = float_model(pixels), int8_model(pixels)
        totals += len(expected), len(got), count_matches(expected, got)
    return Agreement(len(photos), *totals.tolist())


def count_matches(expected: Detections, got: Detections) -> int:
    """Each expected detection, best first, takes the free one of its class that it overlaps most."""

    def likeness(box: np.ndarray, others: np.ndarray) -> np.ndarray:
        overlaps = (probiou if got.rotated else iou)(box, others)
        return np.where(overlaps >= _SAME_BOX, overlaps, 0)

    return int((match_detections(expected, got, likeness) >= 0).sum())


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


@dataclass(frozen=True)
class Int8Report:
    """Both models are complete ones, with the same options. Times are medians of one run on one CPU thread."""

    convolutions: int
    int8_convolutions: int
    photos: int  # as given: those that calibrated, those held back and those not used
    calibration_photos: int
    unused_photos: int
    agreement: float  # from 0 to 1
    held_back: Agreement  # the counts behind it
    float_ms: float
    int8_ms: float
    speedup: float  # below 1 where int8 is slower
    float_bytes: int
    int8_bytes: int
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        uses = f"{self.calibration_photos} calibrated it, {self.held_back.photos} were held back"
        if self.unused_photos:
            uses += f", {self.unused_photos} had no detections and were not used"
        verdict = f"{self.speedup:.2f}x as fast as" if self.speedup >= 1 else f"{1 / self.speedup:.2f}x SLOWER than"
        return [
            f"{self.int8_convolutions} of {self.convolutions} convolutions; of {self.photos} photos, {uses}",
            f"agrees with float on {self.held_back} in the photos held back",
            f"{verdict} float on one thread of this CPU: {self.int8_ms:.1f} ms against {self.float_ms:.1f} ms",
            f"{self.int8_bytes / 1e6:.2f} MB against {self.float_bytes / 1e6:.2f} MB",
            *self.notes,
        ]
