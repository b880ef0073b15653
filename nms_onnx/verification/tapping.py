"""Copies of a written model with its thresholds changed, or its inner tensors made outputs or inputs."""

from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto, TensorProto, helper, numpy_helper

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.editor import Editor, declared
from nms_onnx.spec import record as metadata
from nms_onnx.spec.record import Record


def stored_constant(model: ModelProto, name: str) -> TensorProto:
    tensor = next((tensor for tensor in model.graph.initializer if tensor.name == name), None)
    if tensor is None or tensor.data_type != TensorProto.FLOAT or len(tensor.dims) != 1:
        raise VerificationError(f"the threshold {name!r} that the metadata names is gone. Run `append` again.")
    return tensor


def capped(table: np.ndarray, conf: float) -> np.ndarray:
    """Per-class thresholds with none above `conf`. Classes that are left out stay out."""
    return np.where(np.isfinite(table), np.minimum(table, np.float32(conf)), table)


def with_confidence(model: ModelProto, record: Record, conf: float) -> ModelProto:
    """A copy whose confidence threshold is `conf`, with no class's own threshold above it."""
    editor = Editor(model)
    values = {record.taps.conf: np.array([conf], np.float32)}
    if name := record.taps.class_conf:
        values[name] = capped(numpy_helper.to_array(stored_constant(model, name)), conf)
    for name, array in values.items():
        editor.weights[stored_constant(model, name).name] = numpy_helper.from_array(array, name)
    editor.metadata[metadata.KEY] = metadata.encode(replace(record, settings=record.settings.at_confidence(conf)))
    return editor.finish()


def with_taps(model: ModelProto, outputs: Iterable[str], inputs: Iterable[str] = ()) -> ModelProto:
    """A copy that also returns the tensors `outputs`, and in which the constants `inputs` can be fed."""
    editor = Editor(model)
    for name in outputs:
        if name not in editor.made_by:
            raise VerificationError(f"the tensor {name!r} that the metadata names is gone. Run `append` again.")
        editor.expose([name])
    for name in inputs:
        if all(value.name != name for value in editor.inputs):
            editor.inputs.append(declared(name, TensorProto.FLOAT, stored_constant(model, name).dims))
    return editor.finish()


def from_candidates(model: ModelProto, candidates: Mapping[str, np.ndarray]) -> ModelProto:
    """The part of a model after its candidate tensors, which become inputs like the arrays given for them."""
    editor = Editor(model)
    for name, like in candidates.items():
        editor.cut(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)
    editor.set_outputs([output for output in editor.outputs if output.name not in ("mask_prototypes", "det_masks")])
    return editor.finish()
