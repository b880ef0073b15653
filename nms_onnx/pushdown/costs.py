"""Rough one-thread CPU times in microseconds, to tell where moving work pays. They affect speed, never results."""

from math import prod

from onnx import NodeProto

from nms_onnx.host.probe import Probe
from nms_onnx.pushdown.steps import Kernel

NODE = 4.5  # to run any small node, once the network has emptied the caches
_MULTIPLY_ADD = 1 / 50_000
_DEPTHWISE_MULTIPLY_ADD = 1 / 10_000
_VALUE = 1 / 2_500  # one pass over one value
_NODES_FOR_NEIGHBOURS, _NODES_FOR_PRODUCT, _NODES_FOR_LEVEL = 14, 2, 10
_FREE = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Constant", "Shape")


def passing_share(threshold: float, cells: float) -> float:
    """The share of `cells` that pass on ordinary photos. At 0.25 it is some 40 cells, or 0.5% of a large input's."""
    return min(1.0, max(0.005, 40 / cells) * (0.25 / max(threshold, 1e-9)) ** 0.67)


def widened(share: float, kernel: Kernel) -> float:
    """The share of cells that a kernel reads. Passing cells cluster, so their neighbours overlap."""
    return min(1.0, share * kernel.taps**0.5)


def saving(kernel: Kernel, cells: float, share: float, deferred: int) -> float:
    """From computing `deferred` output channels at a `share` of `cells`, instead of at all of them."""
    products = kernel.taps * kernel.inputs // kernel.groups * deferred
    depthwise = kernel.groups == kernel.inputs > 1
    dense = products * (_DEPTHWISE_MULTIPLY_ADD if depthwise else _MULTIPLY_ADD) + 2 * deferred * _VALUE
    gathered = dense + kernel.taps * kernel.inputs * _VALUE * (3 if kernel.groups > 1 else 1)
    # Whichever side of the convolution is read densely has to be laid out in rows first.
    laying_out = (kernel.inputs - deferred) * _VALUE
    overhead = NODE * (_NODES_FOR_PRODUCT + (_NODES_FOR_NEIGHBOURS + cells / 200) * (kernel.taps > 1))
    return cells * (dense - share * gathered - laying_out) - overhead


def saving_by_level(levels: int, values: float) -> float:
    """From gathering in each level, instead of joining the levels' `values` densely and gathering once."""
    return 2 * values * _VALUE - levels * _NODES_FOR_LEVEL * NODE


def multiply_adds(probe: Probe, node: NodeProto) -> int:
    """Of a convolution, in the first probe run."""
    if "Conv" not in node.op_type or len(node.input) < 2:
        return 0
    return prod(probe.shape(node.output[0])) * prod(probe.shape(node.input[1])[1:])


def node_time(probe: Probe, node: NodeProto) -> float:
    """In the first probe run."""
    values = 0 if node.op_type in _FREE else prod(probe.shape(node.output[0]))
    return values * _VALUE + multiply_adds(probe, node) * _MULTIPLY_ADD
