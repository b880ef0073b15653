"""Copies of a written model with its thresholds changed, or its inner tensors made outputs or inputs."""

from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto, TensorProto, helper, numpy_helper

from nms_onnx.base.errors import VerificationError
from nms_onnx.ir import topology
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
    copy = topology.copy_of(model)
    stored_constant(copy, record.taps.conf).CopyFrom(
        numpy_helper.from_array(np.array([conf], np.float32), record.taps.conf)
    )
    if name := record.taps.class_conf:
        table = stored_constant(copy, name)
        table.CopyFrom(numpy_helper.from_array(capped(numpy_helper.to_array(table), conf), name))
    changed = replace(record, settings=record.settings.at_confidence(conf))
    helper.set_model_props(copy, topology.metadata_of(copy) | {metadata.KEY: metadata.encode(changed)})
    return copy


def with_taps(model: ModelProto, outputs: Iterable[str], inputs: Iterable[str] = ()) -> ModelProto:
    """A copy that also returns the tensors `outputs`, and in which the constants `inputs` can be fed."""
    copy = topology.copy_of(model)
    graph, made = copy.graph, topology.producers(copy.graph.node)
    for name in dict.fromkeys(outputs):
        if name not in made:
            raise VerificationError(f"the tensor {name!r} that the metadata names is gone. Run `append` again.")
        if all(output.name != name for output in graph.output):
            graph.output.add(name=name)
    for name in inputs:
        if all(value.name != name for value in graph.input):
            graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, stored_constant(copy, name).dims))
    return copy


def from_candidates(model: ModelProto, candidates: Mapping[str, np.ndarray]) -> ModelProto:
    """The part of a model after its candidate tensors, which become inputs like the arrays given for them."""
    copy = topology.copy_of(model)
    graph = copy.graph
    for node in graph.node:
        node.output[:] = [f"{name} (unused)" if name in candidates else name for name in node.output]
    for name, like in candidates.items():
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape))
    outputs = [output for output in graph.output if output.name != "mask_prototypes"]
    graph.ClearField("output")
    graph.output.extend(outputs)
    topology.prune(graph)
    return topology.copy_of(copy)  # a copy holds no memory for what was removed
