"""Reading the image directly, where a Focus layer first deals its pixels out into channels.

Before: Conv3x3(Concat(x[::2, ::2], x[1::2, ::2], x[::2, 1::2], x[1::2, 1::2]))
After:  Conv6x6(x), with a stride of 2
"""

import numpy as np

from nms_onnx.passes.rewrites.matching import Matcher, along_channels

_PLAIN = {"strides": [1, 1], "dilations": [1, 1], "group": 1, "auto_pad": b"NOTSET"}


def merge_focus(m: Matcher) -> int:
    count = 0
    for concat in filter(along_channels, m.of_type("Concat")):
        phases = [_phase(m, name) for name in concat.input]
        source = phases[0][0]
        if sorted(phases) != [(source, row, column) for row in (0, 1) for column in (0, 1)]:
            continue
        conv = m.convolution(m.only_reader(concat.output[0], "Conv"))
        if conv is None or any(conv.options.get(key, plain) != plain for key, plain in _PLAIN.items()):
            continue
        outputs, inputs, height, width = conv.weights.shape
        weights = np.zeros((outputs, inputs // 4, 2 * height, 2 * width))
        for (_, row, column), part in zip(phases, np.split(conv.weights, 4, axis=1), strict=True):
            weights[:, :, row::2, column::2] = part
        pads = [2 * pad for pad in conv.options.get("pads", [0] * 4)]
        shape = [2 * height, 2 * width]
        merged = m.convolve(conv, m.tensor(source), weights, conv.bias, kernel_shape=shape, strides=[2, 2], pads=pads)
        m.replace(conv.node.output[0], merged)
        count += 1
    return count


def _phase(m: Matcher, name: str) -> tuple[str, int, int]:
    """The map that `name` takes every other row and column of, and the first of each. -1 where it takes otherwise."""
    first: dict[int, int] = {}
    while (node := m.maker(name, "Slice")) is not None:
        bounds, shape = m.slice_bounds(node) or {}, m.probe.shape(node.input[0])
        halves = all(taken == range(taken.start % 2, shape[axis], 2) for axis, taken in bounds.items())
        if not bounds or not halves or bounds.keys() & {0, 1, *first}:
            break
        first |= {axis: taken.start for axis, taken in bounds.items()}
        name = node.input[0]
    return name, first.get(2, -1), first.get(3, -1)
