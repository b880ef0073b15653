"""Thresholds given at run time. Each one has the effect that `append` would have given it, or is refused."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from nms_onnx.base.errors import InputError
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import parse_settings

_REMEDY = "Run `nms-onnx append` on it with that value, or with --runtime-thresholds."


class Overrides(NamedTuple):
    feeds: dict[str, np.ndarray]  # for a model with threshold inputs
    floor: np.float32 | None = None  # for one without: a higher `conf`, applied to its results

    def apply(self, found: Detections) -> Detections:
        if self.floor is None or (found.scores > self.floor).all():
            return found
        return replace(found[found.scores > self.floor], capped=False)  # what the cap cut off scores lower still


def plan_thresholds(record: Record, conf: float | None, iou: float | None, label: object) -> Overrides:
    saved, parsed = record.settings, parse_settings({"conf": conf, "iou": iou})
    given = {
        name: np.float32(getattr(parsed, name)) for name, value in (("conf", conf), ("iou", iou)) if value is not None
    }
    if record.kept:
        asked = {name: getattr(parsed, name) for name in given}
        record.kept.refuse_beyond(structs.replace(saved, **asked), asked, str(label))
    method = METHODS[saved.method]
    if "iou" in given and not method.uses_iou:
        raise InputError(
            f"--iou would have no effect: {label} was appended with --method {method.name}, which does not use it. "
            "Leave it out, or run `nms-onnx append` again with --method greedy."
        )
    if "conf" in given and _every_class_has_its_own(record):
        raise InputError(
            f"--conf would have no effect: {label} has a threshold of its own for every class. "
            "Run `nms-onnx append` on it with other --class-conf values."
        )
    if saved.runtime_thresholds:
        return Overrides({f"{name}_threshold": np.array([value]) for name, value in given.items()})
    changed = {name: value for name, value in given.items() if value != np.float32(getattr(saved, name))}
    if "iou" in changed:
        raise InputError(f"--iou cannot be {parsed.iou:g}: {label} has {saved.iou:g} built in. {_REMEDY}")
    if "conf" not in changed:
        return Overrides({})
    if changed["conf"] < np.float32(saved.conf):
        raise InputError(
            f"--conf cannot be {parsed.conf:g}: {label} has {saved.conf:g} built in, which can only be raised. "
            f"{_REMEDY}"
        )
    if method.blends_boxes:
        raise InputError(
            f"--conf cannot be {parsed.conf:g}: {label} has blended in boxes down to {saved.conf:g}. {_REMEDY}"
        )
    # A box affects only those with lower scores, so cutting off the tail is exact. A class that keeps a lower
    # threshold would have lost boxes to the ones that are cut, by suppression or by the cap.
    if any(np.float32(own) < changed["conf"] for own in saved.class_conf.values()):
        lowest = min(saved.class_conf.values())
        raise InputError(f"--conf cannot be {parsed.conf:g}: {label} keeps a class down to {lowest:g}. {_REMEDY}")
    return Overrides({}, changed["conf"])


def _every_class_has_its_own(record: Record) -> bool:
    own, classes = record.settings.class_conf, record.settings.classes
    if classes:
        return set(classes) <= own.keys()
    return record.head is not None and len(own) == record.head.scores.classes
