"""Finding where a network's layers begin and end."""

from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.operators import CONVOLUTIONS, QUANTISERS, RESHAPERS
from nms_onnx.ir.tracing import TracedModel


def first_convolution(traced: TracedModel) -> NodeProto | None:
    return next((x for name, x in traced.made_by.items() if x.op_type in CONVOLUTIONS and name in traced.live), None)


def last_convolutions(traced: TracedModel) -> tuple[list[str], list[NodeProto]]:
    """The last convolutions' outputs, and the nodes between them and the model's outputs."""
    given = traced.runs[0].values.keys() - traced.live
    cuts = {name for name in traced.live if _ends_convolution(traced, name)}
    needed = topology.upstream(traced.made_by, traced.outputs, stop=cuts | given)
    nodes = [node for node in traced.proto.graph.node if needed.intersection(node.output) - cuts - given]
    return [name for name in traced.made_by if name in cuts and name in needed], nodes


def has_attention(traced: TracedModel, nodes: list[NodeProto]) -> bool:
    """Whether one of `nodes` multiplies two tensors that both depend on the image."""
    return any(node.op_type in ("MatMul", "Einsum") and traced.live.issuperset(node.input) for node in nodes)


def _ends_convolution(traced: TracedModel, name: str) -> bool:
    """Whether `name` is a convolution's output, at most scaled and shifted by channel. Box bins' sum is not one."""
    node = traced.made_by.get(name)
    if node is None or len(traced.shape(name)) != 4:
        return False
    if node.op_type in CONVOLUTIONS:
        return traced.shape(name)[1] > 1 or not _follows_softmax(traced, node)
    if node.op_type in ("Add", "Mul"):
        maps = [each for each in node.input if each in traced.live and traced.shape(each) == traced.shape(name)]
        by_channel = all(set(traced.shape(each)[-2:]) <= {1} for each in node.input if each not in maps)
        return len(maps) == 1 and by_channel and _ends_convolution(traced, maps[0])
    return node.op_type in ("BatchNormalization", "Cast") and _ends_convolution(traced, node.input[0])


def _follows_softmax(traced: TracedModel, node: NodeProto) -> bool:
    between = (*RESHAPERS, "Cast", "DynamicQuantizeLinear", *QUANTISERS)
    before = traced.made_by.get(node.input[0])
    while before is not None and before.op_type in between:
        before = traced.made_by.get(before.input[0])
    return before is not None and before.op_type.endswith("Softmax")
