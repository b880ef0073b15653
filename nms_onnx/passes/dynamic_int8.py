"""Dynamic int8, as ONNX Runtime's `quantize_dynamic` writes it, back in float.

Before: Cast(ConvInteger(DynamicQuantizeLinear(x), weights)) * (x's scale * the weights' scale) + bias
After:  Conv(x, weights * their scale, bias), and likewise for MatMulInteger
"""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from nms_onnx.host.probe import Probe
from nms_onnx.host.quantised import MOVERS, moved_alike, operand_of, real_values
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.topology import attributes

_FLOAT_OPERATORS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def unround_dynamic(editor: Editor, probe: Probe) -> int:
    """Returns how many layers it changed."""
    additions = {name: node for node in probe.host.proto.graph.node if node.op_type == "Add" for name in node.input}
    count = 0
    for node in probe.host.proto.graph.node:
        if node.op_type == "DequantizeLinear":
            name, scale, zero = operand_of(node)
            value = _unrounded(editor, probe, name, [scale], zero)
            if value is not None:
                editor.replace(node.output[0], value)
        found = _scaled_product(probe, node)
        if found is None:
            continue
        product, scales = found
        inputs = [_operand(editor, probe, product, index, scales) for index in (0, 1)]
        if any(each is None for each in inputs):
            continue
        op_type, options, result = _FLOAT_OPERATORS[product.op_type], attributes(product), node.output[0]
        editor.replace(result, editor.g.op(op_type, *inputs, **options))
        if op_type == "Conv" and result in additions:
            bias = _bias(probe, additions[result], result)
            if bias is not None:
                editor.replace(additions[result].output[0], editor.g.op(op_type, *inputs, bias, **options))
        count += 1
    return count


def _made_by(probe: Probe, name: str, *op_types: str) -> NodeProto | None:
    node = probe.made_by.get(name)
    return node if node is not None and node.op_type in op_types else None


def _scaled_product(probe: Probe, node: NodeProto) -> tuple[NodeProto, list[str]] | None:
    """If `node` turns an integer product into floats: that product, and its operands' two scales."""
    if node.op_type != "Mul":
        return None
    for values, factor in (node.input, node.input[::-1]):
        cast, scales = _made_by(probe, values, "Cast"), _made_by(probe, factor, "Mul")
        if cast is not None and scales is not None:
            product = _made_by(probe, cast.input[0], *_FLOAT_OPERATORS)
            return None if product is None else (product, list(scales.input))
    return None


def _operand(
    editor: Editor, probe: Probe, product: NodeProto, index: int, scales: list[str]
) -> Tensor | np.ndarray | None:
    """The float tensor or weights behind one of the product's two inputs, or None if they are in an unknown form."""
    name = product.input[index]
    zero = product.input[index + 2] if index + 2 < len(product.input) else ""
    if name in probe.live:
        return _unrounded(editor, probe, name, scales, zero)
    integers, offset = probe.constant(name), probe.constant(zero)
    constants = [value for value in map(probe.constant, scales) if value is not None]
    if integers is None or len(constants) != 1 or (zero and offset is None):
        return None
    # A scale for each channel of the result: a convolution's first axis, a left matrix's rows or a right one's columns.
    axis = 0 if product.op_type == "ConvInteger" else index - 2
    if constants[0].size not in (1, integers.shape[axis]):
        return None
    return real_values(integers, constants[0], offset, axis)


def _unrounded(editor: Editor, probe: Probe, name: str, scales: Sequence[str], zero: str) -> Tensor | None:
    """The floats behind integers that a DynamicQuantizeLinear made, with one of `scales`, and others may have moved."""
    node = _made_by(probe, name, "DynamicQuantizeLinear", *MOVERS)
    if node is None:
        return None
    if node.op_type == "DynamicQuantizeLinear":
        _, own_scale, own_zero = node.output
        return editor.tensor(node.input[0]) if own_scale in scales and own_zero == zero else None
    source = _unrounded(editor, probe, node.input[0], scales, zero)
    return None if source is None else moved_alike(node, source)[list(node.output).index(name)]


def _bias(probe: Probe, addition: NodeProto, result: str) -> np.ndarray | None:
    """What `addition` adds to the convolution's `result`, if that is one constant for each channel."""
    value = probe.constant(addition.input[1] if addition.input[0] == result else addition.input[0])
    shape = probe.shape(result)
    by_channel = (shape[1], *[1] * (len(shape) - 2))
    return value.ravel() if value is not None and value.shape in (by_channel, (1, *by_channel)) else None
