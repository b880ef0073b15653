"""Making one model of two that were cut from the same graph."""

from onnx import ModelProto

from nms_onnx.ir.editor import Editor


def joined(first: ModelProto, second: ModelProto) -> ModelProto:
    """`second`, reading the outputs of `first` by name. A tensor that both compute is the same in both."""
    editor = Editor(second)
    between = {output.name for output in first.graph.output}
    own_inputs = {value.name for value in first.graph.input}
    editor.inputs = [*first.graph.input, *(x for x in editor.inputs if x.name not in between | own_inputs)]
    editor.nodes += [node for node in first.graph.node if editor.made_by.keys().isdisjoint(node.output)]
    editor.weights |= {tensor.name: tensor for tensor in first.graph.initializer}
    return editor.finish()
