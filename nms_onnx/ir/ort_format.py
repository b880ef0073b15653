"""ONNX Runtime's own .ort format, which its smaller builds for phones need. Such a model can be run, but not edited."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from nms_onnx.core.errors import InputError
from nms_onnx.core.sessions import is_ort_format, open_session
from nms_onnx.ir.editor import declare_value
from nms_onnx.ir.inputs import declared_shape
from nms_onnx.ir.loading import LoadedModel, Model, load

_CONVERTER = ("-m", "onnxruntime.tools.convert_onnx_models_to_ort", "--optimization_style", "Fixed")


@dataclass(frozen=True, kw_only=True)
class OrtModel(LoadedModel):
    """Its `proto` has no nodes. It holds the inputs, the outputs and the metadata, with zeros for optional inputs."""

    content: bytes = field(repr=False)

    def to_bytes(self) -> bytes:
        return self.content


class Converted(NamedTuple):
    model: OrtModel
    operators: str  # the list that ONNX Runtime's build script takes


def load_runnable(model: Model) -> LoadedModel:
    """As `load`, for commands that only run a model, and so take an .ort file too."""
    if isinstance(model, bytes) or not is_ort_format(model):
        return load(model)
    path = Path(model)  # type: ignore[arg-type]
    return _describe(path.read_bytes(), str(path), (path,))


def convert_to_ort(loaded: LoadedModel) -> Converted:
    """The converter runs in a process of its own, since it prints and configures logging."""
    with TemporaryDirectory(prefix="nms-onnx-") as folder:
        Path(folder, "model.onnx").write_bytes(loaded.to_bytes())
        command = [sys.executable, *_CONVERTER, "--target_platform", "arm", "--", "model.onnx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2][:600] or f"it ended with status {done.returncode}"
            raise InputError(
                f"ONNX Runtime cannot convert {loaded.label}: {cause}",
                f"Check that {Path(folder).parent} has room for two copies of it, or ship the .onnx file.",
            )
        (model,), (config,) = Path(folder).glob("*.ort"), Path(folder).glob("*.config")
        lines = [line for line in config.read_text().splitlines(keepends=True) if not line.startswith("#")]
        return Converted(_describe(model.read_bytes(), loaded.label, loaded.files), "".join(lines))


def _describe(content: bytes, label: str, files: tuple[Path, ...]) -> OrtModel:
    session, proto = open_session(content, threads=1, label=label), ModelProto()
    optional = [_declare(each) for each in session.get_overridable_initializers()]
    proto.graph.input.extend([*map(_declare, session.get_inputs()), *optional])
    proto.graph.output.extend(map(_declare, session.get_outputs()))
    for value in optional:
        kind = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        zeros = np.zeros([size or 0 for size in declared_shape(value)], kind)
        proto.graph.initializer.append(numpy_helper.from_array(zeros, value.name))
    helper.set_model_props(proto, session.get_modelmeta().custom_metadata_map)
    return OrtModel(proto, label, files, content=content)


def _declare(argument: Any) -> ValueInfoProto:
    kind = argument.type.removeprefix("tensor(").removesuffix(")").upper()
    return declare_value(argument.name, getattr(TensorProto, kind, TensorProto.UNDEFINED), argument.shape)
