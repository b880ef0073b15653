"""Checking a Head's boxes, grid and keypoints against the trace."""

import numpy as np
from msgspec.structs import replace

from nms_onnx.heads.fitting import Mismatch, Stage, describe_field, grid_cells, within_unit
from nms_onnx.heads.trace import Trace, mark
from nms_onnx.host.probe import Probe
from nms_onnx.reference.decode import field_values, priors, sigmoid
from nms_onnx.spec.head import Boxes, Head

# How a decoded box changes from one cell to the next one on its right.
_TRANSLATIONS = {
    (1, 0, 0, 0): Boxes("centre"),
    (0, 1, 0, 0): Boxes("centre", "yx"),
    (1, 0, 1, 0): Boxes("corners"),
    (0, 1, 0, 1): Boxes("corners", "yx"),
}
_MOST_ANCHORS = 9
_SAMPLE_ROWS = 20_000


def check_boxes(head: Head, probe: Probe, trace: Trace) -> str:
    """Returns 'raw', 'decoded' or 'unclear'."""
    values, where = field_values(head, trace.outputs, "box"), describe_field(head, probe, "box")
    moves = trace.varies(values[:, 0]) or trace.varies(values[:, 1])
    if head.has_grid:
        if moves:
            raise Mismatch(
                "boxes.coding", f"the boxes in {where} are already decoded: the graph adds a grid", Stage.BOXES
            )
        _check_raw(head, probe, trace, values)
        return "raw"
    if not moves and any(shape[2:] != (1, 1) for shape in trace.shapes):
        problem = (
            f"the boxes in {where} come straight from convolutions, so they are offsets from a grid or from priors"
        )
        raise Mismatch("boxes.coding", problem, Stage.BOXES)
    seen = _decoded_form(values, field_values(head, trace.at_rest, "box"))
    for key in ("coding", "order", "units"):
        if seen and getattr(seen, key) != getattr(head.boxes, key):
            raise Mismatch(f"boxes.{key}", f"the boxes in {where} are {getattr(seen, key)!r}", Stage.FORM)
    return "decoded" if seen else "unclear"


def _check_raw(head: Head, probe: Probe, trace: Trace, values: np.ndarray) -> None:
    size, where = probe.runs[0].size, describe_field(head, probe, "box")
    squashed = head.boxes.coding == "yolov5" and head.scores.activation == "none"
    source_of = trace.sigmoid_source if squashed else trace.raw_source
    known = source_of(values[:_SAMPLE_ROWS]).min() >= 0
    if not known and (head.boxes.coding, head.boxes.bins) != ("distances", 1):  # these may follow a Relu or an Exp
        raise Mismatch("boxes.coding", f"the boxes in {where} do not come straight from convolutions", Stage.BOXES)
    grids = {shape[:1:-1] for shape in trace.shapes}
    if missing := [cells for cells in grid_cells(head, size) if cells not in grids]:
        raise Mismatch(
            "grid.strides", f"no convolution has a grid of {missing[0][0]}x{missing[0][1]} cells", Stage.BOXES
        )
    cells = priors(replace(head, grid=replace(head.grid, offset=0, clip=False)), size)
    expected = mark(*np.rint(cells.point / cells.step).T)
    seen = field_values(head, trace.marked, "box")[:, 0]
    if known:
        in_order = np.allclose(seen, sigmoid(expected) if squashed else expected, atol=2e-3)
    else:  # whatever became of the marks, equal ones stay equal within a level
        in_order = len(np.unique(np.c_[cells.step[:, 0], expected, seen], axis=0)) == len(
            np.unique(np.c_[cells.step[:, 0], expected], axis=0)
        )
    if not in_order:
        order = "(anchor, y, x)" if head.grid.anchor_order == "first" else "(y, x, anchor)"
        raise Mismatch("grid.anchor_order", f"the rows of {where} do not run {order}, by rising stride", Stage.FORM)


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


def check_extras(head: Head, probe: Probe, trace: Trace) -> None:
    if head.task.rotated:
        angle = field_values(head, trace.outputs, "angle")
        if trace.varies(angle[:, 0]) or within_unit(angle).all():
            problem = f"{describe_field(head, probe, 'angle')} holds no angle in radians"
            raise Mismatch("outputs.fields", problem, Stage.EXTRAS)
    if not head.task.has_keypoints:
        return
    values, where = field_values(head, trace.outputs, "keypoints"), describe_field(head, probe, "keypoints")
    points = values.reshape(len(values), -1, head.keypoints.values)
    if any(trace.varies(column) == head.has_grid for column in points[..., :2].reshape(len(values), -1).T):
        form = "offsets from the grid" if head.has_grid else "decoded points"
        raise Mismatch("keypoints", f"{where} does not hold {form}", Stage.EXTRAS)
    if head.keypoints.values == 3 and not within_unit(points[..., 2]).all():
        raise Mismatch("keypoints.values", "the third value of each point is not a probability", Stage.EXTRAS)
    if not head.has_grid:
        spans = [np.ptp(field_values(head, trace.at_rest, field)[:, 0]) for field in ("box", "keypoints")]
        if max(spans) > 8 * min(spans):
            raise Mismatch("boxes.units", f"the keypoints in {where} are not in the boxes' units", Stage.EXPECTED)
