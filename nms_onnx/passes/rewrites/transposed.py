"""Merging a doubling ConvTranspose into the 3x3 convolution straight after it, as in YOLO's mask prototypes.

Before: Conv3x3(ConvTranspose2x2(x)), at twice the size of x
After:  DepthToSpace(Conv2x2(x)), less a border of one cell

Three cells of the doubled map lie in two of the small one. So each result needs four products, and not ten.
"""

from itertools import product

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.passes.rewrites.rewriter import Convolution, Rewriter


def merge_transposed(m: Rewriter) -> int:
    count = 0
    for node in m.of_type("ConvTranspose"):
        conv, doubling = m.convolution(m.only_reader(node.output[0], "Conv")), _read_doubling(m, node)
        if conv is not None and doubling is not None and _keeps_size_with_3x3(conv):
            m.replace(conv.node.output[0], _merge(m, m.tensor(node.input[0]), *doubling, conv))
            count += 1
    return count


def _read_doubling(m: Rewriter, node: NodeProto) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights [inputs,outputs,2,2] and bias of a ConvTranspose that turns each cell into four of its own."""
    weights, options = m.stored(node.input[1]), topology.attributes(node)
    if weights is None or weights.shape[2:] != (2, 2) or weights.dtype != np.float32:
        return None
    plain = {"strides": [2, 2], "kernel_shape": [2, 2], "dilations": [1, 1], "group": 1, "auto_pad": b"NOTSET"}
    plain |= {"pads": [0] * 4, "output_padding": [0, 0]}
    if "strides" not in options or any(plain.get(key) != value for key, value in options.items()):
        return None
    bias = m.stored(node.input[2]) if any(node.input[2:]) else np.zeros(weights.shape[1], np.float32)
    return None if bias is None else (weights, bias)


def _keeps_size_with_3x3(conv: Convolution) -> bool:
    steps = [*conv.options.get("strides", [1]), *conv.options.get("dilations", [1]), conv.groups]
    return conv.weights.shape[2:] == (3, 3) and conv.options.get("pads") == [1] * 4 and max(steps) == 1


def _merge(m: Rewriter, x: Tensor, doubling: np.ndarray, bias: np.ndarray, conv: Convolution) -> Tensor:
    inputs, outputs = len(doubling), len(conv.weights)
    # The first bias must stop at the border, as the map does. So it becomes the weight of a channel of ones.
    doubling = np.concatenate([doubling, np.broadcast_to(bias[:, None, None], (1, *doubling.shape[1:]))])
    weights = np.zeros((2, 2, outputs, inputs + 1, 2, 2))  # for each of the four results that a cell gives
    for row, column, dy, dx in product(range(2), range(2), range(3), range(3)):
        (tap_y, part_y), (tap_x, part_x) = divmod(row + dy, 2), divmod(column + dx, 2)
        weights[row, column, :, :, tap_y, tap_x] += conv.weights[:, :, dy, dx] @ doubling[:, :, part_y, part_x].T
    kernel = weights.reshape(4 * outputs, inputs + 1, 2, 2).astype(np.float32)
    ones = x.apply("Conv", np.zeros((1, inputs, 1, 1), np.float32), np.ones(1, np.float32))
    small = x.apply("Conv", kernel[:, :-1], np.tile(conv.bias, 4), pads=[1] * 4)
    small = small.apply("Sum", ones.apply("Conv", kernel[:, -1:], pads=[1] * 4))  # onnx2tf 1 would transpose an Add
    return small.apply("DepthToSpace", blocksize=2).apply("Slice", [1, 1], [-1, -1], [2, 3])
