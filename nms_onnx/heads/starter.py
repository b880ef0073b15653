"""A head file to start from: the model's own head where one fits, or else a proposal that fits its outputs."""

from typing import Any

import msgspec
import tomli_w
from msgspec.structs import replace

from nms_onnx.heads.files import FORMAT, HeadSource
from nms_onnx.heads.matching import Finding, Matcher
from nms_onnx.heads.proposal import propose
from nms_onnx.heads.recognition import UnknownHead, recognise
from nms_onnx.heads.trace import trace
from nms_onnx.host.probe import Probe
from nms_onnx.spec.head import Head

_NO_PREPROCESSING = "Add a [preprocessing] table to run the model on photos."


def starter_head(
    probe: Probe, source: HeadSource | None, anchors: Any, known: Finding | None = None
) -> tuple[str, str]:
    """The file's text, and a sentence on how far it can be trusted. A finished model's head is `known` already."""
    if known and not known.form.family_known:
        status = "It describes the model's boxes and scores."
        return _text(probe, replace(known.head, preprocessing=None), [status, _NO_PREPROCESSING], {}), status
    try:
        finding = known or recognise(probe, source, anchors)
        status = f"It describes the model as {finding.head.name}."
    except UnknownHead as unknown:
        if not unknown.fitting:
            return _proposed(probe)
        finding, *others = unknown.fitting
        also = f", and so do {', '.join(other.head.name for other in others)}" if others else ""
        status = f"It is a guess: {finding.head.name} fits{also}. Check its grid and boxes against the training code."
    return _text(probe, finding.head, [status, *_about_preprocessing(finding)], _open_choices(finding)), status


def _proposed(probe: Probe) -> tuple[str, str]:
    head, objection = propose(Matcher(probe, trace(probe)))
    status = "It is a guess from the outputs' shapes and values. Check every key against the training code"
    if objection:
        status += f", starting with {objection}."
    elif head.has_grid:
        status += ", above all boxes.coding and the grid's offset and anchors, which the model does not show."
    else:
        status += "."
    return _text(probe, head, [status, _NO_PREPROCESSING], {}), status


def _open_choices(finding: Finding) -> dict[str, Any]:
    """What a family usually takes must not pass for the user's own word."""
    if finding.preprocessing_given or not finding.preprocessings:
        return {}
    return {"other_preprocessing": msgspec.to_builtins(finding.preprocessings[1:])}


def _about_preprocessing(finding: Finding) -> list[str]:
    if not _open_choices(finding):
        return []
    return ["[preprocessing] is only the family's usual one. To make it binding, delete other_preprocessing."]


def _text(probe: Probe, head: Head, comments: list[str], more: dict[str, Any]) -> str:
    used = {head.masks.prototypes, *(name for output in head.outputs for name in output.names)}
    comments = [*comments, "docs/heads.md explains each key. The model's outputs:"]
    for name in probe.outputs:
        comments.append(f"  {name!a} {list(probe.shape(name))}{'' if name in used else ', left out below'}")
    heading = "".join(f"# {line.encode('unicode_escape').decode()}\n" for line in comments)
    keys = {key: value for key, value in msgspec.to_builtins(head).items() if value != {}}
    return f"{heading}\n{tomli_w.dumps({'format': FORMAT, **more, **keys})}"
