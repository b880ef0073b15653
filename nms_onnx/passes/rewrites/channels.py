"""Rounding an awkward number of channels up, with weights of zero.

Before: Conv to 58 channels, depthwise Conv, Conv        Conv to 72 channels, ..., Pad to 80 channels, Add
After:  the same with 60 channels                        Conv to 80 channels, ..., Add

Fast depthwise kernels take channels four at a time, and a Pad copies a map and keeps its Add out of the convolution.
Rounding every map up to ONNX Runtime's blocks of 16 would gain more there, but loses in the browser.
"""

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.passes.rewrites.rewriter import Rewriter

_DEPTHWISE_MULTIPLE, _BLOCK = 4, 16
_MOST_GROWTH = 1.12  # more costs the browser more than the Pad did
_KEEP_ZEROS = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "Identity")


def widen_channels(r: Rewriter) -> int:
    added: dict[str, int] = {}  # by tensor
    count = 0
    for conv in r.of_type("Conv"):
        if conv.output[0] not in added and _channels(r, conv.output[0]) % _BLOCK:
            names, nodes = _find_shared_channels(r, conv.output[0])
            are_inner = all(name in r.made_by and r.readers(name) for name in names)
            more = _worth_adding(r, _channels(r, conv.output[0]), nodes) if are_inner else 0
            more = more if more and all(_keeps_zeros(r, node) for node in nodes) else 0
            added |= dict.fromkeys(names, more)
            count += more > 0
    for node in r.of_type("Conv", "Pad"):
        more_in, more_out = added.get(node.input[0], 0), added.get(node.output[0], 0)
        if more_in or more_out:
            (_widen_convolution if node.op_type == "Conv" else _adjust_pad)(r, node, more_in, more_out)
    return count


def _channels(r: Rewriter, name: str) -> int:
    """0 for what is no map, or was made by an earlier rewrite."""
    shape = r.traced.shape(name)
    return shape[1] if len(shape) == 4 else 0


def _is_grouped(node: NodeProto) -> bool:
    return node.op_type == "Conv" and topology.attributes(node).get("group", 1) > 1


def _find_shared_channels(r: Rewriter, start: str) -> tuple[set[str], list[NodeProto]]:
    """The tensors that must have as many channels as `start`, and the nodes that make or read them."""
    names: set[str] = set()
    nodes: list[NodeProto] = []
    waiting = [start]
    while waiting:
        name = waiting.pop()
        if name not in names:
            names.add(name)
            for node in filter(None, [r.made_by.get(name), *r.readers(name)]):
                nodes.append(node)
                pads_sides_only = node.op_type == "Pad" and _channels(r, node.input[0]) == _channels(r, node.output[0])
                if node.op_type in ("Add", *_KEEP_ZEROS) or _is_grouped(node) or pads_sides_only:
                    waiting += [node.output[0], *node.input[: 2 if node.op_type == "Add" else 1]]
    return names, nodes


def _worth_adding(r: Rewriter, channels: int, nodes: list[NodeProto]) -> int:
    padded = [_channels(r, node.output[0]) for node in nodes if node.op_type == "Pad"]
    limit = min([int(channels * _MOST_GROWTH), *(count for count in padded if count > channels)])
    if limit in padded and limit % _BLOCK == 0:
        return limit - channels
    more = -channels % _DEPTHWISE_MULTIPLE
    return more if channels + more <= limit and any(map(_is_grouped, nodes)) else 0


def _keeps_zeros(r: Rewriter, node: NodeProto) -> bool:
    if node.op_type == "Pad":
        pads, mode = r.given(node, 1), topology.attributes(node).get("mode", b"constant")
        with_zeros = mode == b"constant" and r.given(node, 2, 0) in (0, [0])
        return with_zeros and len(node.input) < 4 and pads is not None and pads[1] == 0 <= pads[5]
    if node.op_type == "Add":
        return all(r.traced.shape(name) == r.traced.shape(node.output[0]) for name in node.input)
    conv = r.convolution(node)
    if conv is None:
        return node.op_type in _KEEP_ZEROS and len(node.output) == 1
    return conv.groups == 1 or conv.weights.shape[:2] == (conv.groups, 1)


def _widen_convolution(r: Rewriter, node: NodeProto, more_in: int, more_out: int) -> None:
    conv = r.convolution(node)
    assert conv is not None
    if conv.groups > 1:
        more_in = 0
        r.set_attributes(node, group=conv.groups + more_out)
    r.set_input(node, 1, np.pad(conv.weights, [(0, more_out), (0, more_in), (0, 0), (0, 0)]))
    r.set_input(node, 2, np.pad(conv.bias, (0, more_out)))


def _adjust_pad(r: Rewriter, node: NodeProto, more_in: int, more_out: int) -> None:
    pads = r.given(node, 1)
    pads[5] += more_out - more_in
    r.set_input(node, 1, pads)
    if not any(pads):
        r.replace(node.output[0], r.tensor(node.input[0]))
