"""Checking a Head's boxes, grid and keypoints against the trace."""

from itertools import groupby

import numpy as np
from msgspec.structs import replace

from nms_onnx.importers.raw.fitting import grid_cells
from nms_onnx.importers.raw.response import HeadResponse, mark
from nms_onnx.importers.raw.shapes import Mismatch, Stage, describe_field, within_unit
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference.decode import priors, sigmoid
from nms_onnx.spec.head import Boxes, Grid, Head

# How a decoded box changes from one cell to the next one on its right.
_TRANSLATIONS = {
    (1, 0, 0, 0): Boxes("centre"),
    (0, 1, 0, 0): Boxes("centre", "yx"),
    (1, 0, 1, 0): Boxes("corners"),
    (0, 1, 0, 1): Boxes("corners", "yx"),
}
_MOST_ANCHORS = 9
_STRIDES = (*(2**power for power in range(1, 11)), *range(2, 1024))  # unpadded layers leave other grids than halving
_MOST_FACE_LEVELS = 4  # most face detectors put their cells a stride apart, and SSDs with more levels spread them
_SAMPLE_ROWS = 1500


def check_boxes(head: Head, traced: TracedModel, response: HeadResponse) -> str:
    """Returns 'raw', 'decoded' or 'unclear'."""
    values, where = response.outputs.values(head, "box"), describe_field(head, traced, "box")
    moves = response.varies(values[:, 0]) or response.varies(values[:, 1])
    if head.has_grid:
        if moves:
            raise Mismatch(
                "boxes.coding", f"the boxes in {where} are coordinates already, not offsets from a grid", Stage.BOXES
            )
        _check_raw(head, traced, response, values)
        return "raw"
    if not moves and any(shape[2:] != (1, 1) for shape in response.shapes):
        problem = f"the boxes in {where} are not coordinates yet, but offsets from a grid or from anchors"
        raise Mismatch("boxes.coding", problem, Stage.BOXES)
    seen = _decoded_form(values, response.at_rest.values(head, "box"))
    for key in ("coding", "order", "units"):
        if seen and getattr(seen, key) != getattr(head.boxes, key):
            raise Mismatch(f"boxes.{key}", f"the boxes in {where} are {getattr(seen, key)!r}", Stage.FORM)
    return "decoded" if seen else "unclear"


def _check_raw(head: Head, traced: TracedModel, response: HeadResponse, values: np.ndarray) -> None:
    size, where = traced.runs[0].size, describe_field(head, traced, "box")
    squashed = head.boxes.coding == "yolov5" and head.scores.activation == "none"
    source_of = response.sigmoid_source if squashed else response.raw_source
    sources = source_of(response.outputs.few(head, "box"))
    known = sources.min() >= 0
    plain_distances = (head.boxes.coding, head.boxes.bins) == ("distances", 1)  # these may follow a Relu or an Exp
    if not known and (not plain_distances or response.sigmoid_source(values[:1]).max() >= 0):
        form = "have not been through a sigmoid" if squashed else "are not the last layer's own values"
        raise Mismatch("boxes.coding", f"the boxes in {where} {form}", Stage.BOXES)
    if head.boxes.bins > 1 and (sources != sources[:, :1]).any():
        problem = f"the {4 * head.boxes.bins} box values in {where} come from different layers, so some are not bins"
        raise Mismatch("boxes.bins", problem, Stage.BOXES)
    grids = {shape[:1:-1] for shape in response.shapes}
    if missing := [cells for cells in grid_cells(head.grid, size) if cells not in grids]:
        raise Mismatch("grid.strides", f"no layer has a grid of {missing[0][0]}x{missing[0][1]} cells", Stage.BOXES)
    cells = priors(replace(head, grid=replace(head.grid, offset=0, shifts=(), clip=False, scale_xy=(1.0,))), size)
    expected = mark(*np.rint(cells.point / cells.step).T)
    seen = response.marked.values(head, "box")[:, 0]
    if known:
        in_order = np.allclose(seen, sigmoid(expected) if squashed else expected, atol=2e-3)
    else:  # whatever became of the marks, equal ones stay equal within a level
        in_order = len(np.unique(np.c_[cells.step[:, 0], expected, seen], axis=0)) == len(
            np.unique(np.c_[cells.step[:, 0], expected], axis=0)
        )
    if not in_order:
        order = "(anchor, y, x)" if head.grid.anchor_order == "first" else "(y, x, anchor)"
        raise Mismatch("grid.anchor_order", f"the rows of {where} do not run {order}, by rising stride", Stage.FORM)


