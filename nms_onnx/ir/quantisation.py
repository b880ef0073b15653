"""Reading the int8 forms that quantisers write, as the float operators and values that they stand for."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import MOVERS
from nms_onnx.ir.topology import attributes
from nms_onnx.ir.tracing import TracedModel

Operand = tuple[str, str, str]  # integer tensor, scale, zero point

# Fused operators (the QOperator format). After its operands, each has its result's scale and zero point.
_OPERAND_COUNTS = {
    **dict.fromkeys(("QLinearSigmoid", "QLinearSoftmax", "QLinearLeakyRelu"), 1),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 1),
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearConv", "QLinearMatMul"), 2),
}
PER_CHANNEL_OPSET = 13
_LARGEST_WEIGHT = 127
_OWN_ATTRIBUTES = ("opset", "channels_last")  # which the float operators lack
_BOUNDED = ("Sigmoid", "HardSigmoid", "Softmax", "Relu", "Clip")  # no quantiser finds a Relu to drop after these


def holds_int8_weights(model: ModelProto) -> bool:
    bytes_wide = (TensorProto.INT8, TensorProto.UINT8)
    return any(tensor.data_type in bytes_wide and len(tensor.dims) > 1 for tensor in topology.all_tensors(model))


def has_integer_layers(model: LoadedModel) -> bool:
    """Return whether a runtime may compute some layers in integers, as opposed to only storing weights so."""
    integer_operators = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv")
    return holds_int8_weights(model.proto) and any(x.op_type in integer_operators for x in model.made_by.values())


def operands(node: NodeProto) -> list[Operand]:
    names = node.input[2:] if node.op_type == "QLinearConcat" else node.input[: 3 * _OPERAND_COUNTS[node.op_type]]
    return list(zip(names[::3], names[1::3], names[2::3], strict=False))


def operand_of(node: NodeProto) -> Operand:
    """What a DequantizeLinear reads."""
    name, scale, zero, *_ = [*node.input, ""]
    return name, scale, zero


def result_of(node: NodeProto) -> Operand:
    """What a fused operator or a QuantizeLinear writes."""
    first = {"QLinearConcat": 0, "QuantizeLinear": 1}.get(node.op_type, 3 * _OPERAND_COUNTS.get(node.op_type, 0))
    scale, zero, *_ = [*node.input[first:], ""]
    return node.output[0], scale, zero


def real_values(integers: np.ndarray, scale: np.ndarray, zero: np.ndarray | None, axis: int) -> np.ndarray:
    """DequantizeLinear in NumPy. `scale` and `zero` are single values, or vectors along `axis`."""

    def along_axis(values: np.ndarray) -> np.ndarray:
        if values.size == 1:
            return values.reshape(())
        return values.reshape(-1, *[1] * (integers.ndim - 1 - axis % integers.ndim))

    steps = integers.astype(np.float32)
    if zero is not None:
        steps = steps - along_axis(zero).astype(np.float32)
    return np.asarray(steps * along_axis(scale), scale.dtype)


def read_weights(model: LoadedModel, operand: Operand, axis: int) -> np.ndarray | None:
    """The float values of integer weights. None if they are not constants, or are quantised in blocks."""
    integers, scale, zero = map(model.constant, operand)
    if integers is None or scale is None or scale.ndim > 1 or (operand[2] and zero is None):
        return None
    return real_values(integers, scale, zero, axis)


def real_constant(traced: TracedModel, name: str) -> np.ndarray | None:
    """As `TracedModel.constant`, and also weights that are stored as integers."""
    node = dequantiser_of(traced, name)
    if node is None:
        return traced.constant(name)
    return read_weights(traced, operand_of(node), attributes(node).get("axis", 1))


def dequantiser_of(traced: TracedModel, name: str) -> NodeProto | None:
    node = traced.made_by.get(name)
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def weight_scales(weights: np.ndarray, in_pairs: bool) -> np.ndarray:
    """A scale for each output channel of `weights` [outputs,inputs,...] with which no x86 kernel saturates.

    Without VNNI, the products of two neighbouring input channels are added in 16 bits. With activations up to 255
    that is safe where the two weights add up to 128 at most, which takes less range than halving every weight.
    Depthwise kernels widen first, and so do not work `in_pairs`.
    """
    cells = np.moveaxis(weights, 1, -1).reshape(len(weights), -1, weights.shape[1])  # as the kernels read them
    largest = np.abs(cells).max(axis=(1, 2))
    if in_pairs:
        # With an odd number of channels, ONNX Runtime's pairs run on into the next cell, and OpenVINO's do not.
        for rows in (cells.reshape(len(weights), 1, -1), cells):
            pairs = np.add.reduceat(rows, np.arange(0, rows.shape[2], 2), axis=2)
            largest = np.maximum(largest, np.abs(pairs).max(axis=(1, 2)))
    return np.where(largest > 1e-20, largest / _LARGEST_WEIGHT, 1e-6).astype(np.float32)


def is_depthwise(conv: NodeProto, weights: np.ndarray) -> bool:
    groups = attributes(conv).get("group", 1)
    return groups > 1 and weights.shape[:2] == (groups, 1)


class Rounding(NamedTuple):
    """Values become whole multiples of `step`, from `lowest` to `highest` times it. The integer `zero` stands for 0."""

    step: float
    zero: int
    lowest: int
    highest: int


def rounding_of(traced: TracedModel, operand: Operand) -> Rounding | None:
    """None unless the whole tensor has one constant scale."""
    name, scale, zero = operand
    step = traced.constant(scale)
    kind = np.int8 if traced.types.get(name) == TensorProto.INT8 else np.uint8
    offset = traced.constant(zero) if zero else np.zeros((), kind)
    if step is None or offset is None or step.size > 1 or offset.dtype.kind not in "iu":
        return None
    limits = np.iinfo(offset.dtype)
    return Rounding(step.item(), offset.item(), limits.min - offset.item(), limits.max - offset.item())


class FloatTwins:
    """Removes the rounding from `nodes`, which must be in order. This is the one way to see through quantisation.

    Each integer tensor that they make gets a float twin in `floats`, and each DequantizeLinear among them is replaced
    by the twin of what it reads. `floats` may start with twins for tensors that they only read.

    A quantiser drops a Relu or Clip where the range of the integers does its work. With `keeps_clipping`, which needs
    a traced model, a Clip comes back there.
    """

    def __init__(
        self,
        editor: Editor,
        model: LoadedModel,
        nodes: Iterable[NodeProto],
        floats: Mapping[str, Tensor] = {},
        keeps_clipping: bool = False,
    ) -> None:
        self._editor, self._model, self._keeps_clipping = editor, model, keeps_clipping
        self.floats, self.replaced = dict(floats), 0
        for node in nodes:
            self._follow(node)

    def _known(self, operand: Operand, axis: int) -> Tensor | np.ndarray | None:
        """None for integers from outside `nodes`, and for weights in a form that is not read here."""
        return self.floats[operand[0]] if operand[0] in self.floats else read_weights(self._model, operand, axis)

    def _follow(self, node: NodeProto) -> None:
        editor, floats, first = self._editor, self.floats, node.input[0] if node.input else ""
        if node.op_type == "DequantizeLinear":
            value = self._known(operand_of(node), attributes(node).get("axis", 1))
            if value is not None:
                editor.replace(node.output[0], value)
                self.replaced += 1
        elif node.op_type == "DynamicQuantizeLinear":
            floats[node.output[0]] = editor.tensor(first)
        elif node.op_type == "QuantizeLinear":
            source = self._model.made_by.get(first)
            floats[node.output[0]] = self._clip(editor.tensor(first), node, source.op_type if source else "Identity")
        elif node.op_type in (*_OPERAND_COUNTS, "QLinearConcat") and not attributes(node).get("channels_last"):
            floats[node.output[0]] = self._unfuse(node)
        elif node.op_type == "Concat" and all(name in floats for name in node.input):
            floats[node.output[0]] = editor.like(node, *(floats[name] for name in node.input))
        elif node.op_type in MOVERS and first in floats:
            others = [editor.tensor(name) for name in node.input[1:]]
            moved = editor.g.op_outputs(node.op_type, len(node.output), floats[first], *others, **attributes(node))
            floats.update(zip(node.output, moved, strict=True))
        elif node.op_type == "Shape" and first in floats:
            editor.replace(node.output[0], editor.like(node, floats[first]))

    def _unfuse(self, node: NodeProto) -> Tensor:
        g, op_type, inputs = self._editor.g, node.op_type.removeprefix("QLinear"), []
        for operand in operands(node):
            value = self._known(operand, 0 if op_type == "Conv" else -1)
            inputs.append(g.op("DequantizeLinear", *map(g.tensor, operand)) if value is None else value)
        if op_type == "Conv" and any(node.input[8:]):
            bias, input_step, weight_step = (np.asarray(self._model.constant(node.input[i])) for i in (8, 1, 4))
            inputs.append(real_values(bias, input_step * weight_step, None, 0))
        result = g.op(op_type, *inputs, **{key: x for key, x in attributes(node).items() if key not in _OWN_ATTRIBUTES})
        self._editor.replace(f"{node.output[0]} (float)", result)  # the name by which a check can find it
        return self._clip(result, node, op_type)

    def _clip(self, values: Tensor, node: NodeProto, made_by: str) -> Tensor:
        """`values` within the range of the node's integers, if that range may stand for an activation."""
        model = self._model
        if not (self._keeps_clipping and isinstance(model, TracedModel) and node.output[0] in model.live):
            return values
        rounding = rounding_of(model, result_of(node))
        if rounding is None or made_by in (*_BOUNDED, *MOVERS, "DequantizeLinear"):
            return values
        ends = np.array([rounding.lowest, rounding.highest]) * rounding.step
        whole_numbers = (np.abs(ends - ends.round()) <= rounding.step * 0.501).all() and ends[0].round() == -1
        if ends[0] != 0 and not whole_numbers:
            return values
        halves = model.types.get(values.name) == TensorProto.FLOAT16
        return values.apply("Clip", *ends.astype(np.float16 if halves else np.float32))
