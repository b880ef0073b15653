"""What a model does after its last convolutions, found by experiment instead of by names or weights.

The graph is cut at those convolutions, and each is replaced by its own constant. An output value that equals one of
the constants is raw, one that equals its sigmoid is a probability, and one that changes from cell to cell has had a
grid added to it. Weights play no part, so trained, untrained and quantised models answer alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto, helper

from nms_onnx.importers.raw.shapes import Sample
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.layers import has_attention, last_convolutions
from nms_onnx.ir.quantisation import FloatTwins
from nms_onnx.ir.running import Feeds, SubgraphRunner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference.decode import sigmoid

_TOLERANCE = 6e-4  # of a float16 sigmoid
_MARKS = 23  # a prime, so that no grid's width hides a reordering


@dataclass(frozen=True)
class HeadResponse:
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
        return Sample(self.respond(list(self.constants)), is_response=True)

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


def measure_response(traced: TracedModel) -> HeadResponse | None:
    """None where the outputs do not come from convolutions alone, or pass through integers that cannot be undone."""
    (cuts, nodes), first = last_convolutions(traced), traced.runs[0]
    if not cuts or has_attention(traced, nodes):
        return None
    editor, static = Editor(traced.proto), first.values.keys() - traced.live
    kinds = {name: TensorProto.FLOAT16 if traced.types.get(name) == TensorProto.FLOAT16 else FLOAT for name in cuts}
    integers = [name for name in cuts if traced.made_by[name].op_type == "QLinearConv"]
    fed = {name: editor.cut(f"{name} (fed)" if name in integers else name, kinds[name]) for name in cuts}
    FloatTwins(editor, traced, nodes, {name: fed[name] for name in integers})  # rounding would blur the constants
    for name in static & {*traced.outputs, *(name for node in nodes for name in topology.reads(node))}:
        editor.replace(name, first.values[name])
    run = SubgraphRunner(traced, traced.outputs, other_feeds(traced.proto, first.batch), editor)
    if traced.input.name in run.inputs:
        return None
    # ONNX Runtime's optimiser can move a sigmoid into the convolution.
    squashed = {name for name in cuts if topology.attributes(traced.made_by[name]).get("activation") == b"Sigmoid"}

    def respond(values: list[np.ndarray]) -> Feeds:
        maps = {}
        for name, value in zip(cuts, values, strict=True):
            dtype = helper.tensor_dtype_to_np_dtype(kinds[name])
            maps[fed[name].name] = np.full(first.shapes[name], sigmoid(value) if name in squashed else value, dtype)
        return run(maps)

    # Another map's shape is not a source.
    sources = {x: topology.upstream(traced.made_by, [x], stop={*cuts, *static}) & set(cuts) for x in traced.outputs}
    repeats = frozenset(name for name, own in sources.items() if any(own < other for other in sources.values()))
    return HeadResponse(tuple(first.shapes[name] for name in cuts), respond, repeats)


def _nearest(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    index = np.searchsorted((known[1:] + known[:-1]) / 2, values)
    return np.where(np.abs(values - known[index]) <= _TOLERANCE, index, -1)
