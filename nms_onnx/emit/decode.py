"""From raw values to boxes, scores and extras, as a Head describes them. Each tensor has one row for each box."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.emit.priors import Priors, emit_priors
from nms_onnx.emit.reading import Reader, Rows, largest
from nms_onnx.ir.builder import END, FLOAT, Tensor, is_one
from nms_onnx.spec.head import Field, Head


class Decoded(NamedTuple):
    boxes: Tensor  # [n,4] corners or [n,5] rotated, in the input's pixels
    scores: Tensor  # [n,C]
    extras: Tensor | None = None  # keypoints [n,P,2 or 3] or mask coefficients [n,M]


def score_bound(reader: Reader) -> Tensor:
    """[B,N]: at least each box's best score, up to rounding, or NaN. It reads as little as it can."""
    formula, extent = reader.head.scores, reader.extent
    if "objectness" in reader.head.fields:
        return _objectness(reader.head, reader.best("objectness"))  # a class probability is at most 1
    if formula.activation == "softmax":
        scores = _class_scores(reader.head, reader.read("classes", None))
        return largest(scores, 1).reshape(extent.batch, extent.boxes)
    return _class_scores(reader.head, reader.best("classes"))


def decode(reader: Reader, rows: Rows | None) -> Decoded:
    """Decode `rows`, or every box."""
    head, g, extent = reader.head, reader.g, reader.extent

    def read(field: Field) -> Tensor:
        return g.concat([reader.read(part, rows) for part in head.parts(field)], 1)

    if "class_id" in head.fields:
        ids = np.arange(head.scores.classes or 0, dtype=np.float32) + (head.scores.background == "first")
        scores = read("class_id").equals(ids[None]).cast(FLOAT)
    else:
        scores = _class_scores(head, read("classes"))
    if "objectness" in head.fields:
        scores = _objectness(head, read("objectness")) * scores
    image = g.vector(extent.width, extent.height).cast(FLOAT)
    prior = None
    if head.has_grid:
        index = rows.index if rows else g.arange(extent.batch * extent.boxes)
        prior = emit_priors(g, head.grid, extent, index if is_one(extent.batch) else index % extent.boxes)
    origin, unit = _frame(head, prior, image)
    boxes = _boxes(head, read, origin, unit, prior, image)
    extras = read("masks") if head.task.has_masks else None
    if head.task.has_keypoints:
        extras = _keypoints(head, read("keypoints"), *_keypoint_frame(head, prior, image, boxes))
    if head.boxes.clip:  # a box that is not finite stays so, and is dropped later
        boxes = boxes.apply("Relu").apply("Min", g.concat([image, image], 0)) + (boxes - boxes)
    return Decoded(boxes, scores, extras)


def _class_scores(head: Head, values: Tensor) -> Tensor:
    formula = head.scores
    if formula.activation == "sigmoid":
        values = values.apply("Sigmoid")
    elif formula.activation == "softmax":
        values = values.apply("Softmax", axis=1)
        if formula.background != "none":
            values = values.slice(1, END, 1) if formula.background == "first" else values.slice(0, -1, 1)
    return values**formula.class_power


def _objectness(head: Head, values: Tensor) -> Tensor:
    if head.scores.clip_objectness:
        values = values.apply("Clip", np.float32(0), np.float32(1))
    else:
        values = _probability(head, values)
    return values**head.scores.objectness_power


def _probability(head: Head, values: Tensor) -> Tensor:
    return values if head.scores.activation == "none" else values.apply("Sigmoid")


def _frame(head: Head, prior: Priors | None, image: Tensor) -> tuple[Any, Any]:
    """A coded point lies at origin + value x unit. Each is a number, or a tensor that broadcasts to [n,2]."""
    unit = image.reshape(1, 2) if head.boxes.units == "fractions" else 1
    if prior is None:
        return 0, unit
    if head.boxes.coding == "exponential":
        return prior.point, prior.size * float(head.boxes.variances[0])
    return prior.point, unit if head.boxes.coding == "shifted" else prior.step


