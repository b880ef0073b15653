"""Following the operators that compute: element by element, as products, or along an axis."""

from collections.abc import Sequence

from onnx import NodeProto

from nms_onnx.passes.dynamic_shapes.cell_counts import follow_cell_count
from nms_onnx.passes.dynamic_shapes.factors import (
    Axes,
    Axis,
    CannotResize,
    constant_axis,
    follows_size,
    measure,
    varies,
)
from nms_onnx.passes.dynamic_shapes.tracker import Tracker

_WEIGHTS = "it has weights for each cell of the exported size"


def elementwise(t: Tracker, node: NodeProto) -> Axes:
    """Where a constant has an entry for each cell, it is computed instead."""
    axes = _broadcast([t.axes(name) for name in node.input if name in t.traced.live], t.shape(node))
    for index, name in enumerate(node.input):
        if name and name not in t.traced.live:
            shape = t.traced.shape(name)
            pairs = zip(axes[len(axes) - len(shape) :], shape, strict=True)
            t.fit_table(node, index, tuple(axis if length > 1 else () for axis, length in pairs), may_broadcast=True)
    return axes


def _broadcast(operands: Sequence[Axes], shape: Sequence[int]) -> Axes:
    result = []
    for place in range(-len(shape), 0):
        meeting = {axes[place] for axes in operands if len(axes) >= -place} - {()}
        varying = [axis for axis in meeting if varies(axis)]
        if varying and (len(meeting) > 1 or measure(varying[0]) != shape[place]):
            raise CannotResize("it combines tensors that fit together only as exported")
        result.append(varying[0] if varying else constant_axis(shape[place]))
    return tuple(result)


def matmul(t: Tracker, node: NodeProto) -> Axes:
    left, right = t.axes(node.input[0]), t.axes(node.input[3 if node.op_type == "QLinearMatMul" else 1])
    if node.op_type == "Gemm":
        left = left[::-1] if t.option(node, "transA") else left
        right = right[::-1] if t.option(node, "transB") else right
    if left[-1] != right[-2:][0]:
        raise CannotResize(_WEIGHTS)
    if follows_size(left[-1]):
        follow_cell_count(t, node, left[-1])
    own = (*left[-2:-1], *right[1:][-1:])  # a vector brings no axis of its own
    stacked = t.shape(node)[: len(t.shape(node)) - len(own)]
    return (*_broadcast([left[:-2], right[:-2]], stacked), *own)


def einsum(t: Tracker, node: NodeProto) -> Axes:
    operands, arrow, result = t.option(node, "equation").decode().replace(" ", "").partition("->")
    if not arrow or "." in operands:
        raise CannotResize("it holds an Einsum whose axes are not all named")
    named: dict[str, Axis] = {}
    for letters, name in zip(operands.split(","), node.input, strict=True):
        for letter, axis in zip(letters, t.axes(name), strict=True):
            if axis and named.setdefault(letter, axis) != axis:
                raise CannotResize(_WEIGHTS)
    if follows_size(cells := sum((axis for letter, axis in named.items() if letter not in result), ())):
        follow_cell_count(t, node, cells)
    return tuple(named.get(letter, ()) for letter in result)


def reduction(t: Tracker, node: NodeProto) -> Axes:
    axes = t.axes(node.input[0])
    if node.op_type.startswith("Global"):
        removed = set(range(2, len(axes)))
    elif node.op_type.startswith("Arg"):
        removed = {t.option(node, "axis", default=0) % len(axes)}
        _note_places(t, node.output[0], axes[min(removed)])
    else:
        removed = {place % len(axes) for place in t.option(node, "axes", 1) or range(len(axes))}
    cells = sum((axes[place] for place in sorted(removed)), ())
    if follows_size(cells) and not any(word in node.op_type for word in ("Max", "Min")):
        follow_cell_count(t, node, cells)
    if t.option(node, "keepdims", default=1):
        return tuple(() if place in removed else axis for place, axis in enumerate(axes))
    return tuple(axis for place, axis in enumerate(axes) if place not in removed)


def top(t: Tracker, node: NodeProto) -> list[Axes]:
    axes, along = list(t.axes(node.input[0])), t.option(node, "axis", default=-1)
    _note_places(t, node.output[1], axes[along])
    axes[along] = constant_axis(t.shape(node)[along])
    return [tuple(axes), tuple(axes)]


def _note_places(t: Tracker, indices: str, axis: Axis) -> None:
    if follows_size(axis):
        t.places[indices] = axis


def follow_places(t: Tracker, node: NodeProto) -> None:
    """Refuse indices of cells that meet the exported size: as a width to divide by, or in a table to pick from."""
    picks = node.op_type.startswith("Gather")
    if picks and node.input[1] in t.places and not t.varies(node.input[0]):
        raise CannotResize("it picks from a table with an entry for each cell of the exported size, such as anchors")
    axis = next((t.places[name] for name in node.input[: 1 if picks else None] if name in t.places), None)
    if axis is None:
        return
    divides = node.op_type in ("Div", "Mod") and node.input[1] not in t.traced.live
    if divides and t.value(node.input[1]).ravel().tolist() != [axis[-1]]:  # splitting off a class is fine
        raise CannotResize("it works out positions from indices, with the exported size written in")
    if node.op_type != "Mod":
        t.places.setdefault(node.output[0], axis)
