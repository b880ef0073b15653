"""From a detector's raw outputs to boxes, scores and extras, as a Head describes them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nms_onnx.spec.head import Field, Head


class Decoded(NamedTuple):
    """One image. Boxes are [N,4] corners or [N,5] rotated, in the input's pixels; scores are [N,C]."""

    boxes: np.ndarray
    scores: np.ndarray
    extras: np.ndarray | None  # keypoints [N,P,2 or 3] or mask coefficients [N,M]


class Priors(NamedTuple):
    """For each box, as [N,2] in pixels: its cell's point, how far a coded 1 moves it, and its anchor's size."""

    point: np.ndarray
    step: np.ndarray
    size: np.ndarray


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def field_values(head: Head, outputs: Mapping[str, np.ndarray], field: Field, image: int = 0) -> np.ndarray:
    """One image's raw values of a field, [N,width], with the levels joined."""
    if head.parts(field) != (field,):
        return np.hstack([field_values(head, outputs, part, image) for part in head.parts(field)])
    output = head.place(field).output
    levels = []
    for level, name in enumerate(output.names):
        values = outputs[name][image] if output.is_batched(outputs[name].ndim) else outputs[name]
        levels.append(_level_values(head, values, field, level))
    return (np.concatenate(levels) if len(levels) > 1 else levels[0]).astype(np.float32, copy=False)


def _level_values(head: Head, values: np.ndarray, field: Field, level: int) -> np.ndarray:
    output, start, stop, width = head.place(field)
    if output.shared_classes:
        values = values.take(head.channel_order(output, level), axis=0 if output.layout == "map" else -1)
    if output.layout == "columns":
        values = values.reshape(width, -1).T
    elif output.layout == "map":
        values = values.reshape(head.grid.boxes_per_cell(level), width, -1).transpose(0, 2, 1)
    else:
        values = values.reshape(-1, width)
    return values[..., start:stop].reshape(-1, stop - start)


def priors(head: Head, size: tuple[int, int]) -> Priors:
    grid, rows = head.grid, []
    for level, stride in enumerate(grid.strides):
        pixels = 2 * np.ceil(np.array(size) / 2) if grid.rounding == "up-then-down" else np.array(size)
        cells = (np.ceil if grid.rounding in ("up", None) else np.floor)(pixels / stride).astype(int)
        step = np.array(size) / cells if grid.spread else np.array([stride, stride])
        sizes = np.array(grid.anchors[level]) if grid.anchors else np.tile(step, (grid.boxes_per_cell(level), 1))
        if grid.anchor_order == "first":
            anchor, y, x = np.indices((len(sizes), cells[1], cells[0])).reshape(3, -1)
        else:
            y, x, anchor = np.indices((cells[1], cells[0], len(sizes))).reshape(3, -1)
        shifts = np.zeros_like(sizes, float)
        if level == 0 and grid.shifts:
            shifts[: len(grid.shifts)] = grid.shifts
        point = (np.stack([x, y], axis=1) + grid.offset + shifts[anchor]) * step
        rows.append(np.stack([point, np.broadcast_to(step * grid.reach(level), point.shape), sizes[anchor]]))
    point, step, sizes = np.concatenate(rows, axis=1).astype(np.float32)
    if grid.clip:
        point, sizes = np.minimum(point, np.array(size, np.float32)), np.minimum(sizes, np.array(size, np.float32))
    return Priors(point, step, sizes)


def decode(head: Head, outputs: Mapping[str, np.ndarray], size: tuple[int, int], image: int = 0) -> Decoded:
    """Decode one image of a batch whose input was `size` (width, height)."""
    fields: set[Field] = {"box", *head.fields}
    raw = {field: field_values(head, outputs, field, image) for field in fields}
    with np.errstate(all="ignore"):
        boxes, scores = _boxes(head, raw, size), _scores(head, raw)
        extras = _keypoints(head, raw["keypoints"], boxes, size) if "keypoints" in raw else raw.get("masks")
    if head.boxes.clip:
        boxes = np.where(np.isfinite(boxes), boxes.clip(0, np.array([*size, *size], np.float32)), np.nan)
    return Decoded(boxes, scores, extras)


def _as_xy(head: Head, pairs: np.ndarray) -> np.ndarray:
    return pairs[..., ::-1] if head.boxes.order == "yx" else pairs


