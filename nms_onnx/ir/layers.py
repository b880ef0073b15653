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
        return traced.shape(name)[1] > 1 or not _is_softmax(traced, _before_reshaping(traced, node.input[0]))
    if node.op_type in ("Add", "Mul"):
        maps = [each for each in node.input if each in traced.live and traced.shape(each) == traced.shape(name)]
        by_channel = all(_is_by_channel(traced, each) for each in node.input if each not in maps)
        return len(maps) == 1 and by_channel and _ends_convolution(traced, maps[0])
    if node.op_type in ("BatchNormalization", "Cast"):
        return _ends_convolution(traced, node.input[0])
    return _is_product_by_cell(traced, name)


def _is_by_channel(traced: TracedModel, name: str) -> bool:
    """Whether an operand is the same in every cell. YOLOv7's pose head expands its factors to the whole map."""
    if set(traced.shape(name)[-2:]) <= {1}:
        return True
    values = None if name in traced.live else traced.runs[0].values.get(name, traced.stored(name))
    return values is not None and values.ndim == 4 and bool((values == values[..., :1, :1]).all())


def _is_product_by_cell(traced: TracedModel, name: str) -> bool:
    """Whether a map is another one times a matrix. YOLO-World scores classes so, which is a 1x1 convolution."""
    product = traced.made_by.get(_before_reshaping(traced, name))
    if product is None or product.op_type not in ("MatMul", "Einsum"):
        return False
    factors = [_before_reshaping(traced, each) for each in product.input if each in traced.live]
    return any(traced.shape(x)[2:] == traced.shape(name)[2:] and not _is_softmax(traced, x) for x in factors)


def _before_reshaping(traced: TracedModel, name: str) -> str:
    """The tensor of which `name` is only a reshaped or rounded copy."""
    between = (*RESHAPERS, "Cast", "DynamicQuantizeLinear", *QUANTISERS)
    while name in traced.made_by and traced.made_by[name].op_type in between:
        name = traced.made_by[name].input[0]
    return name


def _is_softmax(traced: TracedModel, name: str) -> bool:
    return name in traced.made_by and traced.made_by[name].op_type.endswith("Softmax")
