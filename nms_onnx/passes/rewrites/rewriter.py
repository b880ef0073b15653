"""What the rewrites ask about a network, on top of the Editor that they change it with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.tracing import TracedModel


@dataclass(frozen=True)
class Convolution:
    """A two-dimensional Conv with stored float weights."""

    node: NodeProto
    weights: np.ndarray  # [outputs, inputs per group, height, width]
    bias: np.ndarray  # zeros if it has none
    options: dict[str, Any]

    @property
    def groups(self) -> int:
        return self.options.get("group", 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether each cell is computed from the same cell alone."""
        moves = any(self.options.get("pads", ())) or max(self.options.get("strides", [1])) > 1
        return self.weights.shape[2:] == (1, 1) and self.groups == 1 and not moves


class Rewriter(Editor):
    """`model` is the traced network after other rewrites. Since names keep their meaning, its shapes still hold."""

    def __init__(self, model: ModelProto, traced: TracedModel) -> None:
        super().__init__(model, "faster")
        self.traced = traced
        self.stored = traced.with_proto(model).stored  # a weight that is computed, as from bytes, should stay so
        self._readers = topology.readers(self.nodes)
        self._read_returned = {value.name for value in self.outputs}

    def of_type(self, *op_types: str) -> list[NodeProto]:
        return [node for node in self.nodes if node.op_type in op_types and node.domain in topology.STANDARD_DOMAINS]

    def maker(self, name: str, *op_types: str) -> NodeProto | None:
        node = self.made_by.get(name)
        return node if node is not None and node.op_type in op_types else None

    def readers(self, name: str) -> list[NodeProto]:
        """None are listed for an output, since it would have to be computed whatever became of them."""
        return [] if name in self._read_returned else self._readers[name]

    def only_reader(self, name: str, *op_types: str) -> NodeProto | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and readers[0].op_type in op_types else None

    def given(self, node: NodeProto, index: int, default: Any = None) -> Any:
        """A small input that is the same for every image, as a list or a number. None if it is not."""
        if not any(node.input[index : index + 1]):
            return default
        value = self.stored(node.input[index])
        value = self.traced.constant(node.input[index]) if value is None else value
        return None if value is None else value.tolist()

    def convolution(self, node: NodeProto | None) -> Convolution | None:
        if node is None or node.op_type != "Conv":
            return None
        weights = self.stored(node.input[1])
        if weights is None or weights.ndim != 4:
            return None
        bias = self.stored(node.input[2]) if any(node.input[2:]) else np.zeros(len(weights), weights.dtype)
        return None if bias is None else Convolution(node, weights, bias, topology.attributes(node))

    def convolve(self, like: Convolution, x: Tensor, weights: Any, bias: Any, **changed: Any) -> Tensor:
        """A convolution with the options and number type of `like`. `bias` may be None."""
        constants = [np.asarray(each, like.weights.dtype) for each in (weights, bias) if each is not None]
        return self.like(like.node, x, *constants, **changed)

    def slice_bounds(self, node: NodeProto) -> dict[int, range] | None:
        """For a Slice of a map, the indices that it takes along each axis that it names."""
        shape, starts, stops = self.traced.shape(node.input[0]), self.given(node, 1), self.given(node, 2)
        if len(shape) != 4 or starts is None or stops is None:
            return None
        axes, steps = self.given(node, 3, range(len(starts))), self.given(node, 4, [1] * len(starts))
        if axes is None or steps is None:
            return None
        bounds = zip(axes, starts, stops, steps, strict=True)
        return {axis % 4: range(shape[axis])[start:stop:step] for axis, start, stop, step in bounds}


def along_channels(node: NodeProto) -> bool:
    """For a Concat or a Split of maps."""
    return topology.attributes(node).get("axis", 0) in (1, -3)
