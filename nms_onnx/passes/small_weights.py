"""Storing the layers' float weights in a narrower type. Runtimes widen them once, as they load the model.

Before: Conv(x, float weights)
After:  Conv(x, (Cast(bytes) + lowest) * step) where they are whole multiples of a step, or Conv(x, Cast(float16))
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, INT32, Builder, Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import FLOAT_LAYERS, RESHAPERS

_LEAST_VALUES = 512  # fewer would not pay for the nodes
_FLOAT32_ROUNDING = 3e-7  # relative: two roundings
_FLOAT16_ROUNDING = 2.0**-10  # relative, by root mean square. Only values outside its range lose more.


class _Bytes(NamedTuple):
    counts: np.ndarray  # uint8
    lowest: np.ndarray
    step: np.ndarray


def store_as_bytes(model: ModelProto) -> ModelProto:
    """For a model that was made from an int8 file. No weight moves by more than float32's own rounding."""

    def encode(g: Builder, weights: np.ndarray) -> Tensor | None:
        stored = next(_as_bytes(weights), None)
        # OpenVINO takes a direct Cast of bytes to float as leave to round the activations too.
        return stored and (g.constant(stored.counts).cast(INT32) + stored.lowest).cast(FLOAT) * stored.step

    return _store(model, encode)


def store_as_float16(model: ModelProto) -> ModelProto:
    """Weights that are too large or too small for float16 stay as they are."""

    def encode(g: Builder, weights: np.ndarray) -> Tensor | None:
        return g.constant(weights.astype(np.float16)).cast(FLOAT) if fits_float16(weights) else None

    return _store(model, encode)


def fits_float16(values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        error = np.linalg.norm((values.astype(np.float16) - values).ravel())
        return bool(error <= _FLOAT16_ROUNDING * np.linalg.norm(values.ravel()) and np.isfinite(error))


def list_float_weights(model: LoadedModel) -> Iterator[tuple[str, np.ndarray]]:
    """The name and values of each large float32 constant that a layer of the outer graph multiplies by."""
    names = {}
    for node in model.proto.graph.node:
        for name in node.input[:2] if node.op_type in FLOAT_LAYERS else ():
            while name in model.made_by and model.made_by[name].op_type in RESHAPERS:
                name = model.made_by[name].input[0]
            names[name] = model.stored(name)
    for name, values in names.items():
        if values is not None and values.dtype == np.float32 and values.size >= _LEAST_VALUES:
            yield name, values


def _store(model: ModelProto, encode: Callable[[Builder, np.ndarray], Tensor | None]) -> ModelProto:
    editor = Editor(model, "weights")
    bodies = [body for node in editor.nodes for body in topology.subgraphs(node) if body.initializer]
    for body in bodies:  # a tiled model keeps its network in a Loop
        body.CopyFrom(_store(ModelProto(graph=body, opset_import=model.opset_import), encode).graph)
    for name, weights in list_float_weights(LoadedModel(model, "the model")):
        if (stored := encode(editor.g, weights)) is not None:
            editor.replace(name, stored)
    return editor.finish() if editor.g.nodes or bodies else model


def _as_bytes(weights: np.ndarray) -> Iterator[_Bytes]:
    """The forms that hold `weights`: with one step for all, or one for each index of an axis."""
    if not np.isfinite(weights).all():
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
