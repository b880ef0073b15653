"""From a written model, in any form that users hold one, to a session and the model's record."""

import os
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, expect
from nms_onnx.core.files import PathLike
from nms_onnx.spec.pairs import refuse_half
from nms_onnx.spec.record import KEY, Record, read_record

_OUR_OUTPUTS = {"num_dets", "det_boxes", "det_scores", "det_classes"}


class ModelSource(NamedTuple):
    """All that is needed to open a model again, from any folder or process."""

    model: Path | bytes
    data_folder: Path | None
    label: str

    @property
    def stamp(self) -> int | None:
        """Changes when the file does."""
        return self.model.stat().st_mtime_ns if isinstance(self.model, Path) and self.model.exists() else None


def source_of(model: Any, data_folder: PathLike | None) -> ModelSource:
    """`model` is a path, bytes, a ModelProto or what `append` returned. No onnx import is needed to tell."""
    expect("data_folder", data_folder, (str, os.PathLike, NoneType), "the path of a folder")
    refuse_address(model, data_folder)
    if hasattr(getattr(model, "model", None), "SerializeToString"):
        data_folder = data_folder or getattr(getattr(model, "loaded", None), "data_folder", None)
        model = model.model
    folder = None if data_folder is None else Path(data_folder).absolute()
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    if isinstance(model, bytes | bytearray | memoryview):
        return ModelSource(bytes(model), folder, "the model")
    expect("model", model, (str, os.PathLike), "a path, the bytes of a file, a ModelProto or the result of `append`")
    return ModelSource(Path(model).absolute(), folder, str(model))


def record_of(session: Any, label: str) -> Record:
    metadata = session.get_modelmeta().custom_metadata_map
    refuse_half(metadata, label)
    if KEY in metadata:
        return read_record(metadata, label)
    if {output.name for output in session.get_outputs()} == _OUR_OUTPUTS:
        cause = "has no nms-onnx metadata: another tool wrote it, or cut that. Run `nms-onnx append` on the original"
    else:
        cause = "was not written by nms-onnx. Run `nms-onnx append` on it, even if it has NMS inside or needs none"
    raise InputError(f"{label} {cause}, and use the file that this writes.")
