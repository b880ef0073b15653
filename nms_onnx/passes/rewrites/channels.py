"""Rounding awkward channel counts up to whole blocks, with weights of zero.

Before: Conv to 28 channels, ..., Pad to 32 channels, Add
After:  Conv to 32 channels, ..., Add

CPU kernels work on blocks of channels, so the zeros are mostly computed already. What goes is the copying between
layers: each Pad, and ONNX Runtime's two changes of layout around it.
"""

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.passes.rewrites.matching import Convolution, Matcher

BLOCK = 16
_KEEP_ZEROS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "Add", "Identity")


def widen_channels(m: Matcher) -> int:
    done: set[str] = set()
    count = 0
    for node in m.of_type("Conv"):
        if node.output[0] in done or not _missing(m, node.output[0]):
            continue
        names = _sharing_channels(m, node.output[0])
        done |= names
        touching = [each for each in m.nodes if not names.isdisjoint([*each.output, *topology.reads(each)])]
        if all(_missing(m, n) is not None and m.readers(n) and n in m.made_by for n in names) and all(_can_widen(m, each) for each in touching) and _pays(m, names, touching):
            for each in touching:
                _widen(m, each, names)
            count += 1
    return count


def _missing(m: Matcher, name: str) -> int:
    shape = m.probe.shape(name)
    return -shape[1] % BLOCK if len(shape) == 4 else 0


def _sharing_channels(m: Matcher, start: str) -> set[str]:
    """The tensors that are connected to `start` by anything but a convolution that mixes channels."""
    found, waiting = set(), [start]
    while waiting:
        name = waiting.pop()
        if name in found or not _missing(m, name):
            continue
        found.add(name)
        for node in filter(None, [m.made_by.get(name), *m.readers(name)]):
            if node.op_type != "Conv" or topology.attributes(node).get("group", 1) > 1:
                waiting += [node.output[0], *node.input[: 2 if node.op_type == "Add" else 1]]
    return found


def _can_widen(m: Matcher, node: NodeProto) -> bool:
    if node.op_type == "Pad":
        pads, mode = m.given(node, 1), topology.attributes(node).get("mode", b"constant")
        return pads is not None and len(node.input) < 4 and not pads[1] and pads[5] >= 0 and mode == b"constant" and np.all(np.equal(m.given(node, 2, 0), 0))
    if node.op_type == "Add":
        return all(name in m.probe.live and m.probe.shape(name) == m.probe.shape(node.output[0]) for name in node.input)
    conv = m.convolution(node)
    return node.op_type in _KEEP_ZEROS if conv is None else conv.groups == 1 or _is_depthwise(conv)


def _is_depthwise(conv: Convolution) -> bool:
    return conv.groups > 1 and conv.weights.shape[:2] == (conv.groups, 1)


def _pays(m, names, nodes) -> bool:
    import os
    if os.environ.get("ALL"): return True
    return any(node.op_type == "Pad" and m.given(node, 1)[5] for node in nodes)


def _widen(m: Matcher, node: NodeProto, names: set[str]) -> None:
    more_in, more_out = (_missing(m, name) if name in names else 0 for name in (node.input[0], node.output[0]))
    if node.op_type == "Pad":
        pads = m.given(node, 1)
        pads[5] += more_out - more_in
        m.set_input(node, 1, pads)
        if not any(pads):
            node.op_type = "Identity"; del node.input[1:], node.attribute[:]
    elif conv := m.convolution(node):
        m.set_input(node, 1, np.pad(conv.weights, [(0, more_out), (0, 0 if conv.groups > 1 else more_in), (0, 0), (0, 0)]))
        m.set_input(node, 2, np.pad(conv.bias, (0, more_out)))
        if conv.groups > 1:
            m.set_attributes(node, group=conv.groups + more_out)
