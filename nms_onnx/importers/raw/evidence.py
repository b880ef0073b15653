"""Checking a fitted Head against what the model does, so that the right shape is never enough."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.importers.raw.geometry import check_boxes, check_extras
from nms_onnx.importers.raw.response import HeadResponse
from nms_onnx.importers.raw.shapes import Mismatch, Sample, Stage, describe_field
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Field, Head

UNCLEAR = "unclear"
NOTHING_THERE = -4  # class logits on an empty image have a mean below this


class Structure(NamedTuple):
    """What the trace shows; any of these may be 'unclear'. A preset's `expect` table lists what it accepts."""

    boxes: str  # raw, decoded
    scores: str  # raw, sigmoid, softmax
    anchors: str  # one, several, mixed (several, which come from different convolutions)
    branches: str  # joint (one convolution makes box and classes), split
    objectness: str  # none, shared (with the classes' convolution), own, constant
    unused: str  # none, derived (from the classes), own


def check_values(head: Head, traced: TracedModel, real: Sample) -> None:
    """Check the outputs of a real run."""
    in_cells = head.boxes.coding == "distances" and head.keypoints.coding in ("as-box", "doubled")
    if head.task.has_keypoints and in_cells:
        points = real.few(head, "keypoints").reshape(-1, head.keypoints.values)
        if points[:, :2].mean() < NOTHING_THERE:
            problem = f"{describe_field(head, traced, 'keypoints')} holds class logits, not keypoints"
            raise Mismatch("outputs.fields", problem, Stage.VALUES)
    if head.scores.activation != "none":
        return
    for field in _score_fields(head):
        if not real.bounded(head, field).all():
            values = real.values(head, field)
            span = f"runs from {np.nanmin(values):.3g} to {np.nanmax(values):.3g}"
            problem = f"{field} in {describe_field(head, traced, field)} {span}, so these are not probabilities"
            raise Mismatch("scores.activation", problem, Stage.VALUES)
    if "classes" not in head.fields or head.scores.background == "none":
        return
    classes = real.few(head, "classes")
    if sums_to_one(classes):
        means = classes.mean(axis=0)
        claimed, opposite = (means[0], means[-1]) if head.scores.background == "first" else (means[-1], means[0])
        if opposite > 0.8 > claimed:
            raise Mismatch("scores.background", "on an empty image, the column at the other end wins", Stage.VALUES)


def check_independence(head: Head, traced: TracedModel, sample: Sample) -> None:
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
            where = describe_field(head, traced, "classes")
            problem = f"the {name} column of {where} is only the classes' best score or their sum. List it as 'unused'"
            raise Mismatch("outputs.fields", problem, Stage.SOURCES)


def _is_derived(column: np.ndarray, classes: np.ndarray) -> bool:
    total = classes.sum(axis=1)
    summaries = (classes.max(axis=1), total, np.minimum(total, 1))
    varies = len(np.unique(column)) > 3  # coarsely rounded scores are equal by chance
    return varies and any(np.allclose(column, summary, rtol=0.005, atol=0) for summary in summaries)


def check_structure(head: Head, traced: TracedModel, response: HeadResponse) -> Structure:
    """Check the traced outputs, and return what they show."""
    boxes, scores = check_boxes(head, traced, response), _check_scores(head, traced, response)
    check_extras(head, traced, response)
    sources = response.source(response.outputs.few(head, "classes"))
    if scores != "softmax" and (sources != sources[:, :1]).any():
        problem = "the class columns come from different layers, so some are not classes"
        raise Mismatch("outputs.fields", problem, Stage.SOURCES)
    check_independence(head, traced, response.varied)
    source = response.source(response.outputs.values(head, "classes")[:, -1])
    anchors = branches = UNCLEAR
    if source.min() >= 0:
        _, channels, height, width = response.shapes[source[0]]
        on_grid = source[np.array([shape[2:] == (height, width) for shape in response.shapes])[source]]
        per_cell = len(on_grid) / (height * width)
        anchors = "one" if per_cell == 1 else "several" if (on_grid == source[0]).all() else "mixed"
        joint = channels >= per_cell * (head.width("classes") + 4)
        if boxes == "raw":
            box_source = response.source(response.outputs.values(head, "box")[:, 0])
            joint = (box_source == source).all()
        branches = "joint" if joint else "split"
    return Structure(
        boxes, scores, anchors, branches, _objectness(head, response, source), unused_column(head, response.varied)
    )


