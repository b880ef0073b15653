"""Reading scores upstream of a quantisation scale that they share with pixel coordinates, which rounds them to 0.

Before: DequantizeLinear(QuantizeLinear(Concat(boxes, Sigmoid(logits)), step of 2.5))
After:  Concat(boxes, Sigmoid(logits)), and all that follows it in float too
"""

from functools import cache, partial

import numpy as np
from onnx import NodeProto

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import describe_input
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import CONVOLUTIONS, QUANTISERS, RESHAPERS, SLICERS
from nms_onnx.ir.quantisation import FloatTwins, operands, result_of
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import noise_feeds
from nms_onnx.passes.runner import PassResult, run_pass

COARSE_STEP = 1 / 64  # leaves a probability fewer than 64 values
# A value was also rounded a few times before it was joined, and YOLOv5 squares its sizes, which doubles those errors.
_MOST_STEPS = 5
_PROBABILITIES = ("Sigmoid", "Softmax", "HardSigmoid", "QLinearSigmoid", "QLinearSoftmax")
_CARRIERS = (*RESHAPERS, *SLICERS, "Cast")
_ROUNDERS = ("QuantizeLinear", "QLinearConcat")


def recover_scores(loaded: LoadedModel) -> LoadedModel:
    """The network with no coarse rounding after a probability, and no output that is a quantised integer."""
    read_by = topology.readers(loaded.proto.graph.node)
    body = topology.upstream(loaded.made_by, [name for name, x in loaded.made_by.items() if x.op_type in CONVOLUTIONS])

    @cache
    def holds_probability(name: str) -> bool:
        node = loaded.made_by.get(name)
        return node is not None and (node.op_type in _PROBABILITIES or any(map(holds_probability, _list_carried(node))))

    rounders = {name: _step(loaded, node) for name, node in loaded.made_by.items() if node.op_type in _ROUNDERS}
    coarse = {x: step for x, step in rounders.items() if step > COARSE_STEP and x not in body and holds_probability(x)}
    integers = [name for name in loaded.outputs if name in rounders]
    if not coarse and not integers:
        return loaded
    names = topology.downstream(read_by, [*coarse, *integers])
    sources = list(coarse)
    for name in sources:  # which grows, back to where the values were computed
        sources += _list_carried(loaded.made_by[name]) if name in loaded.made_by else []
    nodes = [node for node in loaded.proto.graph.node if node.output[0] in names or node.output[0] in sources]
    editor = Editor(loaded.proto, "unrounded")
    floats = FloatTwins(editor, loaded, nodes).floats
    for name in floats.keys() & loaded.outputs:  # inner nodes may read an output too, and go on reading the integers
        twin = floats[name].apply("Identity").name
        editor.rename({name: f"{name} (rounded)", twin: name})
        editor.set_outputs(twin if output.name == name else output for output in editor.outputs)
    step = max(coarse.values(), default=0)
    notes = [f"quantisation had rounded the scores to steps of {step:.3g}; they are read upstream of it"] * bool(coarse)
    notes += [f"read the integer output {name!r} before its last QuantizeLinear" for name in integers]
    result = PassResult(editor.finish(), notes, inexact="its last values are no longer rounded")
    first = next(iter(coarse or integers))
    return run_pass(loaded, lambda _: result, partial(_check_within_step, first, editor, floats[first].name))


def _check_within_step(name: str, editor: Editor, twin: str, before: LoadedModel, _: object) -> None:
    """The first integers that lost their rounding must stand for their float twin, or for the end of their range."""
    network, witness = describe_input(before.proto), Editor(before.proto)
    feeds = noise_feeds(before, network, network.batch or 1, network.size)
    rounded = witness.g.op("DequantizeLinear", *(witness.tensor(x) for x in result_of(before.made_by[name]) if x)).name
    expected = SubgraphRunner(before, [rounded], feeds, witness)()[rounded]
    found = SubgraphRunner(before, [twin], feeds, editor)()[twin]
    boxes = int(np.argmax(expected.shape))  # each of the parts that were joined had a range of its own
    gap = np.abs(found.clip(expected.min(boxes, keepdims=True), expected.max(boxes, keepdims=True)) - expected).max()
    if not gap <= _MOST_STEPS * _step(before, before.made_by[name]):
        raise VerificationError(f"without its rounding, {name!r} moves by {gap:.3g}: over {_MOST_STEPS} of its steps.")


def shared_step(loaded: LoadedModel, output: str) -> float:
    """The step to which all of an output's values are still rounded, or 0."""
    node = loaded.made_by.get(output)
    while node is not None and node.op_type in _CARRIERS:
        node = loaded.made_by.get(node.input[0])
    return _step(loaded, node) if node is not None and node.op_type == "DequantizeLinear" else 0.0


def _step(loaded: LoadedModel, node: NodeProto) -> float:
    scale = loaded.stored(node.input[0 if node.op_type == "QLinearConcat" else 1])
    return 0.0 if scale is None else float(scale.max())


def _list_carried(node: NodeProto) -> list[str]:
    """The inputs whose values the node only moves, joins or rounds."""
    if node.op_type == "QLinearConcat":
        return [name for name, _, _ in operands(node)]
    if node.op_type == "Concat":
        return list(node.input)
    return [node.input[0]] if node.op_type in (*_CARRIERS, *QUANTISERS) else []
