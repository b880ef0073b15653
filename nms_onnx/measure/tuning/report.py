"""What `tune` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nms_onnx.measure.counting import Quality
from nms_onnx.measure.tuning.readings import Reading


@dataclass(frozen=True)
class Tried:
    """One setting, as options of `append`, with its figures on all the photos."""

    options: dict[str, Any]
    quality: Quality


@dataclass(frozen=True)
class Curve:
    """Percentages at each confidence threshold, under one way of resolving overlaps."""

    conf: tuple[float, ...]
    precision: tuple[float | None, ...]
    recall: tuple[float | None, ...]
    f1: tuple[float | None, ...]


@dataclass(frozen=True)
class Tuning:
    options: dict[str, Any]  # `append(model, **options)` gives the tuned model
    before: Tried  # the model's own settings, or the defaults
    tuned: Tried
    held_out: Quality | None  # each photo under the settings that the other photos chose; None for too few photos
    methods: tuple[Tried, ...]  # the best of each method and overlap
    curves: Mapping[str, Curve]  # "before" and "tuned"
    readings: tuple[Reading, ...]  # the decodings and preprocessing that were compared, best first
    photos: int
    folder: str  # the deepest one that holds them all
    notes: tuple[str, ...]
    skipped: tuple[str, ...]  # why each unusable photo was left out
    path: Path | None = None  # where the tuned model was saved
