"""Dynamic int8, as ONNX Runtime's `quantize_dynamic` writes it, back in float.

Before: Cast(ConvInteger(DynamicQuantizeLinear(x), weights)) * (x's scale * the weights' scale) + bias
After:  Conv(x, weights * their scale, bias), and likewise for MatMulInteger
"""

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.operators import MOVERS
from nms_onnx.ir.quantisation import FloatTwins, real_values
from nms_onnx.ir.topology import attributes
from nms_onnx.ir.tracing import TracedModel

_FLOAT_OPERATORS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def replace_dynamic_layers(editor: Editor, traced: TracedModel) -> int:
    """Put each dynamic int8 layer into float, and return how many there were."""
    read_by = topology.readers(traced.proto.graph.node)
    additions = {name: node for node in traced.proto.graph.node if node.op_type == "Add" for name in node.input}
    quantised = [name for name, node in traced.made_by.items() if node.op_type == "DynamicQuantizeLinear"]
    for name in quantised:  # which grows by the tensors that those integers are moved into
        quantised += [out for node in read_by[name] if node.op_type in MOVERS for out in node.output]
    nodes = [node for node in traced.proto.graph.node if not {node.output[0], *node.input[:1]}.isdisjoint(quantised)]
    floats, count = FloatTwins(editor, traced, nodes).floats, 0
    for node in traced.proto.graph.node:
        found = _scaled_product(traced, node)
        if found is None:
            continue
        product, scales = found
        inputs = [_operand(floats, traced, product, index, scales) for index in (0, 1)]
        if any(each is None for each in inputs):
            continue
        op_type, options, result = _FLOAT_OPERATORS[product.op_type], attributes(product), node.output[0]
        editor.replace(result, editor.g.op(op_type, *inputs, **options))
        if op_type == "Conv" and result in additions:
            bias = _bias(traced, additions[result], result)
            if bias is not None:
                editor.replace(additions[result].output[0], editor.g.op(op_type, *inputs, bias, **options))
        count += 1
    return count


def _made_by(traced: TracedModel, name: str, *op_types: str) -> NodeProto | None:
    node = traced.made_by.get(name)
    return node if node is not None and node.op_type in op_types else None


def _scaled_product(traced: TracedModel, node: NodeProto) -> tuple[NodeProto, list[str]] | None:
    """If `node` turns an integer product into floats: that product, and its operands' two scales."""
    if node.op_type != "Mul":
        return None
    for values, factor in (node.input, node.input[::-1]):
        cast, scales = _made_by(traced, values, "Cast"), _made_by(traced, factor, "Mul")
        if cast is not None and scales is not None:
            product = _made_by(traced, cast.input[0], *_FLOAT_OPERATORS)
            return None if product is None else (product, list(scales.input))
    return None


def _operand(
    floats: dict[str, Tensor], traced: TracedModel, product: NodeProto, index: int, scales: list[str]
) -> Tensor | np.ndarray | None:
    """The float tensor or weights behind one of the product's two inputs, or None if they are in an unknown form."""
    name = product.input[index]
    zero = product.input[index + 2] if index + 2 < len(product.input) else ""
    if name in traced.live:
        return floats.get(name)
    integers, offset = traced.constant(name), traced.constant(zero)
    constants = [value for value in map(traced.constant, scales) if value is not None]
    if integers is None or len(constants) != 1 or (zero and offset is None):
        return None
    # A scale for each channel of the result: a convolution's first axis, a left matrix's rows or a right one's columns.
    axis = 0 if product.op_type == "ConvInteger" else index - 2
    if constants[0].size not in (1, integers.shape[axis]):
        return None
    return real_values(integers, constants[0], offset, axis)


def _bias(traced: TracedModel, addition: NodeProto, result: str) -> np.ndarray | None:
    """What `addition` adds to the convolution's `result`, if that is one constant for each channel."""
    value = traced.constant(addition.input[1] if addition.input[0] == result else addition.input[0])
    shape = traced.shape(result)
    by_channel = (shape[1], *[1] * (len(shape) - 2))
    return value.ravel() if value is not None and value.shape in (by_channel, (1, *by_channel)) else None
