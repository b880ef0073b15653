"""Operators that work on each value alone.

Before: Gather(cells) <- f(x, y)
After:  f(Gather(cells) <- x, Gather(cells) <- y), where y may be a constant for each column or each cell
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto, TensorProto

from nms_onnx.emit.pushdown.cells import Cells
from nms_onnx.emit.pushdown.steps import Emit, Step, Steps
from nms_onnx.emit.pushdown.views import NoRule, View, tags_of
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.quantisation import real_constant
from nms_onnx.ir.topology import attributes

if TYPE_CHECKING:
    from nms_onnx.emit.pushdown.lowering import Lowering

UNARY = (
    *("Abs", "Atan", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Log", "Mish", "Neg", "Reciprocal", "Relu", "Selu", "Sigmoid", "Sin", "Softplus", "Softsign", "Sqrt", "Swish"),
    "Tanh",
)
BROADCASTING = ("Add", "Div", "Max", "Min", "Mul", "PRelu", "Pow", "Sub", "Sum")


def _add(steps: Steps, node: NodeProto, like: View, inputs: list[np.ndarray], emit: Emit) -> Step:
    return steps.add(node.output[0], like.with_columns(np.arange(like.columns.size)), inputs, emit)


def add_unary(steps: Steps, node: NodeProto, view: View, apply: Callable[[Tensor], Tensor], rises: bool) -> Step:
    """The step for a function of each value of `view`. If it `rises`, the largest input gives the largest result."""
    columns = view.columns.ravel()

    def emit(lowering: "Lowering", wanted: np.ndarray, cells: Cells | None) -> Tensor:
        return apply(lowering.rows(columns[wanted], cells))

    def largest(lowering: "Lowering", wanted: np.ndarray) -> Tensor | None:
        return apply(lowering.largest(columns[wanted][None])) if rises and len(wanted) > 1 else None

    step = _add(steps, node, view, [columns], emit)
    step.largest = largest
    return step


def unary(steps: Steps, node: NodeProto) -> list[View]:
    view = steps.view(node.input[0])
    bounds = [steps.constant(node, index) for index in range(1, len(node.input))]
    limits = [None if bound is None else bound.astype(np.float32) for bound in bounds]

    def apply(values: Tensor) -> Tensor:
        return values.apply(node.op_type, *limits, **attributes(node))

    return [add_unary(steps, node, view, apply, rises=node.op_type == "Sigmoid").view]


def broadcast(steps: Steps, node: NodeProto) -> list[View]:
    shape = steps.shape(node.output[0])
    like = next((steps.views[x] for x in node.input if x in steps.views and steps.shape(x) == shape), None)
    if like is None:
        raise NoRule("the cells of its inputs are not known")
    if steps.traced.types.get(node.output[0]) not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise NoRule("it is not in floating point")
    operands = [_operand(steps, name, like) for name in node.input]

    def emit(lowering: "Lowering", wanted: np.ndarray, cells: Cells | None) -> Tensor:
        parts = [operand[wanted] for operand in operands]
        widest = next(part for part, name in zip(parts, node.input, strict=True) if steps.views.get(name) is like)
        # A value that is the same for every column is fetched once, and broadcast.
        parts = [part[:1] if part is not widest and (part == part[0]).all() else part for part in parts]
        inputs = [part if part.dtype == np.float32 else lowering.rows(part, cells) for part in parts]
        return lowering.g.op(node.op_type, *inputs) if len(inputs) > 1 else inputs[0]

    before = steps.find_step(node.input[0])
    step = _add(steps, node, like, [each for each in operands if each.dtype != np.float32], emit)
    if node.op_type == "Add" and before and before.kernel and before.kernel.int8:  # an integer product's bias
        step.fused_with = before
    return [step.view]


def _operand(steps: Steps, name: str, like: View) -> np.ndarray:
    """For each of `like`'s columns: the operand's column number, or its float32 value if that is one constant."""
    view = steps.views.get(name)
    if view is not None and view.grid == like.grid and sorted(view.tags) == sorted(like.tags):
        return view.broadcast_to(like.axes)
    shape = steps.shape(name)
    axes = [
        () if set(length) == {1} else axis
        for length, axis in zip(shape, like.axes[len(like.axes) - len(shape) :], strict=True)
    ]
    if any(tuple(like.length(axis)) != length for axis, length in zip(axes, shape, strict=True)):
        raise NoRule("an input broadcasts differently at different sizes")
    tags = {factor for axis in axes for factor in axis if isinstance(factor, str)}
    if tags - {"b"} not in (set(), set(tags_of(like.grid)) - {"b"}):
        raise NoRule("an input varies along only one side of the map")
    value = None if tags else real_constant(steps.traced, name)
    if value is not None:
        return View.make(like.grid, axes, value.astype(np.float32)).broadcast_to(like.axes)
    return steps.read_as(name, like.grid, axes).broadcast_to(like.axes)


def batch_normalization(steps: Steps, node: NodeProto) -> list[View]:
    view = steps.view(node.input[0])
    if len(node.output) > 1:
        raise NoRule("it is in training mode")
    scale, bias, mean, variance = (np.asarray(steps.constant(node, index), np.float64) for index in range(1, 5))
    gain = scale / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
    channel = view.with_axis(1, np.broadcast_to(np.arange(len(gain)), view.along(1).shape)).columns.ravel()
    gains, shifts = gain[channel].astype(np.float32), (bias - mean * gain)[channel].astype(np.float32)
    columns = view.columns.ravel()

    def emit(lowering: "Lowering", wanted: np.ndarray, cells: Cells | None) -> Tensor:
        return lowering.rows(columns[wanted], cells) * gains[wanted] + shifts[wanted]

    return [_add(steps, node, view, [columns], emit).view]