def _boxes(head: Head, read: Callable[[Field], Tensor], origin: Any, unit: Any, prior: Any, image: Tensor) -> Tensor:
    values, bins, g = read("box"), head.boxes.bins, image.g
    if bins > 1:
        distances = np.arange(bins, dtype=np.float32)[:, None]
        values = (values.reshape(-1, bins).apply("Softmax", axis=1) @ distances).reshape(-1, 4)
    if head.boxes.order == "yx":
        values = values.take([1, 0, 3, 2], 1)
    first, second = values.slice(0, 2, 1), values.slice(2, 4, 1)
    match head.boxes.coding:
        case "corners":
            return values * (g.concat([unit, unit], 1) if isinstance(unit, Tensor) else unit)
        case "top-left":
            return g.concat([first * unit, first * unit + second * unit], 1)
        case "distances" if head.task.rotated:  # the sides are measured along the box's own axes
            middle, angle = (second - first) * 0.5, _radians(head, read("angle"))
            at_right_angles = middle.take([1, 0], 1) * np.array([-1, 1], np.float32)
            shift, size = middle * angle.apply("Cos") + at_right_angles * angle.apply("Sin"), (first + second) * unit
        case "distances":
            return g.concat([origin - first * unit, origin + second * unit], 1)
        case "centre" | "shifted":
            shift, size = first, second * unit
        case "exponential":
            shift, size = first, (second * float(head.boxes.variances[1])).apply("Exp") * prior.size
        case "yolov5":
            doubled = _probability(head, second) * 2.0
            shift, size = _probability(head, first) * 2.0 - 1.0, doubled * doubled * prior.size
        case "darknet":
            shift, size = first.apply("Sigmoid") - 0.5, second.apply("Exp") * prior.size
        case "fastestdet":
            shift, size = first.apply("Tanh"), second.apply("Sigmoid") * image
    centre = shift * unit + origin
    if head.task.rotated:
        return g.concat([centre, size, _radians(head, read("angle"))], 1)
    return g.concat([centre - size * 0.5, centre + size * 0.5], 1)


def _radians(head: Head, values: Tensor) -> Tensor:
    if head.boxes.angle == "radians":
        return values
    return ((values.apply("Sigmoid") if head.boxes.angle == "logit" else values) - 0.25) * float(np.pi)


def _keypoint_frame(head: Head, prior: Any, image: Tensor, boxes: Tensor) -> tuple[Any, Any]:
    match head.keypoints.coding:
        case "pixels":
            return 0, 1
        case "inside":
            return boxes.slice(0, 2, 1), boxes.slice(2, 4, 1) - boxes.slice(0, 2, 1)
        case "doubled" | "anchor":
            corner = prior.point - prior.step * float(head.grid.offset)
            return corner, prior.step * 2.0 if head.keypoints.coding == "doubled" else prior.size
        case "yolov7":
            return prior.point - prior.step, prior.step * 2.0
    return _frame(head, prior, image)


def _keypoints(head: Head, values: Tensor, origin: Any, unit: Any) -> Tensor:
    width = head.keypoints.values
    points = values.reshape(-1, head.keypoints.count or 0, width)
    if head.boxes.order == "yx":
        points = points.take([1, 0, 2][:width], 2)
    if width == 3 and head.keypoints.activation == "sigmoid":
        points = points.g.concat([points.slice(0, 2, 2), points.slice(2, 3, 2).apply("Sigmoid")], 2)
    origin, unit = (term.unsqueeze(1) if isinstance(term, Tensor) else term for term in (origin, unit))
    return move_points(points, width, lambda xy: xy * unit + origin)


def move_points(points: Tensor, width: int, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`points` [n,P,width] with `move` applied to x and y alone."""
    if width == 2:
        return move(points)
    xy = points.slice(0, 2, 2)
    return points if move(xy) is xy else points.g.concat([move(xy), points.slice(2, 3, 2)], 2)
