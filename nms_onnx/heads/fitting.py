"""Filling in a Head's blanks from a model's shapes: which output is which, the counts, and the grid."""

from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from itertools import permutations
from math import prod

import numpy as np
from msgspec.structs import replace

from nms_onnx.host.probe import Feeds, Probe, Run
from nms_onnx.reference.decode import field_values
from nms_onnx.spec.head import Field, Head, Output

_STRIDES = (2, 4, 8, 16, 32, 64, 128, 256)
_RANKS = {"rows": (2, 3, 4, 5), "columns": (2, 3), "map": (4,), "map-last": (4,), "flat": (1, 2)}


class Stage(IntEnum):
    """The checks that a head passes through, in order."""

    OUTPUTS, COLUMNS, ROWS, BOXES, FORM, SCORES, EXTRAS, SOURCES, VALUES, EXPECTED = range(10)


class Mismatch(Exception):
    """The head's `key` contradicts the model. Of several, the one with the highest `stage` came closest."""

    def __init__(self, key: str, problem: str, stage: Stage = Stage.OUTPUTS) -> None:
        super().__init__(f"{key}: {problem}")
        self.stage = stage


def within_unit(values: np.ndarray) -> np.ndarray:
    """For each column of [N,width], whether it could hold probabilities. NaN does not count against it."""
    return (np.fmin.reduce(values, axis=0, initial=0) >= -1e-3) & (np.fmax.reduce(values, axis=0, initial=0) <= 1.01)


def describe_outputs(probe: Probe, names: tuple[str, ...] | list[str]) -> str:
    shown = [f"{name!r} {str(list(probe.shape(name))).replace(' ', '')}" for name in names[:6]]
    return ", ".join(shown) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def describe_field(head: Head, probe: Probe, field: Field) -> str:
    return describe_outputs(probe, head.place(field).output.names[:1])


def assignments(head: Head, probe: Probe, sample: Feeds) -> Iterator[Head]:
    """`head` with output names, in each way that is worth checking. `sample` has the outputs to account for."""
    named = [name for output in head.outputs for name in output.names]
    for name in (*named, *filter(None, [head.masks.prototypes])):
        if name not in probe.outputs:
            key = "outputs.names" if name in named else "masks.prototypes"
            raise Mismatch(key, f"the model has no output {name!r}, only {describe_outputs(probe, probe.outputs)}")
    free = [name for name in sample if name not in named]
    if "masks" in head.fields:
        maps = [name for name in free if len(probe.shape(name)) == 4]
        prototypes = head.masks.prototypes or max(maps, key=lambda name: prod(probe.shape(name)[2:]), default=None)
        if prototypes not in maps:
            raise Mismatch("masks.prototypes", "the model has no output of shape [B,M,h,w]")
        free.remove(prototypes)
        head = replace(head, masks=replace(head.masks, prototypes=prototypes))
    blanks = [output for output in head.outputs if not output.names]
    if not blanks:
        yield head
        return
    for order in permutations(_series(blanks, free, probe, sample)):
        lists = iter(order)
        yield replace(
            head, outputs=tuple(out if out.names else replace(out, names=next(lists)) for out in head.outputs)
        )


def _series(blanks: list[Output], names: list[str], probe: Probe, sample: Feeds) -> list[tuple[str, ...]]:
    """Sort `names` into one series for each of `blanks`: the same kind of tensor, from the finest level down."""
    layout, per_level = blanks[0].layout, blanks[0].per_level
    if any((output.layout, output.per_level) != (layout, per_level) for output in blanks):
        raise Mismatch("outputs.names", "outputs that differ in layout or per_level must be named")
    levels: dict[int, list[str]] = defaultdict(list)
    for name in names:
        _check_rank(layout, name, probe)
        levels[_extent(layout, probe.shape(name))[0] if per_level else 0].append(name)
    if {len(level) for level in levels.values()} != {len(blanks)}:
        wanted = f"{len(blanks)} output{'s' * (len(blanks) > 1)}{' for each level' * per_level}"
        raise Mismatch("outputs", f"the head describes {wanted}, but the model has {describe_outputs(probe, names)}")

    def kind(name: str) -> tuple[int, bool]:
        return _extent(layout, probe.shape(name))[1], bool(within_unit(sample[name].reshape(-1, 1))[0])

    return list(zip(*(sorted(levels[size], key=kind) for size in sorted(levels, reverse=True)), strict=True))


def _check_rank(layout: str, name: str, probe: Probe) -> None:
    shape, batch = probe.shape(name), probe.runs[0].batch
    if (
        len(shape) not in _RANKS[layout]
        or 0 in shape
        or (shape[0] if len(shape) > 2 - (layout == "flat") else 1) != batch
    ):
        raise Mismatch("outputs.layout", f"{describe_outputs(probe, [name])} is not laid out as {layout!r}")


