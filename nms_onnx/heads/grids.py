"""Finding the strides that give a model's number of boxes, at every size that it was run at."""

from msgspec.structs import replace

from nms_onnx.heads.shapes import Mismatch, Stage, level_boxes
from nms_onnx.host.probe import Probe
from nms_onnx.spec.head import Grid, Head

_STRIDES = (2, 4, 8, 16, 32, 64, 128, 256)


def grid_cells(grid: Grid, size: tuple[int, int]) -> list[tuple[int, int]]:
    """(width, height) in cells of each level."""
    return [(grid.cells(size[0], stride), grid.cells(size[1], stride)) for stride in grid.strides]


def fill_grid(head: Head, probe: Probe) -> Head:
    grid, size = head.grid, probe.runs[0].size
    candidates = [
        replace(grid, strides=strides, rounding=rounding)
        for strides in _possible_strides(head)
        for rounding in ([grid.rounding] if grid.rounding else ["up", "down"])
    ]
    fitting = [candidate for candidate in candidates if grid_fits(head, candidate, probe)]
    found = f"{level_boxes(head, head.outputs[0], probe.runs[0])} boxes at {size[0]}x{size[1]}"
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


def grid_fits(head: Head, grid: Grid, probe: Probe) -> bool:
    for run in probe.runs:
        cells = grid_cells(grid, run.size)
        wanted = [w * h * grid.boxes_per_cell(level) for level, (w, h) in enumerate(cells)]
        for output in head.outputs:
            if 0 in wanted or level_boxes(head, output, run) != (wanted if output.per_level else [sum(wanted)]):
                return False
            if output.layout == "map" and [run.shapes[name][:1:-1] for name in output.names] != cells:
                return False
    return True