def _objectness(head: Head, response: HeadResponse, class_source: np.ndarray) -> str:
    if "objectness" not in head.fields:
        return "none"
    column = response.outputs.values(head, "objectness")[:, 0]
    if (column == 1).all():
        return "constant"
    source = response.source(column)
    if class_source.max() < 0 <= source.min():
        factors = response.outputs.few(head, "classes") / response.outputs.few(head, "objectness")
        if response.sigmoid_source(factors).min() >= 0:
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
    """The fields that `scores.activation` applies to."""
    activated = ("classes",) if head.scores.clip_objectness else ("objectness", "classes")
    return [field for field in head.fields if field in activated]


def sums_to_one(classes: np.ndarray) -> bool:
    return classes.shape[1] > 1 and bool(np.allclose(classes.sum(axis=1), 1, atol=0.02))


def _check_scores(head: Head, traced: TracedModel, response: HeadResponse) -> str:
    for field in _score_fields(head):
        bounded, where = response.outputs.bounded(head, field), describe_field(head, traced, field)
        if head.scores.activation == "none" and not bounded.all():
            column = head.place(field).start + int(np.argmin(bounded))
            advice = "For logits, set it to 'sigmoid' or 'softmax' in a head file"
            raise Mismatch(
                "scores.activation", f"column {column} of {where} is not a probability. {advice}", Stage.SCORES
            )
        if head.scores.activation != "none" and bounded.any():
            raise Mismatch("scores.activation", f"{field} in {where} are probabilities already", Stage.SCORES)
    if response.varies(response.outputs.values(head, "classes")[:, 0]):
        problem = f"{describe_field(head, traced, 'classes')} holds coordinates, not classes"
        raise Mismatch("outputs.fields", problem, Stage.SCORES)
    classes = response.outputs.few(head, "classes")
    if sums_to_one(classes):
        if head.scores.background == "none" and "objectness" not in head.fields:
            raise Mismatch(
                "scores.background", "the classes add up to 1, so one column is the background", Stage.EXTRAS
            )
        return "softmax"
    ends = classes[:, [0, -1]]
    return "raw" if response.raw_source(ends).min() >= 0 else "sigmoid" if response.source(ends).min() >= 0 else UNCLEAR


def count_classes(head: Head, traced: TracedModel, response: HeadResponse | None) -> tuple[Head, Structure]:
    """`head` with its number of classes: where each channel beats the one before it, the last class wins."""
    if response is None:
        raise Mismatch("scores.classes", "give it: a class number does not show how many there are", Stage.COLUMNS)
    boxes = check_boxes(head, traced, response)
    ids, scores = response.varied.few(head, "class_id"), response.varied.few(head, "objectness")
    last = response.rising.few(head, "class_id")
    if (ids % 1).any() or last.min() != last.max() or not 0 <= ids.min() <= ids.max() <= last.max():
        raise Mismatch(
            "outputs.fields", f"{describe_field(head, traced, 'class_id')} holds no class number", Stage.SCORES
        )
    if not (response.outputs.bounded(head, "objectness").all() and (scores % 1).any()):
        raise Mismatch("outputs.fields", f"{describe_field(head, traced, 'objectness')} holds no score", Stage.SCORES)
    if (
        head.scores.background == "none" and response.outputs.few(head, "class_id").min() == 1
    ):  # in a tie, the first wins
        raise Mismatch("scores.background", "the class numbers start at 1", Stage.EXTRAS)
    count = int(last.max()) + (head.scores.background == "none")
    head = replace(head, scores=replace(head.scores, classes=max(1, count)))
    return head, Structure(boxes, UNCLEAR, UNCLEAR, UNCLEAR, "none", "none")
