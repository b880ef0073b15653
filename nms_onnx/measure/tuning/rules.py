"""The ways of resolving overlaps that are tried, each as options of `append`."""

from collections.abc import Mapping
from typing import Any

from nms_onnx.base.errors import InputError
from nms_onnx.graph.selection import check_method
from nms_onnx.measure.subjects import Subject
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings, as_defaults, parse_settings

Rule = dict[str, Any]

KEYS = ("method", "overlap", "iou", "sigma", "agnostic")

_IOU_THRESHOLDS = {
    ("greedy", "iou"): (0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8),
    ("greedy", "ios"): (0.6, 0.7, 0.8, 0.9),
    ("greedy", "diou"): (0.3, 0.45, 0.6),
    ("blend", "iou"): (0.4, 0.6),
}
_SIGMAS = (0.1, 0.25, 0.5)


def rule_of(settings: Settings) -> Rule:
    """Only the options that have an effect under its method."""
    method = METHODS[settings.method]
    matters = {"iou": method.uses_iou, "sigma": method.decays_scores}
    return {key: getattr(settings, key) for key in KEYS if key == "method" or matters.get(key, method.compares_boxes)}


def rules_to_try(subject: Subject, given: Mapping[str, Any]) -> list[Rule]:
    """The model's own rule, and then every other that it can have. An option that the user has `given` stays."""
    own = subject.record.settings
    rules: list[Rule] = [
        {"method": method, "overlap": overlap, "iou": iou}
        for (method, overlap), thresholds in _IOU_THRESHOLDS.items()
        for iou in thresholds
    ]
    rules += [
        {"method": method, "overlap": "iou", "sigma": sigma} for method in ("soft", "matrix") for sigma in _SIGMAS
    ]
    across_classes = (False, True) if subject.head.scores.classes != 1 else (own.agnostic,)
    rules = [rule | {"agnostic": agnostic} for agnostic in across_classes for rule in rules] + [{"method": "none"}]
    fixed = {key: given[key] for key in KEYS if key in given}
    if "method" in fixed:
        rules = [rule for rule in rules if rule["method"] == fixed["method"]]
    tried = [rule_of(own)]
    for rule in (rule | fixed for rule in rules):
        if rule not in tried and allows(subject, rule):
            tried.append(rule)
    return tried


def allows(subject: Subject, options: Rule) -> bool:
    """Whether `append` would give this model these options, and the sweep can tell what they would do."""
    own, kept = subject.record.settings, subject.record.kept
    try:
        settings = parse_settings(options, as_defaults(own))
        check_method(settings, subject.head.task.rotated)
        if kept:
            kept.refuse_beyond(settings, options, subject.name)
    except InputError:
        return False
    changed = {key for key in KEYS if getattr(settings, key) != getattr(own, key)}
    if own.tile:
        return not changed
    return changed <= {"iou"} or subject.can_be_rebuilt


def family(rule: Rule) -> tuple[str, str]:
    return rule["method"], rule.get("overlap", "iou")
