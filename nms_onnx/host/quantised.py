"""Fused int8 operators (the QOperator format), restated as the float operators that they stand for."""

from collections.abc import Callable

from onnx import NodeProto, helper

from nms_onnx.ir.topology import attributes

QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
Operand = tuple[str, str, str]  # integer tensor, scale, zero point

_OPERAND_COUNTS = {"QLinearSigmoid": 1, "QLinearSoftmax": 1, "QLinearAdd": 2, "QLinearMul": 2, "QLinearConv": 2}


def is_fused(node: NodeProto) -> bool:
    """A convolution counts only without a bias, as box bins' sum is."""
    return node.op_type == "QLinearConcat" or (node.op_type in _OPERAND_COUNTS and len(node.input) <= 8)


def operands(node: NodeProto) -> list[Operand]:
    names = node.input[2:] if node.op_type == "QLinearConcat" else node.input[: 3 * _OPERAND_COUNTS[node.op_type]]
    return list(zip(names[::3], names[1::3], names[2::3], strict=False))


def unfused(node: NodeProto, as_float: Callable[[Operand], str], output: str) -> NodeProto:
    """The float operator, on the float tensors that `as_float` gives for the node's operands."""
    options = {key: value for key, value in attributes(node).items() if key != "opset"}
    return helper.make_node(
        node.op_type.removeprefix("QLinear"), list(map(as_float, operands(node))), [output], **options
    )


def dequantiser(operand: Operand) -> NodeProto:
    return helper.make_node("DequantizeLinear", operand, [f"{operand[0]} (float)"])
