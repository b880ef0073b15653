"""Following the operators that rearrange, join or take apart tensors."""

from itertools import accumulate

import numpy as np
from onnx import NodeProto

from nms_onnx.ir.builder import END, Dim
from nms_onnx.passes.dynamic_shapes.factors import (
    Axes,
    Axis,
    CannotResize,
    MapSide,
    concatenate,
    constant_axis,
    measure,
    parts_of,
    tidy,
    varies,
)
from nms_onnx.passes.dynamic_shapes.maps import apply_stride
from nms_onnx.passes.dynamic_shapes.regrouping import regroup
from nms_onnx.passes.dynamic_shapes.tracker import Tracker

_EDGE = 3  # a slice that leaves out no more cells than this at a side trims it. A wider crop is for one size.
_CUT = "it cuts its maps or its batch at places that hold only as exported"


def reshape(t: Tracker, node: NodeProto) -> Axes:
    before = t.axes(node.input[0])
    after = regroup(before, t.shape(node))
    # 0 copies a length and -1 infers one, so that most shapes stay constants.
    changed = [place for place, axis in enumerate(after) if varies(axis) and before[place : place + 1] != (axis,)]
    dims: list[Dim] = []
    for place, axis in enumerate(after):
        if place in changed:
            dims.append(-1 if len(changed) == 1 else t.lengths.of(axis))
        else:
            dims.append(0 if varies(axis) else measure(axis))
    t.editor.set_input(node, 1, t.editor.g.vector(*dims))
    t.editor.set_attributes(node, allowzero=None)
    return after


def flatten(t: Tracker, node: NodeProto) -> Axes:
    axes, place = t.axes(node.input[0]), t.option(node, "axis", default=1)
    return tidy(*sum(axes[:place], ())), tidy(*sum(axes[place:], ()))


def squeeze(t: Tracker, node: NodeProto) -> Axes:
    axes = t.axes(node.input[0])
    units = [place for place, axis in enumerate(axes) if measure(axis) == 1]
    removed = {place % len(axes) for place in t.option(node, "axes", 1, units)}
    if any(varies(axes[place]) for place in removed):
        raise CannotResize("it drops an axis that has length 1 only as exported, such as the batch")
    return tuple(axis for place, axis in enumerate(axes) if place not in removed)


def unsqueeze(t: Tracker, node: NodeProto) -> Axes:
    axes = list(t.axes(node.input[0]))
    for place in sorted(place % len(t.shape(node)) for place in t.option(node, "axes", 1)):
        axes.insert(place, ())
    return tuple(axes)


def transpose(t: Tracker, node: NodeProto) -> Axes:
    axes = t.axes(node.input[0])
    return tuple(axes[place] for place in t.option(node, "perm", default=reversed(range(len(axes)))))


def concat(t: Tracker, node: NodeProto) -> Axes:
    along = t.option(node, "axis") % len(t.shape(node))
    shared = next(t.axes(name) for name in node.input if t.varies(name))
    lengths = [t.axes(name)[along] for name in node.input]
    for index, name in enumerate(node.input):
        wanted = _with_axis(shared, along, lengths[index])
        if name not in t.traced.live:
            t.fit_table(node, index, wanted, may_broadcast=False)
        elif t.axes(name) != wanted:
            raise CannotResize("it joins tensors that fit together only as exported")
    return _with_axis(shared, along, concatenate(lengths))


def split(t: Tracker, node: NodeProto) -> list[Axes]:
    axes = t.axes(node.input[0])
    along = t.option(node, "axis", default=0) % len(axes)
    lengths = [t.traced.shape(name)[along] for name in node.output]
    if not varies(axes[along]):
        return [_with_axis(axes, along, constant_axis(length)) for length in lengths]
    results, start = [], 0
    for name, length in zip(node.output, lengths, strict=True):
        piece, bounds = _levels_between(t, axes[along], start, start + length)
        t.editor.replace(name, t.editor.tensor(node.input[0]).slice(*bounds, along))
        results.append(_with_axis(axes, along, piece))
        start += length
    return results


def follow_slice(t: Tracker, node: NodeProto) -> Axes:
    axes = list(t.axes(node.input[0]))
    starts, stops = t.option(node, "starts", 1), t.option(node, "ends", 2)
    places = t.option(node, "axes", 3, range(len(starts)))
    steps = t.option(node, "steps", 4, [1] * len(starts))
    for index, (place, step) in enumerate(zip(places, steps, strict=True)):
        axis, length = axes[place], t.shape(node)[place]
        start, stop, _ = slice(starts[index], stops[index], step).indices(measure(axis))
        left_out = measure(axis) - stop
        if not varies(axis):
            axes[place] = constant_axis(length)
        elif (start, left_out, step) == (0, 0, 1):
            starts[index], stops[index] = 0, END
        elif isinstance(axis[0], MapSide) and len(axis) == 1 and step > 0 and max(start, left_out) <= _EDGE:
            starts[index], stops[index] = start, -left_out or END
            axes[place] = (apply_stride(axis[0], step, step - 1 - start - left_out, length),)
        elif step == 1:
            axes[place], (starts[index], stops[index]) = _levels_between(t, axis, start, stop)
        else:
            raise CannotResize(_CUT)
    if any(varies(t.axes(node.input[0])[place]) for place in places):
        t.editor.set_input(node, 1, t.editor.g.vector(*starts))
        t.editor.set_input(node, 2, t.editor.g.vector(*stops))
    return tuple(axes)


def _levels_between(t: Tracker, axis: Axis, start: int, stop: int) -> tuple[Axis, tuple[Dim, Dim]]:
    """The whole parts of a concatenated axis that lie between two places, and those places for any input."""
    parts = parts_of(axis)
    edges = [0, *accumulate(map(measure, parts))]
    if start not in edges or stop not in edges or start >= stop:
        raise CannotResize(_CUT)
    first, last = edges.index(start), edges.index(stop)
    bounds = sum(map(t.lengths.of, parts[:first])), sum(map(t.lengths.of, parts[:last]))
    return concatenate(list(parts[first:last])), bounds


def gather(t: Tracker, node: NodeProto) -> Axes:
    axes = t.axes(node.input[0])
    along = t.option(node, "axis", default=0) % len(axes)
    if varies(axes[along]) and node.input[1] not in t.traced.live:
        raise CannotResize(_CUT)
    return (*axes[:along], *t.axes(node.input[1]), *axes[along + 1 :])


def gather_elements(t: Tracker, node: NodeProto) -> Axes:
    if node.input[1] not in t.traced.live:
        raise CannotResize(_CUT)
    return t.axes(node.input[1])


def repeat(t: Tracker, node: NodeProto) -> Axes:
    """Expand and Tile."""
    shape, axes = t.shape(node), t.axes(node.input[0])
    axes = ((),) * (len(shape) - len(axes)) + axes
    counts = np.floor_divide(shape, list(map(measure, axes)))
    if any(varies(axis) and count > 1 for axis, count in zip(axes, counts, strict=True)):
        raise CannotResize("it repeats a whole map")
    t.editor.set_input(node, 1, counts)
    return tuple(axis if varies(axis) else constant_axis(length) for axis, length in zip(axes, shape, strict=True))


def _with_axis(axes: Axes, place: int, axis: Axis) -> Axes:
    return (*axes[:place], axis, *axes[place + 1 :])
