"""Reading the int8 forms that quantisers write, as the float operators and values that they stand for."""

from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.topology import attributes

QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
Operand = tuple[str, str, str]  # integer tensor, scale, zero point

# Fused operators (the QOperator format). After its operands, each has its result's scale and zero point.
OPERAND_COUNTS = {
    **dict.fromkeys(("QLinearSigmoid", "QLinearSoftmax", "QLinearLeakyRelu"), 1),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 1),
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearConv", "QLinearMatMul"), 2),
}
# These work on integers and floats alike, on their first input.
MOVERS = (
    *("Reshape", "Transpose", "Split", "Slice", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Gather"),
    *("MaxPool", "Resize", "DepthToSpace", "SpaceToDepth"),
)
_OWN_ATTRIBUTES = ("opset", "channels_last")  # which the float operators lack


def holds_int8_weights(model: ModelProto) -> bool:
    bytes_wide = (TensorProto.INT8, TensorProto.UINT8)
    return any(tensor.data_type in bytes_wide and len(tensor.dims) > 1 for tensor in topology.all_tensors(model))


def is_fused(node: NodeProto) -> bool:
    """A convolution counts only without a bias, as box bins' sum is."""
    return node.op_type == "QLinearConcat" or (node.op_type in OPERAND_COUNTS and len(node.input) <= 8)


def operands(node: NodeProto) -> list[Operand]:
    names = node.input[2:] if node.op_type == "QLinearConcat" else node.input[: 3 * OPERAND_COUNTS[node.op_type]]
    return list(zip(names[::3], names[1::3], names[2::3], strict=False))


def operand_of(node: NodeProto) -> Operand:
    """What a DequantizeLinear reads."""
    name, scale, zero, *_ = [*node.input, ""]
    return name, scale, zero


def result_of(node: NodeProto) -> Operand:
    """What a fused operator or a QuantizeLinear writes."""
    first = {"QLinearConcat": 0, "QuantizeLinear": 1}.get(node.op_type, 3 * OPERAND_COUNTS.get(node.op_type, 0))
    scale, zero, *_ = [*node.input[first:], ""]
    return node.output[0], scale, zero


def float_form(node: NodeProto) -> tuple[str, dict[str, object]]:
    """The operator and attributes that a fused operator stands for."""
    options = {key: value for key, value in attributes(node).items() if key not in _OWN_ATTRIBUTES}
    return node.op_type.removeprefix("QLinear"), options


def moved_alike(node: NodeProto, values: Tensor) -> list[Tensor]:
    """What one of the MOVERS makes of `values` in the place of its first input."""
    others = map(values.g.tensor, node.input[1:])
    return values.g.op_outputs(node.op_type, len(node.output), values, *others, **attributes(node))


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


def constant(probe: Probe, name: str) -> np.ndarray | None:
    """As `Probe.constant`, and also a Constant node that only other constants read, as a weight's scale is."""
    node = probe.made_by.get(name)
    tensor = attributes(node).get("value") if node is not None and node.op_type == "Constant" else None
    return probe.constant(name) if tensor is None else numpy_helper.to_array(tensor)


def stored_values(probe: Probe, operand: Operand, axis: int) -> np.ndarray | None:
    """The float values of integer weights. None if they are not constants, or are quantised in blocks."""
    integers, scale, zero = (constant(probe, name) for name in operand)
    if integers is None or scale is None or scale.ndim > 1 or (operand[2] and zero is None):
        return None
    return real_values(integers, scale, zero, axis)


def real_constant(probe: Probe, name: str) -> np.ndarray | None:
    """As `Probe.constant`, and also weights that are stored as integers."""
    node = dequantiser_of(probe, name)
    if node is None:
        return probe.constant(name)
    return stored_values(probe, operand_of(node), attributes(node).get("axis", 1))


def dequantiser_of(probe: Probe, name: str) -> NodeProto | None:
    node = probe.made_by.get(name)
    return node if node is not None and node.op_type == "DequantizeLinear" else None


class Rounding(NamedTuple):
    """Values become whole multiples of `step`, from `lowest` to `highest` times it. The integer `zero` stands for 0."""

    step: float
    zero: int
    lowest: int
    highest: int


def rounding_of(probe: Probe, operand: Operand) -> Rounding | None:
    """None unless the whole tensor has one constant scale."""
    name, scale, zero = operand
    step = constant(probe, scale)
    kind = np.int8 if probe.types.get(name) == TensorProto.INT8 else np.uint8
    offset = constant(probe, zero) if zero else np.zeros((), kind)
    if step is None or offset is None or step.size > 1 or offset.dtype.kind not in "iu":
        return None
    limits = np.iinfo(offset.dtype)
    return Rounding(step.item(), offset.item(), limits.min - offset.item(), limits.max - offset.item())
