"""Reading scores upstream of a quantisation scale that they share with pixel coordinates, which rounds them to 0."""

from functools import cache

from onnx import GraphProto, ModelProto, NodeProto, numpy_helper

from nms_onnx.host.quantised import QUANTISERS, float_form, is_fused, operand_of, operands
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.runner import Rewritten

COARSE = 1 / 64  # a step that leaves a probability fewer than 64 values
_MOVERS = ("Reshape", "Transpose", "Split", "Slice", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast")
_PROBABILITIES = ("Sigmoid", "Softmax", "HardSigmoid", "QLinearSigmoid", "QLinearSoftmax")


def with_scores_recovered(model: ModelProto) -> Rewritten | None:
    """The model with no coarse scale between a probability and an output, and no output that is an integer."""
    paths = _Paths(model.graph)
    coarse = {output.name: paths.coarsest_step(output.name) for output in model.graph.output}
    coarse = {name: step for name, step in coarse.items() if step > COARSE}
    lasts = (paths.made_by.get(output.name) for output in model.graph.output if output.name not in coarse)
    integers = [node for node in lasts if node is not None and node.op_type == "QuantizeLinear"]
    if not coarse and not integers:
        return None
    editor = Editor(model, "unrounded")
    values = {name: paths.unrounded(editor, name) for name in coarse}
    values |= {node.output[0]: editor.tensor(node.input[0]) for node in integers}
    # Inner nodes may read an output too, and go on reading its old value.
    editor.rename({name: f"{name} (rounded)" for name in values})
    new_names = {name: value.apply("Identity").name for name, value in values.items()}
    editor.rename({new: name for name, new in new_names.items()})
    editor.set_outputs(new_names.get(output.name, output) for output in editor.outputs)
    notes = [
        f"quantisation had rounded the scores to steps of {step:.3g}; they are read upstream of it"
        for step in coarse.values()
    ]
    notes += [f"read the integer output {node.output[0]!r} before its last QuantizeLinear" for node in integers]
    return Rewritten(editor.finish(), notes)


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
        self._scales = {tensor.name: tensor for tensor in graph.initializer}
        self._scales |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and n.attribute}
        self.carries_probability = cache(self._carries_probability)

    def step(self, scale: str) -> float:
        tensor = self._scales.get(scale)
        return float(numpy_helper.to_array(tensor).max()) if tensor is not None and tensor.data_type else 0.0

    def _moved(self, node: NodeProto) -> list[str]:
        if node.op_type == "QLinearConcat":
            return [name for name, _, _ in operands(node)]
        if node.op_type == "Concat":
            return list(node.input)
        return [node.input[0]] if node.op_type in (*_MOVERS, *QUANTISERS) else []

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
        steps = [self.coarsest_step(each) for each in self._moved(node)]
        if node.op_type in QUANTISERS:
            steps.append(self.step(node.input[1]))
        elif node.op_type == "QLinearConcat":
            steps.append(self.step(node.input[0]))
        return max(steps, default=0.0)

    def unrounded(self, editor: Editor, name: str, scale: str = "", zero: str = "") -> Tensor:
        """A float copy of `name` that skips the rounding. `scale` and `zero` dequantise `name`, if it is an integer."""
        node, g = self.made_by.get(name), editor.g
        if node is not None and node.op_type == "QuantizeLinear":
            return self.unrounded(editor, node.input[0])
        if node is not None and node.op_type == "DequantizeLinear" and node.input[0] in self.made_by:
            return self.unrounded(editor, *operand_of(node))
        if node is None or not self.carries_probability(name) or not (is_fused(node) or self._moved(node)):
            return g.op("DequantizeLinear", *map(g.tensor, (name, scale, zero))) if scale else g.tensor(name)
        if is_fused(node):
            op_type, options = float_form(node)
            return g.op(op_type, *(self.unrounded(editor, *operand) for operand in operands(node)), **options)
        inputs = [self.unrounded(editor, each, scale, zero) for each in self._moved(node)]
        inputs += map(g.tensor, node.input[len(inputs) :])
        outputs = g.op_outputs(node.op_type, len(node.output), *inputs, **topology.attributes(node))
        return outputs[list(node.output).index(name)]
