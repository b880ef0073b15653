"""What `tune` returns, and the chart of it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike, refuse_overwrite
from nms_onnx.evaluation.counting import Quality
from nms_onnx.evaluation.datasets.matching import path_key
from nms_onnx.runtime.draw.charts import BLUE, GREEN, GREY, ORANGE, Dot, Line, Panel, draw_panels
from nms_onnx.runtime.draw.pictures import save_picture
from nms_onnx.runtime.media.listing import is_drawn


@dataclass(frozen=True)
class ScoredConfig:
    """One head with one preprocessing, and how well its detections fit the labels."""

    head: str
    preprocessing: str
    fit: float  # F1 in points at the best threshold, as a mean over IoUs from 0.5 to 0.9, whatever the class
    photos: int


@dataclass(frozen=True)
class ScoredOptions:
    """Options of `append`, with their figures on all the photos."""

    options: dict[str, Any]
    quality: Quality


@dataclass(frozen=True)
class Curve:
    """Percentages at each confidence threshold, under one set of NMS options."""

    conf: tuple[float, ...]
    precision: tuple[float | None, ...]
    recall: tuple[float | None, ...]
    f1: tuple[float | None, ...]


@dataclass(frozen=True)
class Tuning:
    options: dict[str, Any]  # `append(model, **options)` gives the tuned model
    before: ScoredOptions  # the model's own settings, or the defaults
    tuned: ScoredOptions
    held_out: Quality | None  # each photo under the settings that the other photos chose; None for too few photos
    methods: tuple[ScoredOptions, ...]  # the best of each method and overlap
    curves: Mapping[str, Curve]  # "before" and "tuned"
    readings: tuple[ScoredConfig, ...]  # the heads and preprocessing that were compared, best first
    photos: int
    folder: str  # the deepest one that holds all the photos
    notes: tuple[str, ...]
    skipped: tuple[str, ...]  # why each unusable photo was left out
    path: Path | None = None  # where the tuned model was saved


def check_chart_path(path: Path, output: PathLike | None, inputs: list[PathLike]) -> None:
    refuse_address(path)
    is_output = output is not None and path_key(os.path.realpath(path)) == path_key(os.path.realpath(output))
    if path.suffix.lower() != ".png" or is_output:
        raise InputError(Message("{--draw} cannot be {}: expected a picture of its own, such as curves.png.", path))
    refuse_overwrite(path, inputs)
    if os.path.lexists(path) and not is_drawn(path):
        raise InputError(Message("{--draw} would replace {}, which it did not draw. Choose another name.", path))


def save_chart(path: Path, tuning: Tuning, photo: Path) -> None:
    """Draw the curves. Only those who can read `photo`, one of the data set's, can read the picture."""
    curve, before = tuning.curves["tuned"], tuning.curves["before"]
    by_conf = [
        Line("F1 before", GREY, before.conf, before.f1),
        Line("precision", BLUE, curve.conf, curve.precision),
        Line("recall", ORANGE, curve.conf, curve.recall),
        Line("F1", GREEN, curve.conf, curve.f1),
    ]
    trade = [
        Line("before", GREY, before.recall, before.precision),
        Line("tuned", GREEN, curve.recall, curve.precision),
    ]
    marked = {GREY: tuning.before, GREEN: tuning.tuned}
    f1_dots = [Dot(colour, each.options["conf"], each.quality.f1) for colour, each in marked.items()]
    trade_dots = [Dot(colour, each.quality.recall, each.quality.precision) for colour, each in marked.items()]
    panels = [
        Panel("confidence threshold", "%", 1, by_conf, f1_dots),
        Panel("recall, %", "precision, %", 100, trade, trade_dots),
    ]
    title = f"{tuning.photos:,} photos. The dots are the settings before and after."
    save_picture(path, draw_panels(panels, title), photo)
