"""Reading scores upstream of a quantisation scale that they share with pixel coordinates, which rounds them to 0."""

from onnx import NodeProto, numpy_helper

from nms_onnx.errors import InputError
from nms_onnx.host import topology
from nms_onnx.host.loading import Host

QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_MOVERS = ("Concat", "Reshape", "Transpose", "Split", "Slice", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast")
_PROBABILITIES = ("Sigmoid", "Softmax", "HardSigmoid")
_COARSE = 1 / 64  # a step that leaves a probability fewer than 64 values


def recover_scores(host: Host, notes: list[str]) -> None:
    """Edit `host` so that no coarse scale lies between a probability and an output, and no output is an integer."""
    graph = host.proto.graph
    made_by = topology.producers(graph.node)
    scales = {tensor.name: tensor for tensor in graph.initializer}
    scales |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and n.attribute}

    def step(node: NodeProto, index: int = 1) -> float:
        scale = scales.get(node.input[index]) if len(node.input) > index else None
        return float(numpy_helper.to_array(scale).max()) if scale is not None and scale.data_type else 0.0

    coarsest = 0.0
    for output in graph.output:
        region = _moved_into(output.name, made_by)
        kinds = {node.op_type for node in region}
        shared = [step(node, 0) for node in region if node.op_type == "QLinearConcat"]
        if max(shared, default=0) > _COARSE and kinds & {f"QLinear{kind}" for kind in _PROBABILITIES}:
            raise InputError(
                f"the scores of {host.label} cannot be recovered: a fused QLinearConcat rounds them to steps of "
                f"{max(shared):.3g}, a scale shared with the boxes. Run `append --int8 PHOTOS` on the float model."
            )
        coarse = [n for n in region if n.op_type in QUANTISERS and n.input[0] in made_by and step(n) > _COARSE]
        if coarse and kinds & set(_PROBABILITIES):
            coarsest = max(coarsest, *map(step, coarse))
            for node in coarse:
                topology.bypass(node)
        last = made_by.get(output.name)
        if last is not None and last.op_type == "QuantizeLinear":
            topology.bypass(last)
            notes.append(f"read the integer output {output.name!r} before its last QuantizeLinear")
        if last is not None and last.op_type == "Identity":
            output.ClearField("type")
    if coarsest:
        notes.append(f"quantisation had rounded the scores to steps of {coarsest:.3g}; they are read upstream of it")


def _moved_into(name: str, made_by: dict[str, NodeProto]) -> list[NodeProto]:
    """The nodes that only move or quantise values on their way into `name`, and those that computed the values."""
    found: dict[str, NodeProto] = {}
    waiting = [name]
    while waiting:
        node = made_by.get(waiting.pop())
        if node is not None and node.output[0] not in found:
            found[node.output[0]] = node
            if node.op_type in ("Concat", "QLinearConcat"):
                waiting += node.input
            elif node.op_type in _MOVERS + QUANTISERS:
                waiting += node.input[:1]
    return list(found.values())
