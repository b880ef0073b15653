"""Activating convolutions before they are joined, instead of after.

Before: Relu(Concat(Conv, Conv, ...))
After:  Concat(Relu(Conv), Relu(Conv), ...)

A runtime fuses each activation into its convolution, which saves a pass over the map.
"""

from nms_onnx.passes.rewrites.rewriter import Rewriter


def activate_before_joining(m: Rewriter) -> int:
    count = 0
    for concat in m.of_type("Concat"):
        activation = m.only_reader(concat.output[0], "Relu", "LeakyRelu")
        if activation is not None and all(
            m.maker(name, "Conv") and m.only_reader(name, "Concat") for name in concat.input
        ):
            parts = [m.like(activation, m.tensor(name)) for name in concat.input]
            m.replace(activation.output[0], m.like(concat, *parts))
            count += 1
    return count
