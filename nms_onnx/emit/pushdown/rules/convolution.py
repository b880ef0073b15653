"""Convolutions that keep a map's size.

Before: Gather(cells) <- Conv(x)
After:  Gemm(each cell's neighbours among Gather(cells and their neighbours) <- x), for the wanted channels only

Where the gate wants some channels at every cell, a Conv of just those stays dense.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto, TensorProto

from nms_onnx.emit.pushdown.cells import Cells, MapCells
from nms_onnx.emit.pushdown.rules.grouped import along_axis
from nms_onnx.emit.pushdown.steps import Kernel, Steps
from nms_onnx.emit.pushdown.views import NoRule, View
from nms_onnx.ir.builder import FLOAT, Builder, Tensor
from nms_onnx.ir.quantisation import dequantiser_of
from nms_onnx.ir.topology import attributes
from nms_onnx.ir.tracing import TracedModel

if TYPE_CHECKING:
    from nms_onnx.emit.pushdown.lowering import Lowering


@dataclass(frozen=True)
class _Convolution:
    steps: Steps
    node: NodeProto
    source: View
    offsets: np.ndarray  # [taps,2]: (dy, dx) of each kernel position
    groups: int

    def parameters(self) -> tuple[np.ndarray, np.ndarray]:
        weights, bias = np.asarray(self.steps.constant(self.node, 1)), self.steps.constant(self.node, 2)
        return weights, np.zeros(len(weights), weights.dtype) if bias is None else bias

    def emit(self, lowering: "Lowering", wanted: np.ndarray, cells: Cells | None) -> Tensor:
        weights, bias = self.parameters()
        if not isinstance(cells, MapCells):
            return self._dense(lowering, weights, bias, wanted)
        # Work on whole groups, or on exactly the wanted channels where there is only one.
        per_group = len(weights) // self.groups
        used, place = np.unique(wanted // per_group, return_inverse=True)
        channels = wanted if self.groups == 1 else (used[:, None] * per_group + np.arange(per_group)).ravel()
        inputs = self.source.columns.reshape(self.groups, -1)[used]
        if self.offsets.any():
            wider, neighbours = cells.neighbours(self.offsets)
            patches = lowering.rows(inputs.ravel(), wider).pad([1, 0], [0, 0]).take(neighbours)  # row 0 is the padding
        else:
            patches = lowering.rows(inputs.ravel(), cells)
        values = _multiply(patches, weights[channels], bias[channels], len(used))
        return (
            values if self.groups == 1 else lowering.pick(values, place * per_group + wanted % per_group, len(channels))
        )

    def _dense(self, lowering: "Lowering", weights: np.ndarray, bias: np.ndarray, wanted: np.ndarray) -> Tensor:
        source = lowering.host_tensor(self.node.input[0])
        values = source.apply("Conv", weights[wanted], bias[wanted], **attributes(self.node))
        values = values if weights.dtype == np.float32 else values.cast(FLOAT)
        return lowering.table(values, self.source.with_axis(1, wanted[None]))


def _float32(g: Builder, weights: np.ndarray) -> Tensor:
    """Weights stay in the network's type in the file, and runtimes fold the Cast."""
    stored = g.constant(np.ascontiguousarray(weights))
    return stored if weights.dtype == np.float32 else stored.cast(FLOAT)


def _multiply(patches: Tensor, weights: np.ndarray, bias: np.ndarray, groups: int) -> Tensor:
    """[n,outputs] from `patches` [n,taps,inputs] and `weights` [outputs, inputs of a group, kh, kw]."""
    g, (outputs, inputs), taps = patches.g, weights.shape[:2], weights[0, 0].size
    matrices = weights.reshape(groups, -1, inputs, taps).transpose(0, 3, 2, 1)  # [groups,taps,inputs,outputs]
    if groups == 1:
        flat = patches if taps == 1 else patches.reshape(-1, taps * inputs)
        return flat.apply("Gemm", _float32(g, matrices.reshape(-1, outputs)), _float32(g, bias))
    if inputs == 1 and outputs == groups:  # depthwise
        products = patches.reshape(-1, taps, groups) * _float32(g, matrices.reshape(groups, taps).T)
        return products.sum(1, keep=False) + _float32(g, bias)
    by_group = patches.reshape(-1, taps, groups, inputs).transpose(2, 0, 1, 3).reshape(groups, -1, taps * inputs)
    products = by_group @ _float32(g, matrices.reshape(groups, taps * inputs, -1))
    return products.transpose(1, 0, 2).reshape(-1, outputs) + _float32(g, bias)


def _in_integers(traced: TracedModel, node: NodeProto) -> bool:
    """On x86, ONNX Runtime computes most convolutions of signed integers in float."""
    values, weights = (dequantiser_of(traced, name) for name in node.input[:2])
    return values is not None and weights is not None and traced.types.get(values.input[0]) == TensorProto.UINT8


def convolution(steps: Steps, node: NodeProto) -> list[View]:
    options, view = attributes(node), steps.as_map(node.input[0])
    weights, bias = np.asarray(steps.constant(node, 1)), steps.constant(node, 2)
    if weights.ndim != 4 or weights.dtype not in (np.float32, np.float16):
        raise NoRule("it is not a 2-D float convolution")
    if set(options.get("strides", [1])) != {1} or steps.shape(node.input[0])[2:] != steps.shape(node.output[0])[2:]:
        raise NoRule("it changes the map's size")
    groups, kernel = options.get("group", 1), np.array(weights.shape[2:])
    if not view.is_map:
        if groups != 1 or kernel.max() != 1:
            raise NoRule("its input is not a plain map")
        matrix, shift = weights[:, :, 0, 0].T.astype(np.float32), 0 if bias is None else bias.astype(np.float32)
        return [along_axis(steps, node, view, 1, len(weights), lambda values: values @ matrix + shift).view]

    dilations = np.array(options.get("dilations", [1, 1]))
    reach = (kernel - 1) * dilations
    automatic = {b"SAME_UPPER": reach // 2, b"SAME_LOWER": reach - reach // 2}
    before = automatic.get(options.get("auto_pad", b""), np.array(options.get("pads", [0, 0])[:2]))
    offsets = np.indices(tuple(kernel)).reshape(2, -1).T * dilations - before
    emit = _Convolution(steps, node, view, offsets, groups).emit
    step = steps.add(node.output[0], view.with_axis(1, np.arange(len(weights))[None]), [view.columns.ravel()], emit)
    step.kernel = Kernel(len(offsets), view.columns.size, len(weights), groups, _in_integers(steps.traced, node))
    return [step.view]
