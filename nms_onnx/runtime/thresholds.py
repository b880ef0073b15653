"""Thresholds given at run time. Each one has the effect that `append` would have given it, or is refused."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import parse_settings

_REMEDY = Message("Run `nms-onnx append` on it with that value, or with {--runtime-thresholds True}.")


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
    if record.kept and given:  # `eval` lowers the stored threshold, and says what that cannot bring back
        asked = {name: getattr(parsed, name) for name in given}
        record.kept.refuse_beyond(structs.replace(saved, **asked), asked, str(label))
    method = METHODS[saved.method]
    if "iou" in given and not method.uses_iou:
        raise InputError(
            Message(
                "{--iou} would have no effect: {} was appended with {--method=}, which does not use it. Leave it "
                "out, or run `nms-onnx append` again with {--method greedy}.",
                label,
                method.name,
            )
        )
    if "conf" in given and _every_class_has_its_own(record):
        raise InputError(
            Message(
                "{--conf} would have no effect: {} has a threshold of its own for every class. Run `nms-onnx append` "
                "on it with other {--class-conf} values.",
                label,
            )
        )
    if saved.runtime_thresholds:
        return Overrides({f"{name}_threshold": np.array([value]) for name, value in given.items()})
    changed = {name: value for name, value in given.items() if value != np.float32(getattr(saved, name))}

    def refusal(key: str, why: str) -> InputError:
        return InputError(
            Message("{} cannot be {:g}: {} {}. {}", Option(key), getattr(parsed, key), label, why, _REMEDY)
        )

    if "iou" in changed:
        raise refusal("iou", f"has {saved.iou:g} built in")
    if "conf" not in changed:
        return Overrides({})
    if changed["conf"] < np.float32(saved.conf):
        raise refusal("conf", f"has {saved.conf:g} built in, which can only be raised")
    if method.blends_boxes:
        raise refusal("conf", f"has blended in boxes down to {saved.conf:g}")
    # A box affects only those with lower scores, so cutting off the tail is exact. A class that keeps a lower
    # threshold would have lost boxes to the ones that are cut, by suppression or by the cap.
    if any(np.float32(own) < changed["conf"] for own in saved.class_conf.values()):
        raise refusal("conf", f"keeps a class down to {min(saved.class_conf.values()):g}")
    return Overrides({}, changed["conf"])


def _every_class_has_its_own(record: Record) -> bool:
    own, classes = record.settings.class_conf, record.settings.classes
    if classes:
        return set(classes) <= own.keys()
    return record.head is not None and len(own) == record.class_count
