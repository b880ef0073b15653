"""Computing a network's layers in float16, for a GPU. Whatever follows its last convolutions stays float32.

Before: decoding(layers(x))
After:  decoding(Cast(layers(Cast(x), with float16 weights)))
"""

from collections.abc import Collection, Iterable

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.layers import last_convolutions
from nms_onnx.ir.operators import FLOAT_LAYERS, MOVERS, RESIZERS, SHAPE_READERS
from nms_onnx.ir.running import Feeds, SubgraphRunner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.small_weights import fits_float16

# Powers, roots and sums over a whole map are left out: normalisations are made of them, and would lose too much.
_OPERATORS = (
    *(*FLOAT_LAYERS, *MOVERS, "Concat", "Pad", "AveragePool", "GlobalAveragePool", "BatchNormalization", "Softmax"),
    *("Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
)
_LARGEST_VALUE = 65504 / 16  # a CPU would hide an overflow, so other pictures get this much room


def choose_float16_nodes(traced: TracedModel, samples: Iterable[Feeds]) -> list[NodeProto]:
    """The nodes up to the last convolutions whose values lie well within float16's range, on each of `samples`."""
    layers = topology.upstream(traced.made_by, last_convolutions(traced)[0]) & traced.live
    nodes = [
        node
        for node in traced.proto.graph.node
        if node.op_type in _OPERATORS and node.domain in topology.STANDARD_DOMAINS
        if not layers.isdisjoint(node.output) and traced.types.get(node.output[0]) == FLOAT
    ]
    editor = Editor(traced.proto)
    tensors = {name for node in nodes for name in _list_floats(traced, node)}
    peaks = {name: editor.tensor(name).apply("Abs").apply("ReduceMax").name for name in sorted(tensors)}
    if not peaks:
        return []
    run, too_large = SubgraphRunner(traced, peaks.values(), {}, editor), set[str]()
    for results in map(run, samples):
        too_large.update(name for name, peak in peaks.items() if not results[peak].item() <= _LARGEST_VALUE)
    too_small = {name for name in tensors if (values := traced.stored(name)) is not None and not fits_float16(values)}
    return [node for node in nodes if (too_large | too_small).isdisjoint(_list_floats(traced, node))]


def _list_floats(traced: TracedModel, node: NodeProto) -> list[str]:
    """The tensors that `node` would read and write as float16. A resizer's scales are always float32."""
    inputs = node.input[:1] if node.op_type in RESIZERS else node.input
    return [name for name in (*inputs, *node.output) if traced.types.get(name) == FLOAT]


def compute_in_float16(model: ModelProto, traced: TracedModel, nodes: Collection[NodeProto]) -> ModelProto:
    """`model`, which holds the network `traced`, with these of its nodes in float16. Every name keeps its type."""
    editor, halves = Editor(model, "float16"), dict[str, Tensor]()

    def to_float16(name: str) -> Tensor:
        if name not in halves:
            values, g = traced.stored(name), editor.g
            half = g.tensor(name).cast(TensorProto.FLOAT16) if values is None else g.constant(values.astype(np.float16))
            halves[name] = half
        return halves[name]

    results = {}
    for node in (node for node in nodes if node.output[0] in editor.made_by):
        floats = _list_floats(traced, node)
        inputs = [to_float16(x) if x in floats else editor.tensor(x) if x else None for x in node.input]
        outputs = editor.g.op_outputs(node.op_type, len(node.output), *inputs, **topology.attributes(node))
        for name, tensor in zip(node.output, outputs, strict=True):
            results[name] = halves[name] = tensor
            editor.replace(name, tensor.cast(FLOAT) if name in floats else tensor)
    for node in editor.nodes:
        if node.op_type in SHAPE_READERS and node.input[0] in results:
            editor.set_input(node, 0, results[node.input[0]])
    return editor.finish()
