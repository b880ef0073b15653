"""Adding a written model to a model repository of Triton Inference Server (docs/consumers.md)."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.text_encoding import CEscape
from onnx import ModelProto, TensorProto, ValueInfoProto

from nms_onnx.core import limits
from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.console import escape_controls
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike, atomic_writer
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declared_shape, required_inputs
from nms_onnx.ir.loading import LoadedModel, Model, load
from nms_onnx.ir.saving import save
from nms_onnx.ir.topology import metadata_of
from nms_onnx.spec.record import Record, read_record

_DEFAULT_BATCH = 8
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")  # it is both a folder and part of a URL
_TYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16", "BOOL": "BOOL"} | {
    f"{sign}INT{bits}": f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class TritonModel:
    name: str
    folder: Path
    max_batch: int  # 0: Triton passes each request on as it is
    why_unbatched: str | None


def write_triton_repository(
    model: Model, repository: PathLike, *, name: str | None = None, max_batch: int | None = None
) -> TritonModel:
    """Write the new folder `repository`/`name`, with the model, its config.pbtxt and its labels.

    Triton joins requests into batches of up to `max_batch`: by default 8 where the model allows it, else 0 for none.
    """
    refuse_address(repository)
    loaded = load(model)
    record = read_record(metadata_of(loaded.proto), loaded.label)
    name = _name_for(loaded) if name is None else name
    if not _NAME.fullmatch(name):
        raise InputError(
            Message("{--name} cannot be {!r}: expected letters, digits, '_', '.' and '-', such as detector.", name)
        )
    obstacle = why_unbatched(loaded.proto, record)
    if max_batch is None:
        max_batch = 0 if obstacle else _DEFAULT_BATCH
    if type(max_batch) is not int or not 0 <= max_batch <= limits.MAX_BATCH:
        raise InputError(
            Message("{--max-batch} cannot be {!r}: expected 0 to the limit of {:,}.", max_batch, limits.MAX_BATCH)
        )
    if max_batch and obstacle:
        raise InputError(Message("Triton cannot batch {}: {} Or leave out {--max-batch}.", loaded.label, obstacle))
    loaded = loaded.with_proto(without_scalar_inputs(loaded.proto))
    texts = {"config.pbtxt": config_text(loaded.proto, record, name, max_batch)}
    if record.names:
        texts["labels.txt"] = "".join(f"{escape_controls(each)}\n" for each in record.names)
    folder = Path(repository, name)
    _write_folder(folder, loaded, texts)
    return TritonModel(name, folder, max_batch, obstacle)


def _name_for(loaded: LoadedModel) -> str:
    stem = loaded.files[0].stem if loaded.files else ""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", stem).lstrip("_.-")[:128] or "detector"


def _write_folder(folder: Path, loaded: LoadedModel, texts: dict[str, str]) -> None:
    """The folder appears whole or not at all, since a running server may be watching the repository."""
    try:
        if folder.exists() or folder.is_symlink():
            raise InputError(
                Message("{} exists, and may hold your edits. Remove it, or choose another {--name}.", folder)
            )
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", folder.parent) as scratch:
            draft = Path(scratch, folder.name)  # `scratch` itself is private, and the server may be another user
            (draft / "1").mkdir(parents=True)
            save(loaded, draft / "1" / "model.onnx")
            for file, text in texts.items():
                with atomic_writer(draft / file, loaded.files) as stream:  # class names are as private as the model
                    stream.write(text.encode())
            draft.rename(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}. Give a writable folder with room.") from error


def why_unbatched(model: ModelProto, record: Record) -> str | None:
    """Why Triton cannot join requests to this model and what to change, or None if it can."""
    if record.settings.tile:
        return Message("a model with {--tile} takes one frame at a time.")
    if record.settings.fixed_camera:
        return Message("a model with {--fixed-camera True} takes one frame at a time.")
    if record.settings.crops:
        return Message("the rows of `det_crops` cannot be split by request. Write it with {--crops off}.")
    if record.settings.layout == "flat":
        return Message("the flat layout's rows cannot be split by request. Use {--layout tensors} or packed.")
    if record.settings.runtime_thresholds:
        return Message(
            "one threshold would serve every request in a batch. Write it without {--runtime-thresholds True}."
        )
    for name, option in record.settings.geometry_inputs.items():
        return Message("one `{}` would serve every request in a batch. Write it without {}.", name, option)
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
    lines = [f"name: {_quote(name)}", 'backend: "onnxruntime"', f"max_batch_size: {max_batch}"]
    for value in model.graph.input:
        optional = "" if value.name in required else " optional: true"
        lines.append(f"input {{ {_tensor(value, max_batch)}{optional} }}")
    # No label_filename: Triton would look up an output's positions in it, and ours are ranks, not classes.
    lines += [f"output {{ {_tensor(value, max_batch)} }}" for value in model.graph.output]
    if max_batch:
        lines.append("dynamic_batching { }")
    lines.append(f"instance_group {{ kind: {'KIND_AUTO' if record.settings.device.caps_candidates else 'KIND_CPU'} }}")
    if record.names:
        names = _quote(json.dumps(record.names))
        lines.append(f'parameters {{ key: "class_names" value {{ string_value: {names} }} }}')
    return "\n".join(lines) + "\n"


def _tensor(value: ValueInfoProto, max_batch: int) -> str:
    declared = value.type.tensor_type
    kind = next((ours for theirs, ours in _TYPES.items() if getattr(TensorProto, theirs) == declared.elem_type), None)
    if kind is None or not declared.HasField("shape"):
        raise InputError(f"Triton needs a numeric type and a rank for {value.name!r}. Export the model with both.")
    dims = [size or -1 for size in declared_shape(value)][1 if max_batch else 0 :]
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { }"  # Triton's way to say "only the batch axis"
    return f"name: {_quote(value.name)} data_type: TYPE_{kind} {shape}"


def _quote(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