def find_grid(head: Head, traced: TracedModel, response: HeadResponse) -> Grid | None:
    """The strides and the anchors for each cell that give raw boxes their number of rows, or None if none do.

    The rows of a level come from one convolution, whose map shows that level's cells.
    """
    sources, size = response.raw_source(response.outputs.values(head, "box")[:, 0]), traced.runs[0].size
    if sources.min() < 0:
        return None
    levels = [(cells, len(list(rows))) for cells, rows in groupby(response.shapes[x][:1:-1] for x in sources)]
    per_cell = tuple(rows // (width * height) for (width, height), rows in levels)
    for grid in (Grid(per_cell=per_cell, rounding="up"), Grid(per_cell=per_cell, rounding="down")):
        strides = [
            next((x for x in _STRIDES if (grid.cells(size[0], x), grid.cells(size[1], x)) == cells), 0)
            for cells, _ in levels
        ]
        if min(*strides, *per_cell) > 0 and strides == sorted(strides):
            return replace(grid, strides=tuple(strides), spread=len(levels) > _MOST_FACE_LEVELS)
    return None


def _decoded_form(values: np.ndarray, at_rest: np.ndarray) -> Boxes | None:
    """The coding under which most boxes are their left neighbour moved right."""
    sample = values[:_SAMPLE_ROWS]
    best: tuple[int, Boxes | None, float] = (len(sample) // 4, None, 0.0)
    for lag in range(1, min(_MOST_ANCHORS + 1, len(sample))):
        change = sample[lag:] - sample[:-lag]
        step = np.abs(change).max(axis=1, keepdims=True)
        for pattern, form in _TRANSLATIONS.items():
            matches = (np.abs(change - step * pattern) < step / 4).all(axis=1)
            if matches.sum() > best[0]:
                best = (int(matches.sum()), form, float(np.median(step[matches])))
    _, seen, shift = best
    if seen is None or 0.75 < shift < 1.5:  # a step of 1 is in cells, not pixels
        return None
    # The first cells' centres lie in the image. Their left and top edges do not.
    if seen.coding == "centre" and min(values[:, :2].min(), at_rest[:, :2].min()) < -shift / 4:
        seen = replace(seen, coding="top-left")
    return replace(seen, units="fractions" if shift < 1 else "pixels")


def check_extras(head: Head, traced: TracedModel, response: HeadResponse) -> None:
    if head.task.rotated:
        angle = response.outputs.values(head, "angle")
        is_class_id = not (response.varied.few(head, "angle") % 1).any()
        if response.varies(angle[:, 0]) or within_unit(angle).all() != (head.boxes.angle == "share") or is_class_id:
            problem = f"{describe_field(head, traced, 'angle')} holds no angle as {head.boxes.angle!r}"
            raise Mismatch("outputs.fields", problem, Stage.EXTRAS)
    if head.task.has_masks and response.sigmoid_source(response.outputs.few(head, "masks")).min() >= 0:
        problem = f"{describe_field(head, traced, 'masks')} holds probabilities, not mask coefficients"
        raise Mismatch("outputs.fields", problem, Stage.EXTRAS)
    if head.task.has_keypoints:
        _check_keypoints(head, traced, response)


def _check_keypoints(head: Head, traced: TracedModel, response: HeadResponse) -> None:
    formula, where = head.keypoints, describe_field(head, traced, "keypoints")
    values = response.outputs.values(head, "keypoints")
    points = values.reshape(len(values), -1, formula.values)
    decoded = formula.coding == "pixels" or (formula.coding == "as-box" and not head.has_grid)
    if any(response.varies(column) != decoded for column in points[..., :2].reshape(len(values), -1).T):
        raise Mismatch("keypoints", f"{where} does not hold {'coordinates' if decoded else 'offsets'}", Stage.EXTRAS)
    if not decoded and response.sigmoid_source(points[:1, :, :2]).min() >= 0:
        raise Mismatch("keypoints", f"{where} holds probabilities", Stage.EXTRAS)
    if formula.values == 3 and within_unit(points[..., 2]).all() != (formula.activation == "none"):
        form = "a probability" if formula.activation == "none" else "a logit"
        raise Mismatch("keypoints.values", f"the third value of each point is not {form}", Stage.EXTRAS)
    if decoded and not head.has_grid and formula.coding == "as-box":
        spans = [np.ptp(response.at_rest.values(head, field)[:, 0]) for field in ("box", "keypoints")]
        if max(spans) > 8 * min(spans):
            raise Mismatch("boxes.units", f"the keypoints in {where} are not in the boxes' units", Stage.EXPECTED)