def _extent(layout: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """(positions, values at each) for one image. A map's position is a cell; another layout's is a box."""
    if layout == "flat":
        return shape[-1], 1
    image = shape if len(shape) == 2 else shape[1:]
    values = image[0] if layout in ("columns", "map") else image[-1]
    return prod(image) // values, values


def level_boxes(head: Head, output: Output, run: Run) -> list[int]:
    """The number of boxes in each of `output`'s tensors."""
    by_cell = output.layout.startswith("map")
    return [
        _extent(output.layout, run.shapes[name])[0] * (head.grid.boxes_per_cell(level) if by_cell else 1)
        for level, name in enumerate(output.names)
    ]


def fill_in(head: Head, probe: Probe, sample: Feeds) -> Head:
    """A head with output names, completed so that it accounts for every row and column."""
    for output in head.outputs:
        for name in output.names:
            _check_rank(output.layout, name, probe)
        if head.grid.anchors and output.per_level and len(output.names) != len(head.grid.anchors):
            raise Mismatch(
                "grid.anchors", f"it has {len(head.grid.anchors)} levels, the model {len(output.names)}", Stage.COLUMNS
            )
        if output.layout.startswith("map"):
            head = replace(head, grid=replace(head.grid, anchor_order="first" if output.layout == "map" else "last"))
    if head.masks.prototypes and "masks" in head.fields:
        count = probe.shape(head.masks.prototypes)[1]
        if head.masks.count not in (None, count):
            raise Mismatch(
                "masks.count", f"it is {head.masks.count}, but the prototypes have {count} channels", Stage.COLUMNS
            )
        head = replace(head, masks=replace(head.masks, count=count))
    for output in head.outputs:
        head = _fill_counts(head, output, probe, sample)
    for run in probe.runs:
        counts = {sum(level_boxes(head, output, run)) for output in head.outputs}
        if len(counts) > 1:
            raise Mismatch("outputs", f"they hold different numbers of boxes: {sorted(counts)}", Stage.ROWS)
    return _fill_grid(head, probe) if head.has_grid else head


def _fill_counts(head: Head, output: Output, probe: Probe, sample: Feeds) -> Head:
    per_box = {
        _extent(output.layout, run.shapes[name])[1] / (head.grid.boxes_per_cell(level) if "map" in output.layout else 1)
        for level, name in enumerate(output.names)
        for run in probe.runs
    }
    shown = describe_outputs(probe, output.names)
    if len(per_box) > 1 or min(per_box) % 1:
        raise Mismatch("outputs.fields", f"{shown} cannot hold the same number of values for each box", Stage.COLUMNS)
    width = int(per_box.pop())
    spare = width - sum(map(head.width, output.fields))
    unknown: list[Field] = [field for field in output.fields if not head.width(field)]
    if len(unknown) == 2:
        head = _with_width(head, "classes", _probability_run(head, output, sample, width))
        return _fill_counts(head, output, probe, sample)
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


def _probability_run(head: Head, output: Output, sample: Feeds, width: int) -> int:
    """Where classes and keypoints share a tensor, the classes are the run of columns that stay within 0..1."""
    if head.scores.activation != "none" or output.fields.index("keypoints") < output.fields.index("classes"):
        raise Mismatch("scores.classes", "give it, or keypoints.count: the two share one output", Stage.COLUMNS)
    spare = width - sum(map(head.width, output.fields))
    if spare < 3:
        raise Mismatch("outputs.fields", f"{width} values for each box leave no room for keypoints", Stage.COLUMNS)
    widest = replace(head, scores=replace(head.scores, classes=spare, background="none"))
    return int(np.argmin(within_unit(field_values(widest, sample, "classes"))))


def grid_cells(head: Head, size: tuple[int, int]) -> list[tuple[int, int]]:
    """(width, height) in cells of each level."""
    return [(head.grid.cells(size[0], stride), head.grid.cells(size[1], stride)) for stride in head.grid.strides]


def _fill_grid(head: Head, probe: Probe) -> Head:
    grid = head.grid
    levels = max(len(output.names) for output in head.outputs)
    counts = [levels] if any(output.per_level for output in head.outputs) else range(1, len(_STRIDES))
    counts = [len(grid.anchors)] if grid.anchors else [len(grid.per_cell)] if len(grid.per_cell) > 1 else counts
    guesses = [_STRIDES[first : first + count] for count in counts for first in range(len(_STRIDES) - count + 1)]
    fitting = [
        candidate
        for strides in ([grid.strides] if grid.strides else guesses)
        for rounding in ([grid.rounding] if grid.rounding else ["up", "down"])
        if _grid_fits(candidate := replace(head, grid=replace(grid, strides=strides, rounding=rounding)), probe)
    ]
    width, height = probe.runs[0].size
    found = f"{level_boxes(head, head.outputs[0], probe.runs[0])} boxes at {width}x{height}"
    if not fitting:
        tried = f"strides {list(grid.strides)} do" if grid.strides else "doubling strides do"
        raise Mismatch(
            "grid.strides", f"{tried} not give the model's {found} with this many boxes for each cell", Stage.ROWS
        )
    if len({tuple(grid_cells(each, probe.runs[0].size)) for each in fitting}) > 1:
        raise Mismatch("grid.strides", f"several grids give {found}. Set it, and grid.rounding", Stage.ROWS)
    return fitting[0]


def _grid_fits(head: Head, probe: Probe) -> bool:
    for run in probe.runs:
        cells = grid_cells(head, run.size)
        wanted = [w * h * head.grid.boxes_per_cell(level) for level, (w, h) in enumerate(cells)]
        for output in head.outputs:
            if 0 in wanted or level_boxes(head, output, run) != (wanted if output.per_level else [sum(wanted)]):
                return False
            if output.layout == "map" and [run.shapes[name][:1:-1] for name in output.names] != cells:
                return False
    return True
