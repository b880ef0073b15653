"""Following the operators that change the sides of a map."""

import numpy as np
from onnx import NodeProto

from nms_onnx.passes.dynamic_shapes.cell_counts import refuse_adaptive_pooling
from nms_onnx.passes.dynamic_shapes.factors import (
    Axes,
    Axis,
    CannotResize,
    MapSide,
    as_side,
    constant_axis,
    follows_size,
    measure,
    scale_side,
    varies,
)
from nms_onnx.passes.dynamic_shapes.tracker import Tracker

LARGEST_STRIDE = 128  # that a size must be a multiple of. The coarser maps that end an SSD just round up.


def follow_window(t: Tracker, node: NodeProto) -> Axes:
    """Convolutions and pooling."""
    images, channels, *sides = t.axes(node.input[0])
    if varies(channels):
        raise CannotResize("it has weights for each cell of the exported size")
    kernel = t.option(node, "kernel_shape") or t.traced.shape(node.input[3 if node.op_type == "QLinearConv" else 1])[2:]
    count, padding = len(sides), t.option(node, "auto_pad", default=b"NOTSET")
    strides, dilations = (t.option(node, key, default=[1] * count) for key in ("strides", "dilations"))
    pads = t.option(node, "pads", default=[0] * 2 * count)
    result = [images, constant_axis(t.shape(node)[1])]
    for place, (axis, length) in enumerate(zip(sides, t.shape(node)[2:], strict=True)):
        stride, reach = strides[place], (kernel[place] - 1) * dilations[place] + 1
        padded = reach - 1 if padding.startswith(b"SAME") else pads[place] + pads[place + count]
        if not varies(axis):
            result.append(constant_axis(length))
        elif stride == 1 and length == measure(axis):
            result.append(axis)
        elif node.op_type == "ConvTranspose":
            result.append((scale_side(as_side(axis), stride, length - stride * measure(axis)),))
        elif length == 1 and not padded and (reach > 3 or node.op_type == "AveragePool"):
            raise CannotResize("it pools or convolves with a window as large as a whole map of the exported size")
        else:
            rounding = stride - 1 if t.option(node, "ceil_mode") else 0
            result.append((apply_stride(as_side(axis), stride, padded - reach + rounding + stride, length),))
    if node.op_type.endswith("Pool") and any(map(follows_size, sides)):
        refuse_adaptive_pooling(t, node)
    return tuple(result)


def apply_stride(side: MapSide, step: int, added: int, measured: int) -> MapSide:
    """(`side` + `added`) // `step`."""
    if step > 2 and (side.stride * step > LARGEST_STRIDE or step.bit_count() > 1):
        raise CannotResize("it pools its maps to a set number of cells, with windows chosen for the exported size")
    return MapSide(side.direction, side.stride * step, (side.extra + added) // step, measured)


def follow_pad(t: Tracker, node: NodeProto) -> Axes:
    pairs = zip(t.axes(node.input[0]), t.shape(node), strict=True)
    return tuple(_with_length(axis, length) for axis, length in pairs)


def _with_length(axis: Axis, length: int) -> Axis:
    if length == measure(axis):
        return axis
    return (scale_side(as_side(axis), 1, length - measure(axis)),) if varies(axis) else constant_axis(length)


def follow_block_move(t: Tracker, node: NodeProto) -> Axes:
    """DepthToSpace and SpaceToDepth."""
    images, _, *sides = t.axes(node.input[0])
    _, channels, *lengths = t.shape(node)
    return (images, constant_axis(channels), *map(_in_proportion, sides, lengths))


def follow_grid_sample(t: Tracker, node: NodeProto) -> Axes:
    """GridSample, whose places are fractions of the map."""
    return (*t.axes(node.input[0])[:2], *t.axes(node.input[1])[1:-1])


def resize(t: Tracker, node: NodeProto) -> Axes:
    before, after = t.axes(node.input[0]), t.shape(node)
    if t.option(node, "axes") is not None:
        raise CannotResize("it resizes along named axes, which cannot be followed")
    if not any(node.input[3:]):
        return tuple(map(_in_proportion, before, after))

    if any(follows_size(axis) and as_side(axis).stride == 1 for axis in before):
        raise CannotResize("it resizes its input to a set size itself")
    axes = tuple(_resize_axis(t, before, place, length) for place, length in enumerate(after))
    scales = np.divide(after, t.traced.shape(node.input[0]))
    doubles_or_halves = not (np.log2(scales) % 1).any()
    if doubles_or_halves and tuple(map(_in_proportion, before, after)) == axes:  # then no shape need be computed
        del node.input[3:]
        t.editor.set_input(node, 2, scales.astype(np.float32))
    else:
        t.editor.set_input(node, 3, t.editor.g.vector(*map(t.lengths.of, axes)))
    return axes


def _resize_axis(t: Tracker, before: Axes, place: int, length: int) -> Axis:
    """A length that is written out stands for the side of the earlier map that it matches."""
    axis = before[place]
    if length == measure(axis):
        return axis
    if varies(axis):
        direction: str | None = as_side(axis).direction
    else:  # a pooled map, [B,C,1,1], is spread over a whole one again
        direction = {2: "h", 3: "w"}.get(place) if len(before) == 4 else None
    matching = [side for side in t.sides() if (side.direction, side.measured) == (direction, length)]
    return (matching[-1],) if matching else _in_proportion(axis, length)


def _in_proportion(axis: Axis, length: int) -> Axis:
    if length == measure(axis):
        return axis
    if not varies(axis):
        return constant_axis(length)
    side = as_side(axis)
    if length % side.measured == 0:
        return (scale_side(side, length // side.measured),)
    if side.measured % length == 0:
        return (apply_stride(side, side.measured // length, 0, length),)
    raise CannotResize("it resizes a map by a ratio that is no whole number")
