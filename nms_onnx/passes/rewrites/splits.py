"""Computing the parts of a convolution separately, where they are split apart straight away.

Before: 1x1 Conv, activation, Split along the channels
After:  1x1 Conv and activation for each part

The arithmetic is the same. But a Split copies the map, and makes ONNX Runtime leave its blocked layout and return.
"""

from onnx import NodeProto

from nms_onnx.ir.builder import Tensor
from nms_onnx.passes.rewrites.rewriter import Convolution, Rewriter, along_channels

_ACTIVATIONS = ("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Mish", "Clip", "Mul")
_CHANNEL_BLOCK = 8  # a part of any other width would be padded


def split_convolutions(r: Rewriter) -> int:
    count = 0
    for node in r.of_type("Conv"):
        steps = _activation_after(r, node)
        parts = _parts(r, (steps or [node])[-1].output[0])
        conv = r.convolution(node) if parts else None
        if conv is None or not conv.is_pointwise or any(len(part) % _CHANNEL_BLOCK for part in parts.values()):
            continue
        if sorted(channel for part in parts.values() for channel in part) == list(range(len(conv.weights))):
            for name, channels in parts.items():
                r.replace(name, _part(r, conv, steps, channels))
            count += 1
    return count


def _activation_after(r: Rewriter, conv: NodeProto) -> list[NodeProto]:
    """The nodes that compute from the convolution's result alone, value by value, if only the last is read further."""
    made, steps = [conv.output[0]], []
    for name in made:  # grows
        for node in r.readers(name):
            operands = node.input if node.op_type == "Mul" else node.input[:1]
            if node.op_type in _ACTIVATIONS and set(operands) <= set(made) and node.output[0] not in made:
                made.append(node.output[0])
                steps.append(node)
    is_closed = all(r.readers(name) and all(node in steps for node in r.readers(name)) for name in made[:-1])
    return steps if is_closed else []


def _parts(r: Rewriter, name: str) -> dict[str, range]:
    """The channels of each tensor that is cut from `name`. Empty unless that is all that happens to it."""
    parts = {}
    for node in r.readers(name):
        bounds = r.slice_bounds(node) if node.op_type == "Slice" else None
        if bounds is not None and list(bounds) == [1]:
            parts[node.output[0]] = bounds[1]
        elif node.op_type == "Split" and along_channels(node) and len(r.traced.shape(name)) == 4:
            start = 0
            for output in node.output:
                parts[output] = range(start, start + r.traced.shape(output)[1])
                start = parts[output].stop
        else:
            return {}
    return parts


def _part(r: Rewriter, conv: Convolution, steps: list[NodeProto], channels: range) -> Tensor:
    result = r.convolve(conv, r.tensor(conv.node.input[0]), conv.weights[channels], conv.bias[channels])
    copies = {conv.node.output[0]: result}
    for node in steps:
        result = r.like(node, *(copies.get(name, r.tensor(name)) for name in node.input))
        copies[node.output[0]] = result
    return result
