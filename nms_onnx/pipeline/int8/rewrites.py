"""Exact rewrites of a float network that suit ONNX Runtime's integer kernels on a CPU.

Those kernels hold maps channels last. So the Transposes written here cancel, and the Reshapes copy nothing.
"""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.rewrites.rewriter import Convolution, Rewriter
from nms_onnx.passes.runner import PassResult
from nms_onnx.pipeline.int8.choice import CLIPPERS

_INPUT_BLOCK = 4  # the integer dot-product instructions take four input channels at a time,
OUTPUT_BLOCK = 16  # and fill a register with sixteen output channels


class ForIntegerKernels:
    """A pass over the nodes that will be int8. `starts` then names new tensors whose nodes should be int8 too."""

    def __init__(self, chosen: Sequence[NodeProto], scoring: Collection[str], whole_strides: bool) -> None:
        """`scoring` are the last convolutions that stay dense. With `whole_strides`, no free size is an odd one."""
        self._chosen = {node.output[0] for node in chosen}
        self._scoring, self._whole_strides = scoring, whole_strides
        self.starts: set[str] = set()

    def __call__(self, traced: TracedModel) -> PassResult | None:
        m = Rewriter(traced.proto, traced)
        for node in m.of_type("Conv", "Resize"):
            name = node.output[0]
            conv = m.convolution(node)
            if conv is None:
                if name in self._chosen and _repeats_cells(m, node):
                    m.replace(name, _enlarge_by_gathering(m, node))
            elif name in self._chosen and conv.groups == 1:
                self._fill_blocks(m, conv)
            elif name in self._scoring and node.input[0] in self._chosen:
                self._as_matrix_product(m, conv)
        return PassResult(m.finish()) if m.g.nodes else None

    def _fill_blocks(self, m: Rewriter, conv: Convolution) -> None:
        outputs, inputs, _, width = conv.weights.shape
        if width == 1 or (inputs % _INPUT_BLOCK == 0 and outputs >= OUTPUT_BLOCK):
            return
        x = m.tensor(conv.node.input[0])
        together = 2 * conv.options.get("strides", [1, 1])[1]  # input cells for two output cells
        if together * inputs % _INPUT_BLOCK == 0 and self._can_pair(m.traced, conv, together):
            first = x.transpose(0, 2, 3, 1)
            result, paired = conv.node.output[0], _two_cells_at_once(m, conv, first, together)
            activation = m.only_reader(result, *CLIPPERS)
            if activation is not None:  # it must follow the convolution directly, to become part of it
                result, paired = activation.output[0], m.like(activation, paired, *map(m.tensor, activation.input[1:]))
            m.replace(result, paired.transpose(0, 2, 3, 1).reshape(0, 0, -1, outputs).transpose(0, 3, 1, 2))
        elif inputs == 3:
            # Unlike Pad, Gather is an operator that every release of ONNX Runtime runs on the integers themselves.
            first = x.take([0, 1, 2, 2], 1)
            weights = np.pad(conv.weights, [(0, 0), (0, 1), (0, 0), (0, 0)])
            m.replace(conv.node.output[0], m.convolve(conv, first, weights, conv.bias))
        else:
            return
        self.starts.add(first.name)

    def _can_pair(self, traced: TracedModel, conv: Convolution, together: int) -> bool:
        if max(conv.options.get("dilations", [1])) > 1 or conv.options.get("auto_pad", b"NOTSET") != b"NOTSET":
            return False
        network, first = traced.input, traced.runs[0]
        before, after = first.shapes[conv.node.input[0]][3], first.shapes[conv.node.output[0]][3]
        if before % together or after * together != before * 2:
            return False
        if not network.free_size:
            return True
        pixels = first.size[0] // before * together  # of the image, in `together` cells
        strides = (network.size[0], network.stride or network.size[0])
        return self._whole_strides and first.size[0] % before == 0 and not any(each % pixels for each in strides)

    def _as_matrix_product(self, m: Rewriter, conv: Convolution) -> None:
        """An integer MatMul can give floats, unlike an integer Conv, so the scores are not rounded."""
        if conv.is_pointwise and len(conv.weights) >= OUTPUT_BLOCK:
            product = m.tensor(conv.node.input[0]).transpose(0, 2, 3, 1) @ conv.weights[:, :, 0, 0].T
            bias = conv.bias.reshape(1, 1, 1, -1)  # with a plain vector, ONNX Runtime would make a float Gemm of both
            m.replace(conv.node.output[0], (product + bias).transpose(0, 3, 1, 2))
            self.starts.add(product.name)


def _two_cells_at_once(m: Rewriter, conv: Convolution, channels_last: Tensor, together: int) -> Tensor:
    """The convolution on a map whose rows are read `together` cells at a time, which gives two cells at a time."""
    outputs, inputs, height, width = conv.weights.shape
    top, left, bottom, _ = conv.options.get("pads", [0, 0, 0, 0])
    stride, before = together // 2, -(-left // together)
    first = before * together - left  # where the first cell's kernel starts
    taps = -(-(first + stride + width) // together)
    wide = np.zeros((2, outputs, inputs, height, taps * together), conv.weights.dtype)
    wide[0, ..., first : first + width] = conv.weights
    wide[1, ..., first + stride : first + stride + width] = conv.weights
    by_cell = wide.reshape(2 * outputs, inputs, height, taps, together).transpose(0, 4, 1, 2, 3)
    return m.convolve(
        conv,
        channels_last.reshape(0, 0, -1, together * inputs).transpose(0, 3, 1, 2),
        by_cell.reshape(2 * outputs, together * inputs, height, taps),
        np.tile(conv.bias, 2),
        kernel_shape=None,
        strides=[conv.options.get("strides", [1, 1])[0], 1],
        pads=[top, before, bottom, taps - 1 - before],
    )


def _enlarge_by_gathering(m: Rewriter, resize: NodeProto) -> Tensor:
    """Resize copies a byte at a time, and Gather a whole cell or row. No node here needs to know the map's size."""
    (_, channels, height, width), after = m.traced.shape(resize.input[0]), m.traced.shape(resize.output[0])
    cells = m.tensor(resize.input[0]).transpose(0, 2, 3, 1).reshape(0, 0, 0, 1, channels)
    rows = cells.take([0] * (after[3] // width), 3).reshape(0, 0, 1, -1, channels)
    repeated = rows.take([0] * (after[2] // height), 2).reshape(0, -1, 1, 0, 0)
    return repeated.reshape(0, 0, -1, channels).transpose(0, 3, 1, 2)


def _repeats_cells(m: Rewriter, node: NodeProto) -> bool:
    """Whether `node` doubles a map, or multiplies it by another whole number, as PyTorch exports that."""
    if node.op_type != "Resize" or len(m.traced.shape(node.input[0])) != 4:
        return False
    options = topology.attributes(node)
    modes = [options.get(key) for key in ("coordinate_transformation_mode", "nearest_mode")]
    if options.get("mode", b"nearest") != b"nearest" or modes != [b"asymmetric", b"floor"]:
        return False
    factors = {tuple(np.divide(run.shapes[node.output[0]], run.shapes[node.input[0]])) for run in m.traced.runs}
    scales = m.given(node, 2, []) or list(min(factors))
    return factors == {tuple(scales)} and scales[:2] == [1, 1] and not any(scale % 1 for scale in scales)
