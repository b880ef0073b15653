"""Deciding which Head a model has. Where the file leaves more than one decoding, this refuses instead of guessing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.heads.advice import advice
from nms_onnx.heads.files import HeadSource, candidate_presets, is_preset, read_forms
from nms_onnx.heads.matching import Finding, Matcher, meaning
from nms_onnx.heads.refusals import refuse_classifiers, refuse_rounded_scores
from nms_onnx.heads.shapes import Mismatch, Stage, describe_outputs, level_boxes
from nms_onnx.heads.trace import trace
from nms_onnx.host.probe import Probe
from nms_onnx.spec.head import Head

__all__ = ["Finding", "UnknownHead", "accepted", "recognise"]


class UnknownHead(InputError):
    """The file does not say which head it has. `fitting` holds the presets that it allows, likeliest first."""

    def __init__(self, message: str, fitting: list[Finding]) -> None:
        super().__init__(message)
        self.fitting = fitting


def recognise(probe: Probe, source: HeadSource | None = None, anchors: Any = None) -> Finding:
    """The model's head: `source` once it is checked, or else the only one that the file allows."""
    if source is None or is_preset(source):
        refuse_classifiers(probe)  # a user's own description knows better
    if source is None:
        return accepted(probe, _identify(Matcher(probe, trace(probe)), anchors))
    matcher = Matcher(probe, None if isinstance(source, Head) else trace(probe))  # its builder has read the graph
    try:
        finding = matcher.first_fit(read_forms(source, anchors))
    except Mismatch as mismatch:
        label = "the head" if isinstance(source, Mapping | Head) else f"--head {source}"
        next_step = advice(_fitting_presets(matcher, anchors)[0], anchors is not None)
        raise InputError(f"{label} does not fit {probe.host.label}. {mismatch}.\n{next_step}") from mismatch
    return accepted(probe, replace(finding, reasons=("given with --head", *finding.reasons), settled=True))


def accepted(probe: Probe, finding: Finding) -> Finding:
    """`finding`, if the model can be used with it."""
    head, run = finding.head, probe.runs[0]
    if "classes" in head.fields:
        refuse_rounded_scores(probe, head)
    boxes = sum(level_boxes(head, head.outputs[0], run))
    limits.enforce("the number of classes", head.scores.classes or 0, limits.MAX_CLASSES)
    limits.enforce("the number of boxes", boxes, limits.MAX_BOXES)
    limits.enforce("batch x boxes x classes", run.batch * boxes * head.width("classes"), limits.MAX_SCORES)
    return finding


def _identify(matcher: Matcher, anchors: Any) -> Finding:
    probe, names = matcher.probe, matcher.names
    findings, undecided = _fitting_presets(matcher, anchors)
    settled = [finding for finding in findings if finding.settled]
    if settled and names and len(names) not in (settled[0].head.scores.classes, settled[0].head.width("classes")):
        head = settled[0].head
        why = f"its metadata names {len(names)} classes, but as {head.name} it has {head.scores.classes}"
    elif len({meaning(finding.head) for finding in settled}) == 1:
        return settled[0]
    elif not findings and anchors is not None:
        why = "with these --anchors it fits no family that we know. Check them, or leave them out if it uses none"
    elif not findings:
        why = undecided or "its outputs fit no family that we know"
    elif matcher.trace is None:
        why = "its outputs do not come from ordinary convolution layers, so only their shapes are known"
    elif findings[0].head.has_grid:
        why = "its boxes are offsets, and the file does not hold the formula that turns them into coordinates"
    else:
        why = "the file does not show what its boxes and scores mean"
    for finding in findings:
        accepted(probe, finding)  # better to say now that no choice would work
    raise UnknownHead(
        f"cannot tell how to decode {probe.host.label}: {why}. It returns {describe_outputs(probe, probe.outputs)}.\n"
        + advice(findings, anchors is not None),
        findings,
    )


def _fitting_presets(matcher: Matcher, anchors: Any) -> tuple[list[Finding], str | None]:
    """Likeliest first; and what is left open, for a preset that fits but for that."""
    findings, undecided = [], None
    for forms in candidate_presets(anchors):
        try:
            findings.append(matcher.first_fit(forms))
        except Mismatch as mismatch:
            if mismatch.stage == Stage.UNDECIDED:
                undecided = undecided or f"it is like {forms[0].head.name}, but check {mismatch}"
    distinct: dict[object, Finding] = {}  # given anchors make some presets the same
    for finding in sorted(findings, key=lambda finding: finding.form.traits.rarity):
        distinct.setdefault((meaning(finding.head), finding.head.preprocessing), finding)
    return list(distinct.values()), undecided
