"""Operators that mix a cell's values along one axis: Softmax, reductions and products with a constant matrix.

Before: Gather(cells) <- f(x, axis)
After:  f(Gather(cells) <- x, as one row for each cell and group)
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto

from nms_onnx.emit.pushdown.cells import Cells
from nms_onnx.emit.pushdown.rules.rounding import as_quantised
from nms_onnx.emit.pushdown.steps import Kernel, Step, Steps
from nms_onnx.emit.pushdown.views import NoRule, View
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.quantisation import dequantiser_of
from nms_onnx.ir.topology import attributes, opset_of

if TYPE_CHECKING:
    from nms_onnx.emit.pushdown.lowering import Lowering


def along_axis(
    steps: Steps, node: NodeProto, view: View, axis: int, width: int, apply: Callable[[Tensor], Tensor]
) -> Step:
    """The step for a node that turns each run of values along `axis` into `width` values."""
    groups = view.along(axis)

    def emit(lowering: "Lowering", wanted: np.ndarray, cells: Cells | None) -> Tensor:
        used, place = np.unique(wanted // width, return_inverse=True)
        values = lowering.rows(groups[used].ravel(), cells)
        values = (
            apply(values)
            if len(used) == 1
            else apply(values.reshape(-1, groups.shape[1])).reshape(-1, len(used) * width)
        )
        return lowering.pick(values, place * width + wanted % width, len(used) * width)

    numbered = view.with_axis(axis, np.arange(len(groups) * width).reshape(-1, width))
    return steps.add(node.output[0], numbered.reshape(*steps.shape(node.output[0])), [groups.ravel()], emit)


def softmax(steps: Steps, node: NodeProto) -> list[View]:
    view, flattens = steps.view(node.input[0]), opset_of(steps.traced.proto) < 13
    axis = attributes(node).get("axis", 1 if flattens else -1) % len(view.axes)
    if flattens:
        view = view.reshape(*steps.shape(node.input[0])[:axis], -1)
    groups = view.along(axis)

    def largest(lowering: "Lowering", wanted: np.ndarray) -> Tensor | None:
        """A class is at most as likely as it would be against the background alone."""
        background = np.delete(groups, wanted, axis=1)
        if not background.size:
            return None
        if groups.size == 2:  # one product is far quicker than cutting two columns out of narrow rows
            signs = np.where(np.arange(2) == wanted[0], 1, -1).astype(np.float32)
            return (lowering.rows(groups[0], None) @ signs[:, None]).apply("Sigmoid")
        return (lowering.largest(groups[:, wanted]) - lowering.rows(background[0, :1], None)).apply("Sigmoid")

    apply = as_quantised(steps, node, lambda values: values.apply(node.op_type, axis=1))
    step = along_axis(steps, node, view, axis, groups.shape[1], apply)
    if node.op_type == "Softmax" and len(groups) == 1:
        step.largest = largest
    return [step.view]


def reduction(steps: Steps, node: NodeProto) -> list[View]:
    axes = np.asarray(attributes(node).get("axes", steps.constant(node, 1))).ravel()
    if len(axes) != 1 or axes[0] is None:
        raise NoRule("it reduces several axes")
    return [
        along_axis(steps, node, steps.view(node.input[0]), int(axes[0]), 1, lambda x: x.reduce(node.op_type, 1)).view
    ]


def matmul(steps: Steps, node: NodeProto) -> list[View]:
    view, matrix = steps.view(node.input[0]), steps.constant(node, 1)
    if matrix is None or matrix.ndim > 2 or matrix.dtype.kind != "f":
        raise NoRule("it is not a product with one float matrix")
    weights = matrix.reshape(len(matrix), -1).astype(np.float32)
    step = along_axis(steps, node, view, -1, weights.shape[1], lambda values: values @ weights)
    if dequantiser_of(steps.traced, node.input[1]) and step.view.columns.size == weights.shape[1]:
        step.kernel = Kernel(1, *weights.shape, groups=1, int8=True)  # it stands for a 1x1 convolution
    return [step.view]
