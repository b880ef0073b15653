"""Concat, of columns or of levels.

Before: Gather(boxes) <- Concat(level 1, level 2, ...)
After:  Concat(Gather(cells of level 1), Gather(cells of level 2), ...)
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto

from nms_onnx.emit.pushdown.cells import Cells, StackCells
from nms_onnx.emit.pushdown.steps import Steps
from nms_onnx.emit.pushdown.views import Level, Map, NoRule, Stack, View, tags_of
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.topology import attributes

if TYPE_CHECKING:
    from nms_onnx.emit.pushdown.lowering import Lowering


def concat(steps: Steps, node: NodeProto) -> list[View]:
    known = [steps.views[name] for name in node.input if name in steps.views]
    if not known:
        raise NoRule("the cells of its inputs are not known")
    like, axis = known[0], attributes(node)["axis"] % len(known[0].axes)
    if len(node.input) == 1:
        return [like]
    if any(view.grid != like.grid or set(view.axes[axis]) & set(view.tags) for view in known):
        return [join_levels(steps, [steps.view(name) for name in node.input], axis, node.output[0])]
    parts = []
    for name in node.input:
        axes = (*like.axes[:axis], steps.shape(name)[axis][:1], *like.axes[axis + 1 :])
        if len(set(steps.shape(name)[axis])) > 1:
            raise NoRule("its number of columns is not fixed")
        view = steps.views.get(name) or steps.read_as(name, like.grid, axes)
        if view.axes[:axis] + view.axes[axis + 1 :] != like.axes[:axis] + like.axes[axis + 1 :]:
            raise NoRule("its inputs arrange their cells differently")
        parts.append(view.along(axis))
    return [like.with_axis(axis, np.hstack(parts))]


def join_levels(steps: Steps, views: Sequence[View], axis: int, tensor: str | None) -> View:
    """Maps laid end to end along `axis`, where each has its cells and perhaps its anchors."""
    levels, tables = zip(*(_as_level(view, axis) for view in views), strict=True)
    stack, like = Stack(levels), views[0]
    rest = like.axes[:axis], like.axes[axis + 1 :]
    if any((view.axes[:axis], view.axes[axis + 1 :]) != rest for view in views):
        raise NoRule("its inputs arrange their columns differently")

    def emit(lowering: "Lowering", wanted: np.ndarray, cells: Cells | None) -> Tensor:
        if not isinstance(cells, StackCells):
            parts = [lowering.rows(table[:, wanted].ravel(), None) for table in tables]
            return lowering.join_dense(stack, parts, len(wanted))
        parts = [
            lowering.rows(table[:, wanted].ravel(), each) for table, each in zip(tables, cells.levels, strict=True)
        ]
        return cells.join(parts, len(wanted))

    def largest(lowering: "Lowering", wanted: np.ndarray) -> Tensor | None:
        if len(wanted) == 1:
            return None  # the column itself is no dearer, and its rows can then be gathered
        return lowering.join_dense(stack, [lowering.largest(table[:, wanted]) for table in tables], 1)

    boxes = [tag for tag in tags_of(stack) if tag == "n"]
    view = View.make(stack, [*rest[0], boxes, *rest[1]], np.arange(tables[0].shape[1]))
    step = steps.add(tensor, view, [table.ravel() for table in tables], emit)
    step.largest, step.levels = largest, len(levels)
    return step.view


def _as_level(view: View, axis: int) -> tuple[Level, np.ndarray]:
    """The level, and its column numbers as [anchors, columns]."""
    if not isinstance(view.grid, Map):
        raise NoRule("it joins levels that were already joined")
    cells = tuple(tag for tag in tags_of(view.grid) if tag != "b")
    numbers = tuple(factor for factor in view.axes[axis] if isinstance(factor, int))
    if view.axes[axis] not in (cells + numbers, numbers + cells):
        raise NoRule("its cells do not run row by row")
    anchors = numbers[0] if numbers else 1
    table = view.transpose(axis, *(other for other in range(len(view.axes)) if other != axis)).columns
    return Level(view.grid, anchors, view.axes[axis] != cells + numbers), table.reshape(anchors, -1)
