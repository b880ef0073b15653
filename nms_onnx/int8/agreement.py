"""How far an int8 model's detections agree with the float model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nms_onnx.base.progress import track
from nms_onnx.host.inputs import other_feeds
from nms_onnx.host.loading import Host
from nms_onnx.int8.photos import as_seen
from nms_onnx.media.sources import Source
from nms_onnx.reference import iou, probiou
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.spec.record import Record
from nms_onnx.verification.tapping import with_confidence

CONFIDENCE = 0.25
LEAST_AGREEMENT = 0.8
_SAME_BOX = 0.5  # IoU
_STRAYS = 2  # among a handful of detections, this many can cross the threshold by chance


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
        return self.share < LEAST_AGREEMENT and alone > (_STRAYS if self.matched else 0)

    def __str__(self) -> str:
        return (
            f"{self.percent}% of detections at confidence {CONFIDENCE} "
            f"(float {self.float_detections}, int8 {self.int8_detections}, {self.matched} in both)"
        )


class Judged:
    """A written model that detects at the confidence of the comparison, whatever its own is."""

    def __init__(self, host: Host, record: Record, original: Host) -> None:
        assert record.input is not None
        self.settings = record.settings
        self._detector = Detector(
            with_confidence(host.proto, record, CONFIDENCE).SerializeToString(),
            feeds=other_feeds(original.proto, record.input.batch or 1),
            data_folder=host.data_folder,
        )

    def __call__(self, pixels: np.ndarray) -> Detections:
        found = self._detector(pixels)
        return found[found.scores > CONFIDENCE]  # --class-conf may be lower


def compare(float_model: Judged, int8_model: Judged, photos: Sequence[Source]) -> Agreement:
    totals = np.zeros(3, int)
    for photo in track(photos, "Comparing"):
        pixels = as_seen(photo, int8_model.settings)
        expected, got = float_model(pixels), int8_model(pixels)
        totals += len(expected), len(got), count_matches(expected, got)
    return Agreement(len(photos), *totals.tolist())


def count_matches(expected: Detections, got: Detections) -> int:
    """Each expected detection, best first, takes the free one of its class that it overlaps most."""
    overlap = probiou if got.boxes.shape[1] == 5 else iou
    free = np.ones(len(got), bool)
    for box, number in zip(expected.boxes, expected.classes, strict=True):
        overlaps = overlap(box, got.boxes) * (free & (got.classes == number))
        if overlaps.max(initial=0) >= _SAME_BOX:
            free[overlaps.argmax()] = False
    return int((~free).sum())
