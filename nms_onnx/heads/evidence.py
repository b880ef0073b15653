"""Checking a fitted Head against what the model does, so that the right shape is never enough."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from nms_onnx.heads.description import Boxes, Field, Head
from nms_onnx.heads.fitting import Mismatch, describe_outputs, grid_cells, within_unit
from nms_onnx.heads.trace import Trace
from nms_onnx.host.probe import Probe
from nms_onnx.reference.decode import field_values

# How a decoded box changes from one cell to the next one on its right.
_TRANSLATIONS = {
    (1, 0, 0, 0): Boxes("centre"),
    (0, 1, 0, 0): Boxes("centre", "yx"),
    (1, 0, 1, 0): Boxes("corners"),
    (0, 1, 0, 1): Boxes("corners", "yx"),
}
_MOST_ANCHORS = 9
_SAMPLE_ROWS = 50_000


class Structure(NamedTuple):
    """What the trace shows. A preset's `expect` table lists the values that it accepts."""

    boxes: str  # raw, decoded, unclear
    scores: str  # raw, sigmoid, softmax, other
    anchors: str  # one, several, unclear
    branches: str  # joint: one convolution makes box and classes; split; unclear
    objectness: str  # none, shared (with the classes' convolution), own, constant


def check_values(head: Head, probe: Probe) -> None:
    """Check the outputs of a real run."""
    outputs = probe.runs[0].values
    if head.scores.activation != "none":
        return
    for field in _score_fields(head):
        values = field_values(head, outputs, field)
        if not within_unit(values).all():
            raise Mismatch(
                "scores.activation",
                f"{field} in {_where(head, probe, field)} runs from {np.nanmin(values):.3g} to "
                f"{np.nanmax(values):.3g}, so these are not probabilities",
                9,
            )
    classes = field_values(head, outputs, "classes")
    if head.scores.background != "none" and _sums_to_one(classes):
        means = classes.mean(axis=0)
        claimed, opposite = (means[0], means[-1]) if head.scores.background == "first" else (means[-1], means[0])
        if opposite > 0.8 > claimed:
            raise Mismatch("scores.background", "on an empty image, the column at the other end wins", 9)


def check_structure(head: Head, probe: Probe, trace: Trace) -> Structure:
    """Check the traced outputs, and return what they show."""
    raw = {field: field_values(head, trace.outputs, field) for field in head.fields}
    boxes = _check_boxes(head, probe, trace, raw["box"])
    scores = _check_scores(head, probe, trace, raw)
    _check_extras(head, probe, trace, raw)

    def source(values: np.ndarray) -> np.ndarray:
        return np.maximum(trace.raw_source(values), trace.sigmoid_source(values))

    first, last = source(raw["classes"][:, 0]), source(raw["classes"][:, -1])
    if "objectness" not in raw and scores != "softmax" and (first != last).any():
        raise Mismatch("outputs.fields", "the first and last class columns are computed apart: one is not a class", 8)
    anchors = branches = "unclear"
    if last.min() >= 0:
        _, channels, height, width = trace.shapes[last[0]]
        per_cell = (last == last[0]).sum() / (height * width)
        anchors = "one" if per_cell == 1 else "several"
        branches = "split" if channels < per_cell * (head.width("classes") + 4) else "joint"
    objectness = "none"
    if "objectness" in raw:
        column = raw["objectness"][:, 0]
        objectness = "constant" if (column == 1).all() else "shared" if (source(column) == last).all() else "own"
    return Structure(boxes, scores, anchors, branches, objectness)


def _score_fields(head: Head) -> list[Field]:
    return [field for field in head.fields if field in ("objectness", "classes")]


def _where(head: Head, probe: Probe, field: Field) -> str:
    return describe_outputs(probe, head.place(field).output.names[:1])


def _sums_to_one(classes: np.ndarray) -> bool:
    return classes.shape[1] > 1 and bool(np.allclose(classes[:_SAMPLE_ROWS].sum(axis=1), 1, atol=0.02))


