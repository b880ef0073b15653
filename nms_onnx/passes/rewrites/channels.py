"""Rounding an awkward number of channels up, with weights of zero.

Before: Conv to 58 channels, depthwise Conv, Conv
After:  the same with 60 channels

The fast depthwise kernels take channels four at a time, and leave any other count to a slow one.
"""

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.passes.rewrites.matching import Matcher

_MULTIPLE = 4
_LEAST_CHANNELS = 16  # of fewer, the zeros would be a large share
_KEEP_ZEROS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "Identity")


def widen_channels(m: Matcher) -> int:
    done: set[str] = set()
    count = 0
    for node in filter(_is_grouped, m.of_type("Conv")):
        if node.output[0] in done or not _missing(m, node.output[0]):
            continue
        names = _sharing_channels(m, node.output[0])
        done |= names
        nodes = [each for each in m.nodes if not names.isdisjoint([*each.output, *topology.reads(each)])]
        are_inner = all(name in m.made_by and m.readers(name) for name in names)
        if are_inner and all(_can_widen(m, each) for each in nodes):
            for each in nodes:
                _widen(m, each, names)
            count += 1
    return count


def _is_grouped(conv: NodeProto) -> bool:
    return topology.attributes(conv).get("group", 1) > 1


def _missing(m: Matcher, name: str) -> int:
    shape = m.probe.shape(name)
    return -shape[1] % _MULTIPLE if len(shape) == 4 and shape[1] > _LEAST_CHANNELS else 0


def _sharing_channels(m: Matcher, start: str) -> set[str]:
    """The tensors that anything but a convolution that mixes channels connects to `start`."""
    found, waiting = set(), [start]
    while waiting:
        name = waiting.pop()
        if name in found or not _missing(m, name):
            continue
        found.add(name)
        for node in filter(None, [m.made_by.get(name), *m.readers(name)]):
            if node.op_type != "Conv" or _is_grouped(node):
                waiting += [node.output[0], *node.input[: 2 if node.op_type == "Add" else 1]]
    return found


def _can_widen(m: Matcher, node: NodeProto) -> bool:
    """Whether the new channels stay zero through `node`."""
    if node.op_type == "Pad":
        pads = m.given(node, 1)
        with_zeros = topology.attributes(node).get("mode", b"constant") == b"constant" and m.given(node, 2, 0) in (
            0,
            [0],
        )
        return with_zeros and len(node.input) < 4 and pads is not None and pads[1] == 0 <= pads[5]
    if node.op_type == "Add":
        return all(m.probe.shape(name) == m.probe.shape(node.output[0]) for name in node.input)
    conv = m.convolution(node)
    if conv is None:
        return node.op_type in _KEEP_ZEROS and len(node.output) == 1
    return conv.groups == 1 or conv.weights.shape[:2] == (conv.groups, 1)


def _widen(m: Matcher, node: NodeProto, names: set[str]) -> None:
    more_in, more_out = (_missing(m, name) if name in names else 0 for name in (node.input[0], node.output[0]))
    conv = m.convolution(node)
    if node.op_type == "Pad":
        pads = m.given(node, 1)
        pads[5] += more_out - more_in
        m.set_input(node, 1, pads)
    elif conv is not None:
        if conv.groups > 1:
            more_in = 0
            m.set_attributes(node, group=conv.groups + more_out)
        m.set_input(node, 1, np.pad(conv.weights, [(0, more_out), (0, more_in), (0, 0), (0, 0)]))
        m.set_input(node, 2, np.pad(conv.bias, (0, more_out)))
