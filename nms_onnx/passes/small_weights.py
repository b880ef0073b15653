"""Storing float weights as the bytes that they came from, however they were cut up or turned on the way.

Before: Conv(x, float weights that are whole multiples of a step)
After:  Conv(x, (Cast(bytes) + lowest) * step), which runtimes compute once, as they load the model
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, INT32
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.operators import FLOAT_LAYERS

_LEAST_VALUES = 512  # fewer would not pay for the nodes
_FLOAT32_ROUNDING = 3e-7  # relative: two roundings


class _Bytes(NamedTuple):
    counts: np.ndarray  # uint8
    lowest: np.ndarray
    step: np.ndarray


def store_as_bytes(model: ModelProto) -> ModelProto:
    """For a model that was made from an int8 file. No weight moves by more than float32's own rounding."""
    editor = Editor(model, "weights")
    bodies = [body for node in editor.nodes for body in topology.subgraphs(node) if body.initializer]
    for body in bodies:  # a tiled model keeps its network in a Loop
        body.CopyFrom(store_as_bytes(ModelProto(graph=body, opset_import=model.opset_import)).graph)
    names = dict.fromkeys(node.input[1] for node in editor.nodes if node.op_type in FLOAT_LAYERS)
    for name in names:
        tensor = editor.weights.get(name)
        if tensor is None or tensor.data_type != FLOAT or tensor.data_location == TensorProto.EXTERNAL:
            continue
        stored = next(_as_bytes(editor.array(name)), None)
        if stored is not None:
            # OpenVINO takes a direct Cast of bytes to float as leave to round the activations too.
            multiples = editor.g.constant(stored.counts).cast(INT32) + stored.lowest
            editor.replace(name, multiples.cast(FLOAT) * stored.step)
    return editor.finish() if editor.g.nodes or bodies else model


def _as_bytes(weights: np.ndarray) -> Iterator[_Bytes]:
    """The forms that hold `weights`: with one step for all, or one for each index of an axis."""
    if weights.size < _LEAST_VALUES or not np.isfinite(weights).all():
        return
    for axis in (None, *range(weights.ndim)[:2]):
        others = tuple(each for each in range(weights.ndim) if each != axis)
        rows = (
            weights.reshape(1, -1) if axis is None else np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
        )
        step = np.expand_dims(_steps(rows).reshape(() if axis is None else -1), others)
        multiples = np.rint(weights / step)
        lowest = multiples.min(others, keepdims=True)
        fits = (multiples - lowest).max() <= 255 and step.size * 8 < weights.size
        if fits and np.allclose(multiples * step, weights, _FLOAT32_ROUNDING, 0):
            yield _Bytes((multiples - lowest).astype(np.uint8), lowest.astype(np.int32), step)


def _steps(rows: np.ndarray) -> np.ndarray:
    """For each row, the least gap between its magnitudes, made precise by the largest of them."""
    sizes = np.sort(np.abs(rows), axis=1)
    gaps = np.diff(sizes, axis=1, prepend=0)
    largest = sizes[:, -1].astype(np.float64)
    least = np.where(gaps > 0, gaps, np.inf).min(axis=1)
    count = np.maximum(np.rint(largest / least), 1)
    return np.where(largest > 0, largest / count, 1).astype(np.float32)
