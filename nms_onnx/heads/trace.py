"""What a model does after its last convolutions, found by experiment instead of by names or weights.

The graph is cut at those convolutions, and each is replaced by its own constant. An output value that equals one of
the constants is raw, one that equals its sigmoid is a probability, and one that changes from cell to cell has had a
grid added to it. Weights play no part, so trained, untrained and quantised models answer alike.
"""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from nms_onnx.errors import InputError
from nms_onnx.host import topology
from nms_onnx.host.inputs import other_feeds
from nms_onnx.host.probe import Feeds, Probe, run
from nms_onnx.host.repair import QUANTISERS
from nms_onnx.reference.decode import sigmoid

_CONVOLUTIONS = ("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "FusedConv")
_TOLERANCE = 6e-4  # of a float16 sigmoid


@dataclass(frozen=True)
class Trace:
    outputs: Feeds
    shapes: tuple[tuple[int, ...], ...]  # of each convolution's output, [B,C,H,W]

    @property
    def constants(self) -> np.ndarray:
        return _constants(len(self.shapes))

    def raw_source(self, values: np.ndarray) -> np.ndarray:
        """For each value, the convolution that it comes from unchanged, or -1."""
        return _nearest(values, self.constants)

    def sigmoid_source(self, values: np.ndarray) -> np.ndarray:
        """For each value, the convolution whose sigmoid it is, or -1."""
        return _nearest(values, sigmoid(self.constants))

    def varies(self, column: np.ndarray) -> bool:
        """Whether a column changes from cell to cell, not only from level to level."""
        return len(np.unique(column)) > len({shape[2:] for shape in self.shapes}) and self.raw_source(column).min() < 0


def tail(probe: Probe) -> tuple[list[str], list[NodeProto]]:
    """The last convolutions' outputs, and the nodes between them and the model's outputs."""
    given = probe.runs[0].values.keys() - probe.live
    cuts = {name for name in probe.live if _ends_convolution(probe, name)}
    needed = topology.upstream(probe.made_by, probe.outputs, stop=cuts | given)
    nodes = [node for node in probe.host.proto.graph.node if needed.intersection(node.output) - cuts - given]
    return [name for name in probe.made_by if name in cuts and name in needed], nodes


def trace(probe: Probe) -> Trace | None:
    """None where the outputs do not come from float convolutions."""
    cuts, nodes = tail(probe)
    read = {name for node in nodes for name in topology.reads(node)} | set(probe.outputs)
    floats = all(probe.types.get(name) in (TensorProto.FLOAT, TensorProto.FLOAT16) for name in cuts)
    if not cuts or not floats or probe.network.name in read:
        return None
    first = probe.runs[0]
    feeds = {name: value for name, value in other_feeds(probe.host.proto, first.batch).items() if name in read}
    for name, constant in zip(cuts, _constants(len(cuts)), strict=True):
        feeds[name] = np.full(first.shapes[name], constant, helper.tensor_dtype_to_np_dtype(probe.types[name]))
    weights = [probe.weights[name] for name in read & probe.weights.keys()]
    weights += [numpy_helper.from_array(first.values[name], name) for name in read & (first.values.keys() - probe.live)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in probe.outputs]
    original = probe.host.proto
    model = helper.make_model(
        helper.make_graph(nodes, "tail", inputs, outputs, weights),
        opset_imports=original.opset_import,
        ir_version=original.ir_version,
        functions=original.functions,
    )
    for node in model.graph.node:
        if node.op_type in QUANTISERS and node.input[0] in probe.live:
            topology.bypass(node)  # rounding would blur the constants
    try:
        host = probe.host.with_proto(model)
        return Trace(run(host, host.session(optimise=False), feeds), tuple(first.shapes[name] for name in cuts))
    except InputError:
        return None


def _constants(count: int) -> np.ndarray:
    # Above 1, so that none looks like a probability, and exact in float16.
    return 1.125 + np.arange(count, dtype=np.float32) / (32 if count <= 32 else 64)


def _nearest(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    index = np.searchsorted((known[1:] + known[:-1]) / 2, values)
    return np.where(np.abs(values - known[index]) <= _TOLERANCE, index, -1)


def _ends_convolution(probe: Probe, name: str) -> bool:
    """Whether `name` is a convolution's output, at most scaled and shifted by channel. Box bins' sum is not one."""
    node = probe.made_by.get(name)
    if node is None or len(probe.shape(name)) != 4:
        return False
    if node.op_type in _CONVOLUTIONS:
        return probe.shape(name)[1] > 1 or not _follows_softmax(probe, node)
    if node.op_type in ("Add", "Mul"):
        maps = [each for each in node.input if each in probe.live and probe.shape(each) == probe.shape(name)]
        by_channel = all(set(probe.shape(each)[-2:]) <= {1} for each in node.input if each not in maps)
        return len(maps) == 1 and by_channel and _ends_convolution(probe, maps[0])
    return node.op_type in ("BatchNormalization", "Cast") and _ends_convolution(probe, node.input[0])


def _follows_softmax(probe: Probe, node: NodeProto) -> bool:
    between = ("Transpose", "Reshape", "Cast", "Identity", "DynamicQuantizeLinear", *QUANTISERS)
    before = probe.made_by.get(node.input[0])
    while before is not None and before.op_type in between:
        before = probe.made_by.get(before.input[0])
    return before is not None and before.op_type.endswith("Softmax")
