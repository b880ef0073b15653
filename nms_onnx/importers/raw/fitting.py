"""Filling in a Head's blanks from a model's shapes: the counts of classes, keypoints and masks, and the grid."""

import numpy as np
from msgspec.structs import replace

from nms_onnx.importers.raw.shapes import Mismatch, Sample, Stage, check_rank, describe_outputs, extent, level_boxes
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Field, Grid, Head, Output

_STRIDES = (2, 4, 8, 16, 32, 64, 128, 256)


def fill_in(head: Head, traced: TracedModel, sample: Sample) -> Head:
    """A head with output names, completed so that it accounts for every row and column."""
    head = fill_counts(head, traced, sample)
    return fill_grid(head, traced) if head.has_grid else head


def fill_counts(head: Head, traced: TracedModel, sample: Sample) -> Head:
    for output in head.outputs:
        for name in output.names:
            check_rank(output, name, traced)
        if head.grid.anchors and output.per_level and len(output.names) != len(head.grid.anchors):
            raise Mismatch(
                "grid.anchors", f"it has {len(head.grid.anchors)} levels, the model {len(output.names)}", Stage.COLUMNS
            )
        if output.is_map:
            head = replace(head, grid=replace(head.grid, anchor_order="first" if output.layout == "map" else "last"))
    if head.masks.prototypes and "masks" in head.fields:
        count = traced.shape(head.masks.prototypes)[1]
        if head.masks.count not in (None, count):
            raise Mismatch(
                "masks.count", f"it is {head.masks.count}, but the prototypes have {count} channels", Stage.COLUMNS
            )
        head = replace(head, masks=replace(head.masks, count=count))
    for output in head.outputs:
        head = _fill_output(head, output, traced, sample)
    for run in traced.runs:
        counts = {sum(level_boxes(head, output, run)) for output in head.outputs}
        if len(counts) > 1:
            raise Mismatch("outputs", f"they hold different numbers of boxes: {sorted(counts)}", Stage.ROWS)
    return head


def _box_width(head: Head, output: Output, level: int, shape: tuple[int, ...]) -> float:
    values = extent(output, shape)[1]
    anchors = head.grid.boxes_per_cell(level) if output.is_map else 1
    if output.shared_classes:
        return values - (anchors - 1) * sum(head.width(field) for field in output.fields if field != "classes")
    return values / anchors


def _fill_output(head: Head, output: Output, traced: TracedModel, sample: Sample) -> Head:
    per_box = {
        _box_width(head, output, level, run.shapes[name])
        for level, name in enumerate(output.names)
        for run in traced.runs
    }
    shown = describe_outputs(traced, output.names)
    if len(per_box) > 1 or min(per_box) % 1:
        raise Mismatch("outputs.fields", f"{shown} cannot hold the same number of values for each box", Stage.COLUMNS)
    width = int(per_box.pop())
    spare = width - sum(map(head.width, output.fields))
    unknown: list[Field] = [field for field in output.fields if not head.width(field)]
    if len(unknown) == 2:
        head = _with_width(head, "classes", _class_run(head, output, sample, width))
        return _fill_output(head, output, traced, sample)
    if unknown and spare > 0:
        head = _with_width(head, unknown[0], spare)
    if sum(map(head.width, output.fields)) != width or not all(map(head.width, output.fields)):
        wanted = " + ".join(f"{field} ({head.width(field) or 'any'})" for field in output.fields)
        raise Mismatch(
            "outputs.fields", f"{shown} has {width} values for each box, which is not {wanted}", Stage.COLUMNS
        )
    return head


def _with_width(head: Head, field: Field, width: int) -> Head:
    if field == "keypoints":
        return replace(head, keypoints=replace(head.keypoints, count=width // head.keypoints.values or None))
    count = width - (head.scores.background != "none")
    if count < 1:
        raise Mismatch("scores.classes", "the outputs leave no column for a class", Stage.COLUMNS)
    return replace(head, scores=replace(head.scores, classes=count))


def _class_run(head: Head, output: Output, sample: Sample, width: int) -> int:
    """Where classes and keypoints share a tensor: the run of columns that are probabilities, or have one source."""
    distance = output.fields.index("keypoints") - output.fields.index("classes")
    as_logits = head.scores.activation != "none"
    if abs(distance) > 1 or output.shared_classes or (as_logits and not sample.is_response):
        raise Mismatch("scores.classes", "give it, or keypoints.count: the two share one output", Stage.COLUMNS)
    spare = width - sum(map(head.width, output.fields))
    if spare < 3:
        raise Mismatch("outputs.fields", f"{width} values for each box leave no room for keypoints", Stage.COLUMNS)
    widest = replace(head, scores=replace(head.scores, classes=spare, background="none"))
    if not as_logits:
        return int(np.argmin(sample.bounded(widest, "classes")[::distance]))
    columns = sample.few(widest, "classes")[:, ::distance]
    return int(np.argmin((columns == columns[:, :1]).all(axis=0)))


def grid_cells(grid: Grid, size: tuple[int, int]) -> list[tuple[int, int]]:
    """(width, height) in cells of each level."""
    return [(grid.cells(size[0], stride), grid.cells(size[1], stride)) for stride in grid.strides]


def fill_grid(head: Head, traced: TracedModel) -> Head:
    grid, size = head.grid, traced.runs[0].size
    candidates = [
        replace(grid, strides=strides, rounding=rounding)
        for strides in _possible_strides(head)
        for rounding in ([grid.rounding] if grid.rounding else ["up", "down"])
    ]
    fitting = [candidate for candidate in candidates if grid_fits(head, candidate, traced)]
    found = f"{level_boxes(head, head.outputs[0], traced.runs[0])} boxes at {size[0]}x{size[1]}"
    if not fitting:
        tried = f"strides {list(grid.strides)} do" if grid.strides else "doubling strides do"
        problem = f"{tried} not give the model's {found} with this many boxes for each cell"
        raise Mismatch("grid.strides", problem, Stage.ROWS)
    if len({tuple(grid_cells(each, size)) for each in fitting}) > 1:
        raise Mismatch("grid.strides", f"several grids give {found}. Set it, and grid.rounding", Stage.ROWS)
    return replace(head, grid=fitting[0])


def _possible_strides(head: Head) -> list[tuple[int, ...]]:
    grid = head.grid
    if grid.strides:
        return [grid.strides]
    if grid.anchors or len(grid.per_cell) > 1:
        levels = [len(grid.anchors or grid.per_cell)]
    elif any(output.per_level for output in head.outputs):
        levels = [max(len(output.names) for output in head.outputs)]
    else:
        levels = list(range(1, len(_STRIDES)))
    return [_STRIDES[first : first + count] for count in levels for first in range(len(_STRIDES) - count + 1)]


def grid_fits(head: Head, grid: Grid, traced: TracedModel) -> bool:
    for run in traced.runs:
        cells = grid_cells(grid, run.size)
        wanted = [w * h * grid.boxes_per_cell(level) for level, (w, h) in enumerate(cells)]
        for output in head.outputs:
            if 0 in wanted or level_boxes(head, output, run) != (wanted if output.per_level else [sum(wanted)]):
                return False
            if output.layout == "map" and [run.shapes[name][:1:-1] for name in output.names] != cells:
                return False
    return True
