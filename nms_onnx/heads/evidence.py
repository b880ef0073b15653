"""Checking a fitted Head against what the model does, so that the right shape is never enough."""

from typing import NamedTuple

import numpy as np

from nms_onnx.heads.geometry import check_boxes, check_extras
from nms_onnx.heads.sample import Sample
from nms_onnx.heads.shapes import Mismatch, Stage, describe_field
from nms_onnx.heads.trace import Trace
from nms_onnx.host.probe import Probe
from nms_onnx.spec.head import Field, Head

UNCLEAR = "unclear"
NOTHING_THERE = -4  # class logits on an empty image have a mean below this


class Structure(NamedTuple):
    """What the trace shows; any of these may be 'unclear'. A preset's `expect` table lists what it accepts."""

    boxes: str  # raw, decoded
    scores: str  # raw, sigmoid, softmax
    anchors: str  # one, several
    branches: str  # joint (one convolution makes box and classes), split
    objectness: str  # none, shared (with the classes' convolution), own, constant
    unused: str  # none, derived (from the classes), own


def check_values(head: Head, probe: Probe, real: Sample) -> None:
    """Check the outputs of a real run."""
    in_cells = head.boxes.coding == "distances" and head.keypoints.coding in ("as-box", "doubled")
    if head.task.has_keypoints and in_cells:
        points = real.few(head, "keypoints").reshape(-1, head.keypoints.values)
        if points[:, :2].mean() < NOTHING_THERE:
            problem = f"{describe_field(head, probe, 'keypoints')} holds class logits, not keypoints"
            raise Mismatch("outputs.fields", problem, Stage.VALUES)
    if head.scores.activation != "none":
        return
    for field in _score_fields(head):
        if not real.bounded(head, field).all():
            values = real.values(head, field)
            span = f"runs from {np.nanmin(values):.3g} to {np.nanmax(values):.3g}"
            problem = f"{field} in {describe_field(head, probe, field)} {span}, so these are not probabilities"
            raise Mismatch("scores.activation", problem, Stage.VALUES)
    if "classes" not in head.fields or head.scores.background == "none":
        return
    classes = real.few(head, "classes")
    if sums_to_one(classes):
        means = classes.mean(axis=0)
        claimed, opposite = (means[0], means[-1]) if head.scores.background == "first" else (means[-1], means[0])
        if opposite > 0.8 > claimed:
            raise Mismatch("scores.background", "on an empty image, the column at the other end wins", Stage.VALUES)


def check_independence(head: Head, probe: Probe, sample: Sample) -> None:
    """A column that is computed from the classes is neither a class nor an objectness."""
    if "classes" not in head.fields:
        return
    classes, suspects = sample.few(head, "classes"), []
    if classes.shape[1] > 1:
        suspects += [("first class", classes[:, 0], classes[:, 1:]), ("last class", classes[:, -1], classes[:, :-1])]
    if "objectness" in head.fields:
        suspects.append(("objectness", sample.few(head, "objectness")[:, 0], classes))
    for name, column, others in suspects:
        if _is_derived(column, others):
            where = describe_field(head, probe, "classes")
            problem = f"the {name} column of {where} is only the classes' best score or their sum. List it as 'unused'"
            raise Mismatch("outputs.fields", problem, Stage.SOURCES)


def _is_derived(column: np.ndarray, classes: np.ndarray) -> bool:
    total = classes.sum(axis=1)
    summaries = (classes.max(axis=1), total, np.minimum(total, 1))
    varies = len(np.unique(column)) > 3  # coarsely rounded scores are equal by chance
    return varies and any(np.allclose(column, summary, rtol=0.005, atol=0) for summary in summaries)


def check_structure(head: Head, probe: Probe, trace: Trace) -> Structure:
    """Check the traced outputs, and return what they show."""
    boxes, scores = check_boxes(head, probe, trace), _check_scores(head, probe, trace)
    check_extras(head, probe, trace)
    sources = trace.source(trace.outputs.few(head, "classes"))
    if scores != "softmax" and (sources != sources[:, :1]).any():
        problem = "the class columns come from different layers, so some are not classes"
        raise Mismatch("outputs.fields", problem, Stage.SOURCES)
    check_independence(head, probe, trace.varied)
    source = trace.source(trace.outputs.values(head, "classes")[:, -1])
    anchors = branches = UNCLEAR
    if source.min() >= 0:
        _, channels, height, width = trace.shapes[source[0]]
        per_cell = (source == source[0]).sum() / (height * width)
        anchors = "one" if per_cell == 1 else "several"
        joint = channels >= per_cell * (head.width("classes") + 4)
        if boxes == "raw":
            box_source = trace.source(trace.outputs.values(head, "box")[:, 0])
            joint = (box_source == source).all()
        branches = "joint" if joint else "split"
    return Structure(
        boxes, scores, anchors, branches, _objectness(head, trace, source), unused_column(head, trace.varied)
    )


def _objectness(head: Head, trace: Trace, class_source: np.ndarray) -> str:
    if "objectness" not in head.fields:
        return "none"
    column = trace.outputs.values(head, "objectness")[:, 0]
    if (column == 1).all():
        return "constant"
    source = trace.source(column)
    if class_source.max() < 0 <= source.min():
        factors = trace.outputs.few(head, "classes") / trace.outputs.few(head, "objectness")
        if trace.sigmoid_source(factors).min() >= 0:
            problem = "the classes are multiplied by the objectness already. List that column as 'unused'"
            raise Mismatch("outputs.fields", problem, Stage.SOURCES)
    if (source != class_source).any():
        return "own"
    return "shared" if source.min() >= 0 else UNCLEAR


def unused_column(head: Head, sample: Sample) -> str:
    if "unused" not in head.fields or "classes" not in head.fields:
        return "none"
    return "derived" if _is_derived(sample.few(head, "unused")[:, 0], sample.few(head, "classes")) else "own"


def _score_fields(head: Head) -> list[Field]:
    return [field for field in head.fields if field in ("objectness", "classes")]


def sums_to_one(classes: np.ndarray) -> bool:
    return classes.shape[1] > 1 and bool(np.allclose(classes.sum(axis=1), 1, atol=0.02))


def _check_scores(head: Head, probe: Probe, trace: Trace) -> str:
    for field in _score_fields(head):
        bounded, where = trace.outputs.bounded(head, field), describe_field(head, probe, field)
        if head.scores.activation == "none" and not bounded.all():
            column = head.place(field).start + int(np.argmin(bounded))
            advice = "For logits, set it to 'sigmoid' or 'softmax' in a head file"
            raise Mismatch(
                "scores.activation", f"column {column} of {where} is not a probability. {advice}", Stage.SCORES
            )
        if head.scores.activation != "none" and bounded.any():
            raise Mismatch("scores.activation", f"{field} in {where} are probabilities already", Stage.SCORES)
    if trace.varies(trace.outputs.values(head, "classes")[:, 0]):
        problem = f"{describe_field(head, probe, 'classes')} holds coordinates, not classes"
        raise Mismatch("outputs.fields", problem, Stage.SCORES)
    classes = trace.outputs.few(head, "classes")
    if sums_to_one(classes):
        if head.scores.background == "none" and "objectness" not in head.fields:
            raise Mismatch(
                "scores.background", "the classes add up to 1, so one column is the background", Stage.EXTRAS
            )
        return "softmax"
    ends = classes[:, [0, -1]]
    return "raw" if trace.raw_source(ends).min() >= 0 else "sigmoid" if trace.source(ends).min() >= 0 else UNCLEAR
