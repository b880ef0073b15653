"""Static int8, in the QDQ or the QOperator format, back in float.

Before: DequantizeLinear(QuantizeLinear(x)), DequantizeLinear(weights), or QLinearConv and its kin
After:  x, float weights, and Conv and its kin

A quantiser drops a Relu or Clip where the range of the integers does its work. There a Clip comes back.
"""

import numpy as np
from onnx import NodeProto, TensorProto

from nms_onnx.host.probe import Probe
from nms_onnx.host.quantised import (
    MOVERS,
    OPERAND_COUNTS,
    Operand,
    constant,
    float_form,
    moved_alike,
    operand_of,
    operands,
    real_values,
    result_of,
    rounding_of,
    stored_values,
)
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.topology import attributes

_BOUNDED = ("Sigmoid", "HardSigmoid", "Softmax", "Relu", "Clip")  # no quantiser finds a Relu to drop after these


def unround_static(editor: Editor, probe: Probe) -> bool:
    """Returns whether anything changed."""
    twins = _Twins(editor, probe)
    changed = False
    for node in probe.host.proto.graph.node:
        if node.op_type == "DequantizeLinear":
            value = twins.known(operand_of(node), attributes(node).get("axis", 1))
            if value is not None:
                editor.replace(node.output[0], value)
                changed = True
        else:
            twins.follow(node)
    return changed


class _Twins:
    """For each integer tensor, the float one that it stands for."""

    def __init__(self, editor: Editor, probe: Probe) -> None:
        self._editor, self._probe = editor, probe
        self._floats: dict[str, Tensor] = {}

    def known(self, operand: Operand, axis: int) -> Tensor | np.ndarray | None:
        """None for an integer input, and for weights in a form that is not read here."""
        if operand[0] in self._floats:
            return self._floats[operand[0]]
        return stored_values(self._probe, operand, axis)

    def follow(self, node: NodeProto) -> None:
        """Give the node's integer outputs their twins."""
        first = node.input[0] if node.input else ""
        if node.op_type == "QuantizeLinear":
            source = self._probe.made_by.get(first)
            values = self._editor.tensor(first)
            if first in self._probe.live:
                values = self._clipped(values, node, "Identity" if source is None else source.op_type)
            self._floats[node.output[0]] = values
        elif node.op_type in (*OPERAND_COUNTS, "QLinearConcat") and not attributes(node).get("channels_last"):
            self._floats[node.output[0]] = self._unfused(node)
        elif node.op_type == "Concat" and all(name in self._floats for name in node.input):
            self._floats[node.output[0]] = self._editor.like(node, *(self._floats[name] for name in node.input))
        elif node.op_type in MOVERS and first in self._floats:
            self._floats.update(zip(node.output, moved_alike(node, self._floats[first]), strict=True))
        elif node.op_type == "Shape" and first in self._floats:
            self._editor.replace(node.output[0], self._editor.like(node, self._floats[first]))

    def _unfused(self, node: NodeProto) -> Tensor:
        g, (op_type, options) = self._editor.g, float_form(node)
        inputs = []
        for operand in operands(node):
            value = self.known(operand, 0 if op_type == "Conv" else -1)
            inputs.append(g.op("DequantizeLinear", *map(g.tensor, operand)) if value is None else value)
        if op_type == "Conv" and any(node.input[8:]):
            bias, input_step, weight_step = (np.asarray(constant(self._probe, node.input[i])) for i in (8, 1, 4))
            inputs.append(real_values(bias, input_step * weight_step, None, 0))
        result = g.op(op_type, *inputs, **options)
        self._editor.replace(f"{node.output[0]} (float)", result)  # the name by which the check finds it
        return self._clipped(result, node, op_type)

    def _clipped(self, values: Tensor, node: NodeProto, made_by: str) -> Tensor:
        """`values` within the range of the node's integers, if that range may stand for an activation."""
        rounding = rounding_of(self._probe, result_of(node))
        if rounding is None or made_by in (*_BOUNDED, *MOVERS, "DequantizeLinear"):
            return values
        ends = np.array([rounding.lowest, rounding.highest]) * rounding.step
        whole_numbers = (np.abs(ends - ends.round()) <= rounding.step * 0.501).all() and ends[0].round() == -1
        if ends[0] != 0 and not whole_numbers:
            return values
        halves = self._probe.types.get(values.name) == TensorProto.FLOAT16
        return values.apply("Clip", *ends.astype(np.float16 if halves else np.float32))
