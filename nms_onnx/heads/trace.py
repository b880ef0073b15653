"""What a model does after its last convolutions, found by experiment instead of by names or weights.

The graph is cut at those convolutions, and each is replaced by its own constant. An output value that equals one of
the constants is raw, one that equals its sigmoid is a probability, and one that changes from cell to cell has had a
grid added to it. Weights play no part, so trained, untrained and quantised models answer alike.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from nms_onnx.base.errors import InputError
from nms_onnx.heads.sample import Sample
from nms_onnx.host.inputs import other_feeds
from nms_onnx.host.probe import Feeds, Probe, run
from nms_onnx.host.quantised import QUANTISERS, Operand, float_form, is_fused, operands
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.reference.decode import sigmoid

CONVOLUTIONS = ("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "FusedConv")
_TOLERANCE = 6e-4  # of a float16 sigmoid
_MARKS = 23  # a prime, so that no grid's width hides a reordering


@dataclass(frozen=True)
class Trace:
    shapes: tuple[tuple[int, ...], ...]  # of each convolution's output, [B,C,H,W]
    respond: Callable[[list[np.ndarray]], Feeds]  # the outputs, given values that broadcast to those shapes
    repeats: frozenset[str]  # outputs that hold one level of what another output holds for all levels

    @property
    def constants(self) -> np.ndarray:
        # Above 1, so that none looks like a probability, and exact in float16.
        return 1.125 + np.arange(len(self.shapes), dtype=np.float32) / (32 if len(self.shapes) <= 32 else 64)

    @cached_property
    def outputs(self) -> Sample:
        """With each convolution giving its constant."""
        return Sample(self.respond(list(self.constants)), traced=True)

    @cached_property
    def at_rest(self) -> Sample:
        """With every convolution giving 0, which leaves decoded boxes on their cells."""
        return Sample(self.respond(list(0 * self.constants)))

    @cached_property
    def marked(self) -> Sample:
        """With every convolution giving `mark` of each cell, which shows the cell that a row comes from."""
        return Sample(self.respond([mark(*np.indices(shape[2:])[::-1]) for shape in self.shapes]))

    @cached_property
    def varied(self) -> Sample:
        """With channels that all differ, as unlikely logits, which shows a column that is computed from others."""
        random = np.random.default_rng(0)
        return Sample(self.respond([random.normal(-4, 1, (channels, 1, w)) for _, channels, _, w in self.shapes]))

    @cached_property
    def rising(self) -> Sample:
        """With each channel higher than the one before it."""
        return Sample(self.respond([np.linspace(-2, 2, shape[1])[:, None, None] for shape in self.shapes]))

    def raw_source(self, values: np.ndarray) -> np.ndarray:
        """For each value, the convolution that it comes from unchanged, or -1."""
        return _nearest(values, self.constants)

    def sigmoid_source(self, values: np.ndarray) -> np.ndarray:
        """For each value, the convolution whose sigmoid it is, or -1."""
        return _nearest(values, sigmoid(self.constants))

    def source(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(self.raw_source(values), self.sigmoid_source(values))

    def varies(self, column: np.ndarray) -> bool:
        """Whether a column changes from cell to cell, not only from level to level."""
        return len(np.unique(column)) > len({shape[2:] for shape in self.shapes}) and self.source(column).min() < 0


def mark(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x + 5 * y) % _MARKS / 16


def tail(probe: Probe) -> tuple[list[str], list[NodeProto]]:
    """The last convolutions' outputs, and the nodes between them and the model's outputs."""
    given = probe.runs[0].values.keys() - probe.live
    cuts = {name for name in probe.live if _ends_convolution(probe, name)}
    needed = topology.upstream(probe.made_by, probe.outputs, stop=cuts | given)
    nodes = [node for node in probe.host.proto.graph.node if needed.intersection(node.output) - cuts - given]
    return [name for name in probe.made_by if name in cuts and name in needed], nodes


def trace(probe: Probe) -> Trace | None:
    """None where the outputs do not come from convolutions alone."""
    (cuts, nodes), first, original = tail(probe), probe.runs[0], probe.host.proto
    read = {name for node in nodes for name in topology.reads(node)} | set(probe.outputs)
    attends = any(node.op_type in ("MatMul", "Einsum") and probe.live.issuperset(node.input) for node in nodes)
    if not cuts or attends or probe.network.name in read:
        return None
    others = {name: value for name, value in other_feeds(original, first.batch).items() if name in read}
    types = {name: np.float16 if probe.types.get(name) == TensorProto.FLOAT16 else np.float32 for name in cuts}
    host = probe.host.with_proto(_tail_model(probe, nodes, types, read))

    # ONNX Runtime's optimiser can move a sigmoid into the convolution.
    squashed = {name for name in cuts if topology.attributes(probe.made_by[name]).get("activation") == b"Sigmoid"}

    def respond(values: list[np.ndarray]) -> Feeds:
        feeds = {
            name: np.full(first.shapes[name], sigmoid(value) if name in squashed else value, types[name])
            for name, value in zip(cuts, values, strict=True)
        }
        return run(host, session, others | feeds)

    ends = set(cuts) | (first.values.keys() - probe.live)  # another map's shape is not a source
    sources = {name: topology.upstream(probe.made_by, [name], stop=ends).intersection(cuts) for name in probe.outputs}
    repeats = frozenset(name for name, own in sources.items() if any(own < other for other in sources.values()))
    try:
        session = host.session(optimise=False)
        traced = Trace(tuple(first.shapes[name] for name in cuts), respond, repeats)
        return traced if traced.outputs.tensors else None
    except InputError:
        return None


def _tail_model(probe: Probe, nodes: list[NodeProto], cuts: Mapping[str, type], read: set[str]) -> ModelProto:
    editor = Editor(probe.host.proto)
    _unquantise(editor, probe, nodes)
    for name, dtype in cuts.items():
        editor.cut(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    for name in read & (probe.runs[0].values.keys() - probe.live):
        editor.replace(name, probe.runs[0].values[name])
    editor.set_outputs([ValueInfoProto(name=name) for name in probe.outputs])
    return editor.finish(drop_unused_inputs=True)


def _unquantise(editor: Editor, probe: Probe, nodes: list[NodeProto]) -> None:
    """Leave every value that depends on the image in float, since rounding would blur the constants."""

    def as_float(operand: Operand) -> Tensor:
        name, scale, zero = (editor.tensor(each) if each else None for each in operand)
        return (
            editor.tensor(operand[0])
            if operand[0] in probe.live
            else editor.g.op("DequantizeLinear", name, scale, zero)
        )

    for node in nodes:
        if is_fused(node):
            op_type, options = float_form(node)
            editor.replace(node.output[0], editor.g.op(op_type, *map(as_float, operands(node)), **options))
        elif node.op_type in QUANTISERS and node.input[0] in probe.live:
            editor.replace(node.output[0], editor.tensor(node.input[0]).apply("Identity"))


def _nearest(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    index = np.searchsorted((known[1:] + known[:-1]) / 2, values)
    return np.where(np.abs(values - known[index]) <= _TOLERANCE, index, -1)


def _ends_convolution(probe: Probe, name: str) -> bool:
    """Whether `name` is a convolution's output, at most scaled and shifted by channel. Box bins' sum is not one."""
    node = probe.made_by.get(name)
    if node is None or len(probe.shape(name)) != 4:
        return False
    if node.op_type in CONVOLUTIONS:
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
