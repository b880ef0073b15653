"""A written model's threshold constants, and the lower values that make it find something on any input."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto, numpy_helper

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.tapping import stored_constant

_LOWERED_CANDIDATES = 300


class StoredThresholds:
    """Raises VerificationError unless the constants hold what the recorded settings say."""

    def __init__(self, model: ModelProto, record: Record) -> None:
        settings, self._taps = record.settings, record.taps
        if not self._taps.class_conf and (settings.classes or settings.class_conf):
            raise VerificationError("its settings have per-class thresholds, but its graph has none.")
        table = self._taps.class_conf
        self._class_count = stored_constant(model, table).dims[0] if table else 0
        for name, values in self.feeds(settings).items():
            stored = numpy_helper.to_array(stored_constant(model, name))
            if not np.array_equal(stored, values):
                held, recorded = (np.array2string(each, precision=6, threshold=12) for each in (stored, values))
                raise VerificationError(
                    f"the constant {name!r} holds {held}, but the recorded settings give {recorded}."
                )

    def feeds(self, settings: Settings) -> Feeds:
        """Each constant's value under `settings`."""
        values = {self._taps.conf: np.array([settings.conf], np.float32)}
        if METHODS[settings.method].uses_iou:
            values[self._taps.iou] = np.array([settings.iou], np.float32)
        if self._taps.class_conf:
            values[self._taps.class_conf] = class_thresholds(replace(settings, conf=-1), self._class_count)
        return values


def passing_everything(settings: Settings) -> Settings:
    return replace(settings, conf=0.0, classes=None, class_conf={})


def lowered(settings: Settings, scores: Sequence[np.ndarray]) -> Iterator[Settings]:
    """Ever more lenient settings, given each image's scores. Another IoU shows that the graph reads that constant."""
    if settings.device.caps_candidates:  # no image overflows, even if that takes a higher threshold
        count = min(_LOWERED_CANDIDATES, max(settings.candidates // 2, 1))
        conf = max(threshold_passing(each, count) for each in scores)
    else:  # every image has candidates
        count = _LOWERED_CANDIDATES
        conf = min(settings.conf, *(threshold_passing(each, count) for each in scores))
    everything = passing_everything(settings)
    yield settings.at_confidence(min(conf, settings.conf))
    yield replace(everything, conf=conf, iou=settings.iou / 2 if settings.iou > 0.2 else 0.4)
    yield replace(everything, conf=conf, iou=0.01)
    yield replace(everything, conf=min(threshold_passing(each, 20 * count) for each in scores), iou=0.0)


def threshold_passing(scores: np.ndarray, count: int) -> float:
    """A threshold that about `count` of `scores` exceed, and at least the best."""
    scores = scores[scores > 0]
    cut = np.partition(scores, -count - 1)[-count - 1] if len(scores) > count else scores.min(initial=1) / 2
    if len(scores) and cut == scores.max():
        cut = scores[scores < cut].max(initial=0)
    return min(float(cut), 1.0)
