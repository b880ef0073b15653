"""Folding a scale and a shift for each channel into the convolution before them.

Before: Conv, BatchNormalization
After:  Conv

Most runtimes do this as they load a model. Doing it here lets the other rewrites and pushdown see the convolution.
"""

import numpy as np

from nms_onnx.ir import topology
from nms_onnx.passes.rewrites.matching import Matcher


def fold_batch_norms(m: Matcher) -> int:
    count = 0
    for node in m.of_type("BatchNormalization"):
        conv = m.convolution(m.made_by.get(node.input[0]))
        stored = [value for value in map(m.stored, node.input[1:]) if value is not None]
        if conv is None or len(stored) < 4 or len(node.output) > 1 or len(m.readers(node.input[0])) != 1:
            continue
        gain, shift, mean, variance = (value.astype(np.float64) for value in stored)
        scale = gain / np.sqrt(variance + topology.attributes(node).get("epsilon", 1e-5))
        weights, bias = conv.weights * scale.reshape(-1, 1, 1, 1), (conv.bias - mean) * scale + shift
        m.replace(node.output[0], m.convolve(conv, m.tensor(conv.node.input[0]), weights, bias))
        count += 1
    return count
