"""The NMS methods, overlaps and IoU thresholds that `tune` tries, each as options of `append`."""

from collections.abc import Mapping
from typing import Any

from nms_onnx.core.errors import InputError
from nms_onnx.emit.selection import check_method
from nms_onnx.evaluation.models import EvalModel
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings, as_defaults, parse_settings

NmsOptions = dict[str, Any]

KEYS = ("method", "overlap", "iou", "sigma", "agnostic")

_IOU_THRESHOLDS = {
    ("greedy", "iou"): (0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8),
    ("greedy", "ios"): (0.6, 0.7, 0.8, 0.9),
    ("greedy", "diou"): (0.3, 0.45, 0.6),
    ("blend", "iou"): (0.4, 0.6),
}
_SIGMAS = (0.1, 0.25, 0.5)


def get_nms_options(settings: Settings) -> NmsOptions:
    """Return those NMS options of `settings` that have an effect under its method."""
    method = METHODS[settings.method]
    matters = {"iou": method.uses_iou, "sigma": method.decays_scores}
    return {key: getattr(settings, key) for key in KEYS if key == "method" or matters.get(key, method.compares_boxes)}


def list_nms_options(model: EvalModel, given: Mapping[str, Any]) -> list[NmsOptions]:
    """Return the model's own NMS options, and then all others that it can take. What the user has `given` stays."""
    own = model.record.settings
    variants: list[NmsOptions] = [
        {"method": method, "overlap": overlap, "iou": iou}
        for (method, overlap), thresholds in _IOU_THRESHOLDS.items()
        for iou in thresholds
    ]
    variants += [
        {"method": method, "overlap": "iou", "sigma": sigma} for method in ("soft", "matrix") for sigma in _SIGMAS
    ]
    across_classes = (False, True) if model.head.scores.classes != 1 else (own.agnostic,)
    variants = [nms | {"agnostic": agnostic} for agnostic in across_classes for nms in variants] + [{"method": "none"}]
    fixed = {key: given[key] for key in KEYS if key in given}
    if "method" in fixed:
        variants = [nms for nms in variants if nms["method"] == fixed["method"]]
    tried = [get_nms_options(own)]
    for nms in (nms | fixed for nms in variants):
        if nms not in tried and can_take(model, nms):
            tried.append(nms)
    return tried


def can_take(model: EvalModel, options: NmsOptions) -> bool:
    """Return whether `append` would give the model these options, and its candidates can show their effect."""
    own, kept = model.record.settings, model.record.kept
    try:
        settings = parse_settings(options, as_defaults(own))
        check_method(settings, model.head.task.rotated)
        if kept:
            kept.refuse_beyond(settings, options, model.name)
    except InputError:
        return False
    changed = {key for key in KEYS if getattr(settings, key) != getattr(own, key)}
    if own.tile:
        return not changed
    return changed <= {"iou"} or model.can_be_rebuilt


def method_and_overlap(nms: NmsOptions) -> tuple[str, str]:
    return nms["method"], nms.get("overlap", "iou")
