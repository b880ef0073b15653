"""Which nodes become int8 (docs/int8.md)."""

from collections.abc import Collection

from msgspec.structs import replace
from onnx import NodeProto, TensorProto

from nms_onnx.heads.trace import tail
from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.pushdown.costs import USUAL_THRESHOLD
from nms_onnx.pushdown.plan import plan_pushdown
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.targets import Target

CONVOLUTIONS = ("Conv", "ConvTranspose")
REARRANGERS = ("Gather", "Reshape", "Transpose")
CLIPPERS = ("Relu", "Clip")  # the quantiser drops these, and leaves it to their range to do the clipping
_KEEPS_RANGE = ("Split", "Slice", "Resize", "Pad", "MaxPool", "AveragePool", *REARRANGERS)
# These have integer kernels. Attention's MatMul and Softmax have too, but are faster in float.
_FOLLOWERS = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", *CLIPPERS, *_KEEPS_RANGE)


def convolutions(probe: Probe) -> list[str]:
    """Their outputs, from the image on."""
    return [name for name, node in probe.made_by.items() if node.op_type in CONVOLUTIONS]


def last_convolutions(probe: Probe) -> set[str]:
    convolved = set(convolutions(probe))
    return topology.upstream(probe.made_by, tail(probe)[0], stop=convolved) & convolved


def pushed_down(probe: Probe, head: Head, settings: Settings) -> frozenset[str]:
    """The tensors that pushdown moves at the usual threshold, so that the int8 network is the same for any --conf."""
    dense = plan_pushdown(probe, head, replace(settings, conf=USUAL_THRESHOLD, class_conf={})).dense
    return frozenset() if dense is None else probe.live - dense


def kept_in_float(probe: Probe, moved: Collection[str], spared: int) -> frozenset[str]:
    """The tensors `moved`, the first `spared` convolutions, and the last ones with all that follows them."""
    last = last_convolutions(probe)
    body = topology.upstream(probe.made_by, last) - last - set(convolutions(probe)[:spared]) - set(moved)
    # A pooled map, as in squeeze-and-excitation, costs nothing in float, and its error would scale whole channels.
    pooled = {name for name in body if probe.shape(name)[2:] == (1, 1)}
    return probe.live - (body - pooled)


def choose_nodes(
    probe: Probe, floats: Collection[str], device: Target, starts: Collection[str] = ()
) -> list[NodeProto]:
    """Convolutions, and what can stay in integers after them or after the nodes that make `starts`."""
    chosen: list[NodeProto] = []
    integers: set[str] = set()
    for node in probe.host.proto.graph.node:
        wanted = any(name in probe.live and name not in floats for name in node.output)
        if not wanted or node.domain not in topology.STANDARD_DOMAINS or not _is_float(probe, node):
            continue
        if node.op_type in CONVOLUTIONS:
            takes = all(name in probe.weights for name in node.input[1:] if name)
        elif node.output[0] in starts:
            takes = True
        elif node.op_type in CLIPPERS and _keeps_range(probe, node.input[0]):
            takes = False  # there is no range of its own to do the clipping, and the quantiser would never return
        else:  # TensorRT fuses what follows a convolution by itself
            takes = node.op_type in _FOLLOWERS and not integers.isdisjoint(node.input) and not device.symmetric_int8
        if takes:
            chosen.append(node)
            if node.op_type != "MatMul":  # its result is float
                integers.update(node.output)
    return chosen


def _keeps_range(probe: Probe, name: str) -> bool:
    return name in probe.made_by and probe.made_by[name].op_type in _KEEPS_RANGE


def _is_float(probe: Probe, node: NodeProto) -> bool:
    tensors = [name for name in (*node.input, *node.output) if name]
    computed = [name for name in tensors if name not in probe.weights]
    # A float that follows from shapes alone, such as a grid, has no calibrated range.
    return all(name in probe.types for name in tensors) and all(
        (name in probe.live) == (probe.types[name] == TensorProto.FLOAT) for name in computed
    )
