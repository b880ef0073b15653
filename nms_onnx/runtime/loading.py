"""Opening a written model, in any form that users hold one, as a session and the model's record."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, expect
from nms_onnx.core.files import PathLike
from nms_onnx.core.process import keep_after_fork
from nms_onnx.core.sessions import open_session
from nms_onnx.spec.record import KEY, NETWORK_FILE, PAIR_KEY, POST_FILE, Record, check_pair, read_record, refuse_half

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


def open_model(model: PathLike | bytes, **options: Any) -> Any:
    """A session on a model, or on a folder from `split`."""
    if isinstance(model, bytes) or not Path(model, POST_FILE).is_file():
        return keep_after_fork(open_session(model, **options))
    return keep_after_fork(PairSession(Path(model), **options))


class PairSession:
    """As much of an ONNX Runtime session as Detector uses. The providers are the network's; post.onnx is on the CPU."""

    def __init__(self, folder: Path, **options: Any) -> None:
        self._network = open_session(folder / NETWORK_FILE, **options)
        self._post = open_session(folder / POST_FILE, threads=1)
        self._between = [output.name for output in self._network.get_outputs()]
        first, second = (each.get_modelmeta().custom_metadata_map for each in (self._network, self._post))
        check_pair(first, second, folder)
        self.get_outputs, self.get_providers = self._post.get_outputs, self._network.get_providers

    def get_inputs(self) -> list[Any]:
        return [*self._network.get_inputs(), *(x for x in self._post.get_inputs() if x.name not in self._between)]

    def get_modelmeta(self) -> Any:
        metadata = self._post.get_modelmeta().custom_metadata_map
        return SimpleNamespace(custom_metadata_map={key: value for key, value in metadata.items() if key != PAIR_KEY})

    def run(self, names: list[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        maps = self._network.run(None, _taken_by(self._network, feeds))
        return self._post.run(names, _taken_by(self._post, feeds) | dict(zip(self._between, maps, strict=True)))


def _taken_by(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    inputs = (*session.get_inputs(), *session.get_overridable_initializers())
    return {value.name: feeds[value.name] for value in inputs if value.name in feeds}
