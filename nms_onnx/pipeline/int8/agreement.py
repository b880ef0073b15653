"""How far an int8 model's detections agree with the float model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nms_onnx.core.console import track
from nms_onnx.pipeline.comparison import CHANCE_MISSES, CONFIDENCE, ComparedModel, read_as_frame
from nms_onnx.reference.matching import count_matches
from nms_onnx.runtime.media.sources import Source

LEAST_AGREEMENT = 0.8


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
        return self.share < LEAST_AGREEMENT and alone > (CHANCE_MISSES if self.matched else 0)

    def __str__(self) -> str:
        return (
            f"{self.percent}% of detections at confidence {CONFIDENCE} "
            f"(float {self.float_detections}, int8 {self.int8_detections}, {self.matched} in both)"
        )


def compare(float_model: ComparedModel, int8_model: ComparedModel, photos: Sequence[Source]) -> Agreement:
    totals = np.zeros(3, int)
    for photo in track(photos, "Comparing"):
        pixels = read_as_frame(photo, int8_model.settings)
        expected, got = float_model(pixels), int8_model(pixels)
        totals += len(expected), len(got), count_matches(expected, got)
    return Agreement(len(photos), *totals.tolist())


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
