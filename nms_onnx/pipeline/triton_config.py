"""A model's config.pbtxt for Triton. It is complete, since Triton would take any free first axis for a batch."""

import json

from google.protobuf.text_encoding import CEscape
from onnx import ModelProto, TensorProto, ValueInfoProto

from nms_onnx.core.errors import InputError, Message
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declared_shape, required_inputs
from nms_onnx.spec.record import Record

_TYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16", "BOOL": "BOOL"} | {
    f"{sign}INT{bits}": f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}


def why_unbatched(model: ModelProto, record: Record) -> str | None:
    """Why Triton cannot join requests to this model and what to change, or None if it can."""
    if record.settings.tile:
        return Message("a model with {--tile} takes one frame at a time.")
    if record.settings.layout == "flat":
        return Message("the flat layout's rows cannot be split by request. Use {--layout tensors} or packed.")
    if record.settings.runtime_thresholds:
        return Message(
            "one threshold would serve every request in a batch. Write it without {--runtime-thresholds True}."
        )
    if record.input and record.input.batch and record.settings.device.needs_constant_shapes:
        return Message(
            "{--target=} fixes the batch. Write it with {--target gpu} {--batch free}.", record.settings.target
        )
    if record.input and record.input.batch:
        return Message("its batch is fixed at {}. Run `nms-onnx append` on it with {--batch free}.", record.input.batch)
    for value in (*model.graph.input, *model.graph.output):
        if declared_shape(value)[:1] != [None]:
            advice = "Export the model with one" if record.input else Message("Run `nms-onnx build` without {--shape}")
            return f"{value.name!r} has no free batch axis. " + advice + "."
    return None


def without_scalar_inputs(model: ModelProto) -> ModelProto:
    """The model, taking each scalar as a vector of one. Triton can send no other to a model that it does not batch."""
    scalars = [x for x in required_inputs(model) if x.type.tensor_type.HasField("shape") and not declared_shape(x)]
    if not scalars:
        return model
    editor = Editor(model)
    for value in scalars:
        vector = editor.cut(editor.g.fresh_name("vector"), value.type.tensor_type.elem_type, [1])
        editor.replace(value.name, vector.squeeze(0))
        editor.rename({value.name: editor.g.fresh_name("scalar"), vector.name: value.name})
    return editor.finish()


def config_text(model: ModelProto, record: Record, name: str, max_batch: int) -> str:
    required = {value.name for value in required_inputs(model)}
    lines = [f"name: {_quoted(name)}", 'backend: "onnxruntime"', f"max_batch_size: {max_batch}"]
    for value in model.graph.input:
        optional = "" if value.name in required else " optional: true"
        lines.append(f"input {{ {_tensor(value, max_batch)}{optional} }}")
    # No label_filename: Triton would look up an output's positions in it, and ours are ranks, not classes.
    lines += [f"output {{ {_tensor(value, max_batch)} }}" for value in model.graph.output]
    if max_batch:
        lines.append("dynamic_batching { }")
    lines.append(f"instance_group {{ kind: {'KIND_CPU' if record.settings.target == 'cpu' else 'KIND_AUTO'} }}")
    if record.names:
        names = _quoted(json.dumps(record.names))
        lines.append(f'parameters {{ key: "class_names" value {{ string_value: {names} }} }}')
    return "\n".join(lines) + "\n"


def _tensor(value: ValueInfoProto, max_batch: int) -> str:
    declared = value.type.tensor_type
    kind = next((ours for theirs, ours in _TYPES.items() if getattr(TensorProto, theirs) == declared.elem_type), None)
    if kind is None or not declared.HasField("shape"):
        raise InputError(f"Triton needs a numeric type and a rank for {value.name!r}. Export the model with both.")
    dims = [size or -1 for size in declared_shape(value)][1 if max_batch else 0 :]
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { }"  # Triton's way to say "only the batch axis"
    return f"name: {_quoted(value.name)} data_type: TYPE_{kind} {shape}"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
