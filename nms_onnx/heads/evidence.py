"""Checking a fitted Head against what the model does, so that the right shape is never enough."""

from typing import NamedTuple

import numpy as np

from nms_onnx.heads.fitting import Mismatch, Stage, describe_field, within_unit
from nms_onnx.heads.geometry import check_boxes, check_extras
from nms_onnx.heads.trace import Trace
from nms_onnx.host.probe import Probe
from nms_onnx.reference.decode import field_values
from nms_onnx.spec.head import Field, Head

UNCLEAR = "unclear"


class Structure(NamedTuple):
    """What the trace shows; any of these may be 'unclear'. A preset's `expect` table lists what it accepts."""

    boxes: str  # raw, decoded
    scores: str  # raw, sigmoid, softmax
    anchors: str  # one, several
    branches: str  # joint (one convolution makes box and classes), split
    objectness: str  # none, shared (with the classes' convolution), own, constant


def check_values(head: Head, probe: Probe) -> None:
    """Check the outputs of a real run."""
    outputs = probe.runs[0].values
    if head.scores.activation != "none":
        return
    for field in _score_fields(head):
        values = field_values(head, outputs, field)
        if not within_unit(values).all():
            span = f"runs from {np.nanmin(values):.3g} to {np.nanmax(values):.3g}"
            problem = f"{field} in {describe_field(head, probe, field)} {span}, so these are not probabilities"
            raise Mismatch("scores.activation", problem, Stage.VALUES)
    if "class_id" in head.fields:
        return
    classes = field_values(head, outputs, "classes")
    if head.scores.background != "none" and _sums_to_one(classes):
        means = classes.mean(axis=0)
        claimed, opposite = (means[0], means[-1]) if head.scores.background == "first" else (means[-1], means[0])
        if opposite > 0.8 > claimed:
            raise Mismatch("scores.background", "on an empty image, the column at the other end wins", Stage.VALUES)


def check_structure(head: Head, probe: Probe, trace: Trace) -> Structure:
    """Check the traced outputs, and return what they show."""
    boxes, scores = check_boxes(head, probe, trace), _check_scores(head, probe, trace)
    check_extras(head, probe, trace)
    first, last = trace.source(field_values(head, trace.outputs, "classes")[:, [0, -1]]).T
    if scores != "softmax" and (first != last).any():
        problem = "the first and last class columns are computed apart: one is not a class"
        raise Mismatch("outputs.fields", problem, Stage.SOURCES)
    anchors = branches = UNCLEAR
    if last.min() >= 0:
        _, channels, height, width = trace.shapes[last[0]]
        per_cell = (last == last[0]).sum() / (height * width)
        anchors = "one" if per_cell == 1 else "several"
        joint = channels >= per_cell * (head.width("classes") + 4)
        if boxes == "raw":
            joint = (trace.source(field_values(head, trace.outputs, "box")[:, 0]) == last).all()
        branches = "joint" if joint else "split"
    objectness = "none"
    if "objectness" in head.fields:
        column = field_values(head, trace.outputs, "objectness")[:, 0]
        source = trace.source(column)
        objectness = "own" if (source != last).any() else "shared" if source.min() >= 0 else UNCLEAR
        objectness = "constant" if (column == 1).all() else objectness
    return Structure(boxes, scores, anchors, branches, objectness)


def _score_fields(head: Head) -> list[Field]:
    return [field for field in head.fields if field in ("objectness", "classes")]


def _sums_to_one(classes: np.ndarray) -> bool:
    return classes.shape[1] > 1 and bool(np.allclose(classes.sum(axis=1), 1, atol=0.02))


def _check_scores(head: Head, probe: Probe, trace: Trace) -> str:
    for field in _score_fields(head):
        bounded, where = within_unit(field_values(head, trace.outputs, field)), describe_field(head, probe, field)
        if head.scores.activation == "none" and not bounded.all():
            column = head.place(field).start + int(np.argmin(bounded))
            advice = "For logits, set it to 'sigmoid' or 'softmax' in a head file"
            raise Mismatch(
                "scores.activation", f"column {column} of {where} is not a probability. {advice}", Stage.SCORES
            )
        if head.scores.activation != "none" and bounded.any():
            raise Mismatch("scores.activation", f"{field} in {where} are probabilities already", Stage.SCORES)
    classes = field_values(head, trace.outputs, "classes")
    if trace.varies(classes[:, 0]):
        problem = f"{describe_field(head, probe, 'classes')} holds coordinates, not classes"
        raise Mismatch("outputs.fields", problem, Stage.SCORES)
    if _sums_to_one(classes):
        if head.scores.background == "none" and "objectness" not in head.fields:
            raise Mismatch(
                "scores.background", "the classes add up to 1, so one column is the background", Stage.EXTRAS
            )
        return "softmax"
    ends = classes[:, [0, -1]]
    return "raw" if trace.raw_source(ends).min() >= 0 else "sigmoid" if trace.source(ends).min() >= 0 else UNCLEAR