def _check_boxes(head: Head, probe: Probe, trace: Trace, values: np.ndarray) -> str:
    where, size = _where(head, probe, "box"), probe.runs[0].size
    moves = trace.varies(values[:, 0]) or trace.varies(values[:, 1])
    if head.has_grid:
        if moves:
            raise Mismatch("boxes.coding", f"the boxes in {where} are already decoded: the graph adds a grid", 3)
        sources = trace.raw_source(values[:_SAMPLE_ROWS])
        plain_distances = head.boxes.coding == "distances" and head.boxes.bins == 1  # may follow a Relu or an Exp
        if sources.min() < 0 and not plain_distances:
            raise Mismatch("boxes.coding", f"the boxes in {where} do not come straight from convolutions", 3)
        grids = {shape[:1:-1] for shape in trace.shapes}
        if missing := [cells for cells in grid_cells(head, size) if cells not in grids]:
            raise Mismatch("grid.strides", f"no convolution has a grid of {missing[0][0]}x{missing[0][1]} cells", 3)
        _check_row_order(head, size, trace, trace.raw_source(values[:, 0]))
        return "raw"
    if not moves and any(shape[2:] != (1, 1) for shape in trace.shapes):
        raise Mismatch(
            "boxes.coding",
            f"the boxes in {where} come straight from convolutions, so they are offsets from a grid or from priors",
            3,
        )
    seen = _decoded_form(values[:_SAMPLE_ROWS], size)
    for key in ("coding", "order", "units"):
        if seen and getattr(seen, key) != getattr(head.boxes, key):
            raise Mismatch(f"boxes.{key}", f"the boxes in {where} are {getattr(seen, key)!r}", 4)
    return "decoded" if seen else "unclear"


def _check_row_order(head: Head, size: tuple[int, int], trace: Trace, sources: np.ndarray) -> None:
    start = 0
    for level, cells in enumerate(grid_cells(head, size)):
        stop = start + cells[0] * cells[1] * head.grid.boxes_per_cell(level)
        if any(source >= 0 and trace.shapes[source][:1:-1] != cells for source in np.unique(sources[start:stop])):
            raise Mismatch("grid", f"rows {start} to {stop - 1} are not one level of {cells[0]}x{cells[1]} cells", 3)
        start = stop


def _decoded_form(values: np.ndarray, size: tuple[int, int]) -> Boxes | None:
    """The coding under which most boxes are their left neighbour moved right, and lie evenly over the image."""
    best: tuple[int, Boxes | None, float] = (len(values) // 4, None, 0.0)
    for lag in range(1, min(_MOST_ANCHORS + 1, len(values))):
        change = values[lag:] - values[:-lag]
        step = np.abs(change).max(axis=1, keepdims=True)
        for pattern, form in _TRANSLATIONS.items():
            matches = (np.abs(change - step * pattern) < step / 4).all(axis=1)
            if matches.sum() > best[0]:
                best = (int(matches.sum()), form, float(np.median(step[matches])))
    _, seen, shift = best
    if seen is None or 0.75 < shift < 1.5:  # a step of 1 is in cells, not pixels
        return None
    fractions = shift < 1
    x = values[:, int(seen.order == "yx") :: 2]
    middle = x.mean() if seen.coding == "corners" else x[:, 0].mean()
    if abs(middle - (0.5 if fractions else size[0] / 2)) > 4 * shift:  # such as left, top, width, height
        return None
    return Boxes(seen.coding, seen.order, "fractions" if fractions else "pixels")


def _check_scores(head: Head, probe: Probe, trace: Trace, raw: dict[Field, np.ndarray]) -> str:
    for field in _score_fields(head):
        bounded, where = within_unit(raw[field]), _where(head, probe, field)
        if head.scores.activation == "none" and not bounded.all():
            column = head.place(field).start + int(np.argmin(bounded))
            raise Mismatch("scores.activation", f"column {column} of {where} is not a probability", 5)
        if head.scores.activation != "none" and bounded.any():
            raise Mismatch("scores.activation", f"{field} in {where} are probabilities already", 5)
    classes = raw["classes"]
    if trace.varies(classes[:, 0]):
        raise Mismatch("outputs.fields", f"{_where(head, probe, 'classes')} holds coordinates, not classes", 5)
    if _sums_to_one(classes):
        if head.scores.background == "none" and "objectness" not in raw:
            raise Mismatch("scores.background", "the classes add up to 1, so one column is the background", 6)
        return "softmax"
    ends = classes[:, [0, -1]]
    return (
        "raw" if trace.raw_source(ends).min() >= 0 else "sigmoid" if trace.sigmoid_source(ends).min() >= 0 else "other"
    )


def _check_extras(head: Head, probe: Probe, trace: Trace, raw: dict[Field, np.ndarray]) -> None:
    if "angle" in raw and (trace.varies(raw["angle"][:, 0]) or within_unit(raw["angle"]).all()):
        raise Mismatch("outputs.fields", f"{_where(head, probe, 'angle')} holds no angle in radians", 7)
    if "keypoints" in raw:
        points = raw["keypoints"].reshape(len(raw["keypoints"]), -1, head.keypoints.values)
        moving = Counter(trace.varies(points[:, point, axis]) for point in range(points.shape[1]) for axis in (0, 1))
        if moving[head.has_grid]:
            form = "offsets from the grid" if head.has_grid else "decoded points"
            raise Mismatch("keypoints", f"{_where(head, probe, 'keypoints')} does not hold {form}", 7)
        if head.keypoints.values == 3 and not within_unit(points[..., 2]).all():
            raise Mismatch("keypoints.values", "the third value of each point is not a probability", 7)
