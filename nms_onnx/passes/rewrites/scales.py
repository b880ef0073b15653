"""Folding a scale and a shift for each channel into the convolution before them.

Before: Conv, BatchNormalization
After:  Conv

Most runtimes do this as they load a model. Doing it here lets the other rewrites and pushdown see the convolution.
"""

import numpy as np

from nms_onnx.ir import topology
from nms_onnx.passes.rewrites.rewriter import Rewriter


def fold_batch_norms(r: Rewriter) -> int:
    count = 0
    for node in r.of_type("BatchNormalization"):
        conv = r.convolution(r.made_by.get(node.input[0]))
        stored = [value for value in map(r.stored, node.input[1:]) if value is not None]
        if conv is None or len(stored) < 4 or len(node.output) > 1 or len(r.readers(node.input[0])) != 1:
            continue
        gain, shift, mean, variance = (value.astype(np.float64) for value in stored)
        scale = gain / np.sqrt(variance + topology.attributes(node).get("epsilon", 1e-5))
        weights, bias = conv.weights * scale.reshape(-1, 1, 1, 1), (conv.bias - mean) * scale + shift
        r.replace(node.output[0], r.convolve(conv, r.tensor(conv.node.input[0]), weights, bias))
        count += 1
    return count
