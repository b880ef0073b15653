"""A rule takes a node whose inputs have views, and returns the views of its outputs or raises NoRule."""

from collections.abc import Callable

from onnx import NodeProto

from nms_onnx.emit.pushdown.rules import convolution, grouped, joining, movement, pointwise, rounding
from nms_onnx.emit.pushdown.steps import Steps
from nms_onnx.emit.pushdown.views import View

RULES: dict[str, Callable[[Steps, NodeProto], list[View]]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), movement.reshape),
    "Cast": movement.cast,
    "Transpose": movement.transpose,
    "Slice": movement.slice_,
    "Split": movement.split,
    "Gather": movement.gather,
    "Concat": joining.concat,
    **dict.fromkeys(pointwise.UNARY, pointwise.unary),
    **dict.fromkeys(pointwise.BROADCASTING, pointwise.broadcast),
    "BatchNormalization": pointwise.batch_normalization,
    **dict.fromkeys(("Softmax", "LogSoftmax"), grouped.softmax),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"), grouped.reduction),
    "MatMul": grouped.matmul,
    "DequantizeLinear": rounding.dequantise,
    "Conv": convolution.convolution,
}
