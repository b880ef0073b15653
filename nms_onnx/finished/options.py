"""The options that a finished model starts from, and those that it cannot honour."""

from collections.abc import Mapping
from typing import Any

from nms_onnx.base import limits
from nms_onnx.finished.cut import Cut
from nms_onnx.spec.settings import Settings, parse_settings, read_options


def settings_for(cut: Cut, options: Mapping[str, Any], label: str) -> Settings:
    given, defaults = read_options(options), cut.rules.options
    if "max_det" in defaults:
        defaults["max_det"] = min(defaults["max_det"], limits.MAX_DETECTIONS)
    if "tile" in given:  # the file's cap is for one tile, and an object may lie in two
        defaults.pop("max_det", None)
    elif not cut.needs_nms and not _asks_for_nms(cut, given):
        defaults["method"] = "none"
    settings = parse_settings(options, defaults)
    if cut.kept:
        cut.kept.refuse_beyond(settings, given, label)
    return settings


def _asks_for_nms(cut: Cut, given: Mapping[str, Any]) -> bool:
    """After a model's own NMS, another way to measure overlaps is a reason too."""
    stricter = given.get("agnostic") or "overlap" in given
    return "iou" in given or bool(stricter and cut.rules.iou is not None)


def describe_rules(cut: Cut) -> str:
    """What the file did, and what becomes of that."""
    own = cut.rules
    parts = [f"{words} {value:g}" for words, value in (("confidence", own.conf), ("IoU", own.iou)) if value is not None]
    if own.max_det:
        parts.append(f"at most {own.max_det}")
    if own.agnostic:
        parts.append("across classes")
    listed = f" ({', '.join(parts)})" if parts else ""
    if cut.kept:
        return f"left its own selection{listed} inside, since {cut.kept.because}"
    if own.iou is not None:
        most = own.max_det or Settings().max_det
        capped = (
            f", without its cap of {own.per_class} for each class" if own.per_class and own.per_class < most else ""
        )
        return f"replaced its own NMS{listed}{capped}"
    if cut.needs_nms:
        return f"replaced its TopK{listed}, which only shortens a list that still needs NMS"
    return "took it as a model that needs no NMS; --iou adds one, against duplicates"
