"""Reading scores upstream of a quantisation scale that they share with pixel coordinates, which rounds them to 0."""

from functools import cache

from onnx import GraphProto, NodeProto, helper, numpy_helper

from nms_onnx.host.loading import Host
from nms_onnx.host.quantised import QUANTISERS, Operand, dequantiser, is_fused, operands, unfused
from nms_onnx.ir import topology

COARSE = 1 / 64  # a step that leaves a probability fewer than 64 values
_MOVERS = ("Reshape", "Transpose", "Split", "Slice", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast")
_PROBABILITIES = ("Sigmoid", "Softmax", "HardSigmoid", "QLinearSigmoid", "QLinearSoftmax")


def recover_scores(host: Host, notes: list[str]) -> None:
    """Edit `host` so that no coarse scale lies between a probability and an output, and no output is an integer."""
    graph = host.proto.graph
    paths, new_names = _Paths(graph), {}
    for output in graph.output:
        last, step = paths.made_by.get(output.name), paths.coarsest_step(output.name)
        if step > COARSE:
            notes.append(f"quantisation had rounded the scores to steps of {step:.3g}; they are read upstream of it")
            new_names[output.name] = paths.unrounded(output.name)
        elif last is not None and last.op_type == "QuantizeLinear":
            notes.append(f"read the integer output {output.name!r} before its last QuantizeLinear")
            new_names[output.name] = last.input[0]
    if new_names:
        outputs = [output.name for output in graph.output]
        graph.node.extend(paths.added.values())
        topology.rename(graph, {name: f"{name} (rounded)" for name in new_names})
        graph.node.extend(helper.make_node("Identity", [source], [name]) for name, source in new_names.items())
        for output, name in zip(graph.output, outputs, strict=True):
            if name in new_names:
                output.CopyFrom(helper.make_empty_tensor_value_info(name))


def shared_step(graph: GraphProto, output: str) -> float:
    """The step to which all of an output's values are still rounded, or 0."""
    paths = _Paths(graph)
    node = paths.made_by.get(output)
    while node is not None and node.op_type in _MOVERS:
        node = paths.made_by.get(node.input[0])
    return paths.step(node.input[1]) if node is not None and node.op_type == "DequantizeLinear" else 0.0


class _Paths:
    """The ways by which values reach an output while only being moved and quantised."""

    def __init__(self, graph: GraphProto) -> None:
        self.made_by = topology.producers(graph.node)
        self.added: dict[str, NodeProto] = {}
        self._scales = {tensor.name: tensor for tensor in graph.initializer}
        self._scales |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and n.attribute}
        self.carries_probability = cache(self._carries_probability)

    def step(self, scale: str) -> float:
        tensor = self._scales.get(scale)
        return float(numpy_helper.to_array(tensor).max()) if tensor is not None and tensor.data_type else 0.0

    def _moved(self, node: NodeProto) -> list[str]:
        if node.op_type == "QLinearConcat":
            return [name for name, _, _ in operands(node)]
        return list(node.input[: None if node.op_type == "Concat" else int(node.op_type in _MOVERS + QUANTISERS)])

    def _carries_probability(self, name: str) -> bool:
        node = self.made_by.get(name)
        return node is not None and (
            node.op_type in _PROBABILITIES or any(map(self.carries_probability, self._moved(node)))
        )

    def coarsest_step(self, name: str) -> float:
        """Among those that a probability passes on its way into `name`."""
        if not self.carries_probability(name):
            return 0.0
        node = self.made_by[name]
        scales = node.input[1:2] if node.op_type in QUANTISERS else node.input[:1] * (node.op_type == "QLinearConcat")
        return max([0.0, *map(self.step, scales), *map(self.coarsest_step, self._moved(node))])

    def unrounded(self, name: str, scale: tuple[str, ...] = ()) -> str:
        """A float copy of `name` that skips the rounding. `scale` dequantises `name`, if it is an integer."""
        node = self.made_by.get(name)
        if node is not None and node.op_type == "QuantizeLinear":
            return self.unrounded(node.input[0])
        if node is not None and node.op_type == "DequantizeLinear" and node.input[0] in self.made_by:
            return self.unrounded(node.input[0], (*node.input[1:], "")[:2])
        if node is None or not self.carries_probability(name) or not (is_fused(node) or self._moved(node)):
            return self._add(dequantiser((name, scale[0], scale[1]))) if scale else name
        if is_fused(node):
            return self._add(unfused(node, self._operand, f"{name} (unrounded)"))
        copy = NodeProto()
        copy.CopyFrom(node)
        copy.name, copy.output[:] = "", [f"{each} (unrounded)" for each in node.output]
        copy.input[: len(self._moved(node))] = [self.unrounded(each, scale) for each in self._moved(node)]
        self._add(copy)
        return f"{name} (unrounded)"

    def _operand(self, operand: Operand) -> str:
        return self.unrounded(operand[0], operand[1:])

    def _add(self, node: NodeProto) -> str:
        self.added[node.output[0]] = node
        return node.output[0]
