"""Operators that only move values.

Before: Gather(cells) <- Reshape, Transpose, Slice, Split or Gather <- x
After:  some columns of Gather(cells) <- x
"""

import numpy as np
from onnx import NodeProto, TensorProto

from nms_onnx.emit.pushdown.steps import Steps
from nms_onnx.emit.pushdown.views import NoRule, View
from nms_onnx.ir.topology import attributes


def reshape(steps: Steps, node: NodeProto) -> list[View]:
    view = steps.view(node.input[0]).reshape(*steps.shape(node.output[0]))
    if ("h",) in view.axes and any("w" in axis and len(axis) > 1 for axis in view.axes):
        raise NoRule("it makes a wider map")  # whose cells the next convolution starts afresh from
    return [view]


def cast(steps: Steps, node: NodeProto) -> list[View]:
    if attributes(node)["to"] not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise NoRule("it leaves floating point")
    return [steps.view(node.input[0])]  # rows are always float32


def transpose(steps: Steps, node: NodeProto) -> list[View]:
    view = steps.view(node.input[0])
    return [view.transpose(*attributes(node).get("perm", reversed(range(len(view.axes)))))]


def slice_(steps: Steps, node: NodeProto) -> list[View]:
    view = steps.view(node.input[0])
    starts, ends, axes, strides = (steps.constant(node, index) for index in range(1, 5))
    assert starts is not None and ends is not None
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        part = slice(int(starts[i]), int(ends[i]), 1 if strides is None else int(strides[i]))
        if steps.shape(node.input[0])[axis] != steps.shape(node.output[0])[axis] or part.step != 1:
            view = view.with_axis(axis, view.along(axis)[:, part])
    return [view]


def split(steps: Steps, node: NodeProto) -> list[View]:
    view, axis = steps.view(node.input[0]), attributes(node).get("axis", 0)
    ends = np.cumsum([steps.shape(name)[axis][0] for name in node.output])
    return [view.with_axis(axis, part) for part in np.split(view.along(axis), ends[:-1], axis=1)]


def gather(steps: Steps, node: NodeProto) -> list[View]:
    view, axis, index = steps.view(node.input[0]), attributes(node).get("axis", 0), steps.constant(node, 1)
    return [view.with_axis(axis, view.along(axis)[:, np.asarray(index).ravel()]).reshape(*steps.shape(node.output[0]))]
