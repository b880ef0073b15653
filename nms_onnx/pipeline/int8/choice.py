"""Which nodes become int8 (docs/int8.md)."""

from collections.abc import Collection

from msgspec.structs import replace
from onnx import NodeProto, TensorProto

from nms_onnx.emit.pushdown.costs import USUAL_THRESHOLD
from nms_onnx.emit.pushdown.plan import plan_pushdown
from nms_onnx.ir import topology
from nms_onnx.ir.layers import last_convolutions
from nms_onnx.ir.operators import FLOAT_CONVOLUTIONS
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.targets import Target

REARRANGERS = ("Gather", "Reshape", "Transpose")
COPIERS = ("Concat", "Split", "MaxPool", "Resize", *REARRANGERS)
CLIPPERS = ("Relu", "Clip")  # the quantiser drops these, and leaves it to their range to do the clipping
_KEEPS_RANGE = ("Split", "Slice", "Resize", "Pad", "MaxPool", "AveragePool", *REARRANGERS)
_ELEMENTWISE = ("Add", "Mul", "Div", "Sigmoid", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", *CLIPPERS)
# These have integer kernels. Attention's MatMul and Softmax have too, but are faster in float.
_FOLLOWERS = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", *CLIPPERS, *_KEEPS_RANGE)


def convolutions(traced: TracedModel) -> list[str]:
    """Their outputs, from the image on."""
    return [name for name, node in traced.made_by.items() if node.op_type in FLOAT_CONVOLUTIONS]


def last_convolution_outputs(traced: TracedModel) -> set[str]:
    convolved = set(convolutions(traced))
    return topology.upstream(traced.made_by, last_convolutions(traced)[0], stop=convolved) & convolved


def list_pushed_down(traced: TracedModel, head: Head, settings: Settings) -> frozenset[str]:
    """The tensors that pushdown moves at the usual threshold, so that the int8 network is the same for any --conf."""
    dense = plan_pushdown(traced, head, replace(settings, conf=USUAL_THRESHOLD, class_conf={})).dense
    return frozenset() if dense is None else traced.live - dense


def list_float_tensors(traced: TracedModel, moved: Collection[str], spared: int) -> frozenset[str]:
    """The tensors `moved`, the first `spared` convolutions, and the last ones with all that follows them."""
    last = last_convolution_outputs(traced)
    body = topology.upstream(traced.made_by, last) - last - set(convolutions(traced)[:spared]) - set(moved)
    # A pooled map, as in squeeze-and-excitation, costs nothing in float, and its error would scale whole channels.
    pooled = {name for name in body if traced.shape(name)[2:] == (1, 1)}
    return traced.live - (body - pooled)


def choose_nodes(
    traced: TracedModel, floats: Collection[str], device: Target, starts: Collection[str] = ()
) -> list[NodeProto]:
    """Convolutions, and what can stay in integers after them or after the nodes that make `starts`."""
    chosen: list[NodeProto] = []
    integers: set[str] = set()
    for node in traced.proto.graph.node:
        wanted = any(name in traced.live and name not in floats for name in node.output)
        if not wanted or node.domain not in topology.STANDARD_DOMAINS or not _is_float(traced, node):
            continue
        if node.op_type in FLOAT_CONVOLUTIONS:
            takes = all(name in traced.weights for name in node.input[1:] if name)
        elif node.output[0] in starts:
            takes = True
        elif device.fuses_activations and node.op_type in _ELEMENTWISE:
            takes = False  # OpenVINO computes it in float, as a part of the convolution before it
            if not integers.isdisjoint(node.input):
                integers.update(node.output)  # what reads it will have it rounded
        elif node.op_type in CLIPPERS and _keeps_range(traced, node.input[0]):
            takes = False  # there is no range of its own to do the clipping, and the quantiser would never return
        else:  # TensorRT fuses what follows a convolution by itself
            takes = node.op_type in _FOLLOWERS and not integers.isdisjoint(node.input) and not device.symmetric_int8
        if takes:
            chosen.append(node)
            if node.op_type != "MatMul":  # its result is float
                integers.update(node.output)
    return chosen


def _keeps_range(traced: TracedModel, name: str) -> bool:
    return name in traced.made_by and traced.made_by[name].op_type in _KEEPS_RANGE


def _is_float(traced: TracedModel, node: NodeProto) -> bool:
    tensors = [name for name in (*node.input, *node.output) if name]
    computed = [name for name in tensors if name not in traced.weights]
    # A float that follows from shapes alone, such as a grid, has no calibrated range.
    return all(name in traced.types for name in tensors) and all(
        (name in traced.live) == (traced.types[name] == TensorProto.FLOAT) for name in computed
    )
