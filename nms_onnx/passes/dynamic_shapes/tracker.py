"""The state of one walk through a network: every tensor's axes so far, and the edits that free them."""

from typing import Any

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.dynamic_shapes.factors import (
    Axes,
    Axis,
    BatchSize,
    CannotResize,
    Lengths,
    MapSide,
    constant_axis,
    varies,
)
from nms_onnx.passes.dynamic_shapes.tables import Tables


class Tracker:
    def __init__(self, traced: TracedModel, size: bool, batch: bool, shift: dict[str, int] | None = None) -> None:
        """`size` and `batch` say which of the two may change."""
        self.traced, self.editor = traced, Editor(traced.proto, "sizes")
        self.readers = topology.readers(self.editor.nodes)
        first, network = traced.runs[0], traced.input
        self.lengths = Lengths(self.editor.g, network, first.size)
        self.tables = Tables(self.lengths, shift)
        self.places: dict[str, Axis] = {}  # tensors that hold indices into an axis that varies

        width, height = first.size
        images: Axis = (BatchSize(first.batch),) if batch else constant_axis(first.batch)
        image_axes: dict[str, Axis] = {
            "n": images,
            "c": constant_axis(network.channels),
            "w": (MapSide("w", 1, 0, width),) if size else (width,),
            "h": (MapSide("h", 1, 0, height),) if size else (height,),
        }
        self.known: dict[str, Axes] = {network.name: tuple(image_axes[axis] for axis in network.axes)}
        for name in filter(traced.follows_batch, traced.other_inputs):
            self.known[name] = (images, *self.axes(name)[1:])

    def axes(self, name: str) -> Axes:
        return self.known.get(name) or tuple(map(constant_axis, self.traced.shape(name)))

    def varies(self, name: str) -> bool:
        return any(map(varies, self.axes(name)))

    def shape(self, node: NodeProto) -> tuple[int, ...]:
        """Of the node's first output, as exported."""
        return self.traced.shape(node.output[0])

    def value(self, name: str) -> np.ndarray:
        """What a tensor that the pixels do not affect holds at the exported size."""
        if name in self.traced.live:
            raise CannotResize("its shapes depend on what it sees")
        value = self.traced.runs[0].values.get(name, self.traced.constant(name))
        if value is None:
            raise CannotResize("its grid is stored as rounded integers, which cover only the exported size")
        return value

    def option(self, node: NodeProto, name: str, index: int | None = None, default: Any = None) -> Any:
        """An attribute, or the input at `index` that later opsets have in its place."""
        if index is not None and any(node.input[index : index + 1]):
            return self.value(node.input[index]).tolist()
        return topology.attributes(node).get(name, default)

    def sides(self) -> list[MapSide]:
        axes = (axis for each in self.known.values() for axis in each)
        return list(dict.fromkeys(factor for axis in axes for factor in axis if isinstance(factor, MapSide)))

    def fit_table(self, node: NodeProto, index: int, axes: Axes, may_broadcast: bool) -> None:
        """Make the constant that `node` reads at `index` follow `axes`, if one of them varies."""
        if any(map(varies, axes)):
            self.editor.set_input(node, index, self.tables.compute(self.value(node.input[index]), axes, may_broadcast))