def _frame(head: Head, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A coded point lies at origin + value x unit."""
    unit = np.array([size if head.boxes.units == "fractions" else (1, 1)], np.float32)
    if not head.has_grid:
        return np.zeros((1, 2), np.float32), unit
    prior = priors(head, size)
    if head.boxes.coding == "exponential":
        return prior.point, head.boxes.variances[0] * prior.size
    return prior.point, unit if head.boxes.coding == "shifted" else prior.step


def _boxes(head: Head, raw: Mapping[Field, np.ndarray], size: tuple[int, int]) -> np.ndarray:
    values = raw["box"]
    if head.boxes.bins > 1:
        values = softmax(values.reshape(-1, 4, head.boxes.bins)) @ np.arange(head.boxes.bins, dtype=np.float32)
    first, second = _as_xy(head, values[:, :2]), _as_xy(head, values[:, 2:])
    origin, unit = _frame(head, size)
    match head.boxes.coding:
        case "corners":
            return np.hstack([first * unit, second * unit])
        case "top-left":
            return np.hstack([first * unit, (first + second) * unit])
        case "distances" if "angle" in raw:  # the sides are measured along the box's own axes
            (x, y), angle = ((second - first) / 2).T, _radians(head, raw["angle"][:, 0])
            turned = np.column_stack([x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)])
            centre, extent = origin + turned * unit, (first + second) * unit
        case "distances":
            return np.hstack([origin - first * unit, origin + second * unit])
        case "centre" | "shifted":
            centre, extent = origin + first * unit, second * unit
        case "exponential":
            centre, extent = origin + first * unit, np.exp(head.boxes.variances[1] * second) * priors(head, size).size
        case "yolov5":
            if head.scores.activation != "none":
                first, second = sigmoid(first), sigmoid(second)
            centre, extent = origin + (2 * first - 1) * unit, (2 * second) ** 2 * priors(head, size).size
        case "darknet":
            centre, extent = origin + (sigmoid(first) - 0.5) * unit, np.exp(second) * priors(head, size).size
        case "fastestdet":
            centre, extent = origin + np.tanh(first) * unit, sigmoid(second) * np.array(size, np.float32)
    if "angle" in raw:
        return np.hstack([centre, extent, _radians(head, raw["angle"])])
    return np.hstack([centre - extent / 2, centre + extent / 2])


def _radians(head: Head, values: np.ndarray) -> np.ndarray:
    if head.boxes.angle == "radians":
        return values
    return ((sigmoid(values) if head.boxes.angle == "logit" else values) - 0.25) * np.pi


def _keypoints(head: Head, values: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    formula = head.keypoints
    match formula.coding:
        case "as-box":
            origin, unit = _frame(head, size)
        case "pixels":
            origin, unit = np.zeros((1, 2), np.float32), np.ones((1, 2), np.float32)
        case "inside":
            origin, unit = boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]
        case "doubled" | "anchor":
            prior = priors(head, size)
            origin = prior.point - head.grid.offset * prior.step
            unit = 2 * prior.step if formula.coding == "doubled" else prior.size
        case "yolov7":
            prior = priors(head, size)
            origin, unit = prior.point - prior.step, 2 * prior.step
    values = values.reshape(len(boxes), -1, formula.values)
    points = origin[:, None] + _as_xy(head, values[..., :2]) * unit[:, None]
    visibility = sigmoid(values[..., 2:]) if formula.activation == "sigmoid" else values[..., 2:]
    return np.concatenate([points, visibility], axis=-1)


def _scores(head: Head, raw: Mapping[Field, np.ndarray]) -> np.ndarray:
    formula = head.scores
    if "class_id" in raw:
        classes = (raw["class_id"] == np.arange(head.width("classes"))).astype(np.float32)
    elif formula.activation == "none":
        classes = raw["classes"]
    else:
        classes = sigmoid(raw["classes"]) if formula.activation == "sigmoid" else softmax(raw["classes"])
    classes = classes[:, {"none": slice(None), "first": slice(1, None), "last": slice(-1)}[formula.background]]
    if formula.class_power != 1:
        classes = classes**formula.class_power
    if "objectness" not in raw:
        return classes
    objectness = raw["objectness"]
    if formula.clip_objectness:
        objectness = objectness.clip(0, 1)
    elif formula.activation != "none":
        objectness = sigmoid(objectness)
    return objectness**formula.objectness_power * classes
