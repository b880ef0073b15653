"""Reading a model and its external data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from nms_onnx.base.addresses import refuse_address
from nms_onnx.base.errors import InputError
from nms_onnx.base.exhaustion import raise_if_out_of_memory
from nms_onnx.base.files import PathLike
from nms_onnx.base.sessions import check_model_file, open_session
from nms_onnx.host.memory import release_freed_memory
from nms_onnx.ir import topology
from nms_onnx.ir.joining import joined
from nms_onnx.spec.pairs import NETWORK_FILE, PAIR_KEY, POST_FILE, check_pair
from nms_onnx.spec.record import KEY, Record, read_record

ONE_FILE_BYTES = 2**31 - 2**27  # a protobuf holds 2 GB, and our nodes need room
_SMALL_TENSOR_BYTES = 2**22


@dataclass(frozen=True)
class Host:
    """A private copy of a model. Only one too large for a single file leaves its big weights in `data_folder`."""

    proto: ModelProto
    label: str
    files: tuple[Path, ...] = ()
    data_folder: Path | None = None
    parked: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)  # see `parking`
    may_park: bool = False  # large weights that a change makes are parked too

    def with_proto(self, proto: ModelProto) -> "Host":
        return replace(self, proto=proto)

    def copy(self) -> "Host":
        return self.with_proto(topology.copy_of(self.proto))

    def array(self, tensor: TensorProto) -> np.ndarray | None:
        """A weight's value, unless it was too large to load."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        return self.parked.get(tensor.external_data[0].value)

    def unparked(self, tensor: TensorProto) -> TensorProto:
        """The weight with its values inside, if they are parked."""
        values = self.parked.get(tensor.external_data[0].value) if tensor.external_data else None
        return tensor if values is None else numpy_helper.from_array(values, tensor.name)

    def whole(self) -> "Host":
        """With its parked weights inside again."""
        if not self.parked:
            return replace(self, may_park=False)
        release_freed_memory()
        model = topology.copy_of(self.proto)
        for tensor in external_tensors(model):
            tensor.CopyFrom(self.unparked(tensor))
        return replace(self, proto=model, parked={}, may_park=False)

    def session(
        self, *, optimise: bool = True, providers: list[str] | None = None, keep_memory: bool = False
    ) -> ort.InferenceSession:
        """A session that can stand beside others: between runs it holds no cores and, unless asked, no memory."""
        if self.parked:
            release_freed_memory()
            inner = list(topology.all_graphs(self.proto.graph))[1:]
            if any(tensor.external_data for graph in inner for tensor in graph.initializer):
                whole = self.whole()  # a Loop's own weights cannot be supplied
                return whole.session(optimise=optimise, providers=providers, keep_memory=keep_memory)
        try:
            model = self.proto.SerializeToString()
            return open_session(
                model,
                optimise=optimise,
                providers=providers,
                data_folder=self.data_folder,
                keep_memory=keep_memory,
                weights=self._parked_by_name(),
            )
        except InputError as error:
            raise InputError(str(error).replace("the model", self.label, 1)) from error

    def _parked_by_name(self) -> dict[str, np.ndarray]:
        if not self.parked:
            return {}
        read = {name for node in self.proto.graph.node for name in topology.reads(node)}  # the runtime drops the rest
        tensors = (each for each in self.proto.graph.initializer if each.external_data and each.name in read)
        return {tensor.name: self.parked[tensor.external_data[0].value] for tensor in tensors}


@runtime_checkable
class HoldsModel(Protocol):
    """What `append` and `build` return."""

    @property
    def host(self) -> Host: ...


Model = PathLike | ModelProto | HoldsModel


@dataclass(frozen=True)
class ByteRange:
    """Where an external tensor's bytes lie."""

    file: Path
    offset: int
    length: int

    def read(self) -> bytes:
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.offset)
                return stream.read(self.length)
        except OSError as error:
            raise InputError(f"cannot read the external data {self.file}: {error.strerror}.") from error


def load(model: Model) -> Host:
    if isinstance(model, HoldsModel):
        return model.host.copy()
    if isinstance(model, ModelProto):
        if external_tensors(model):
            raise InputError("the ModelProto's external data is not loaded. Pass the model's path instead.")
        return _checked(Host(topology.copy_of(model), "the model"))
    if not isinstance(model, str) and not hasattr(model, "__fspath__"):
        raise InputError(f"a model is a path, a ModelProto or a result of `append`, not {type(model).__name__}.")
    refuse_address(model)
    if Path(model, POST_FILE).is_file():
        return _load_pair(Path(model))
    return _load_file(Path(model))


def _load_pair(folder: Path) -> Host:
    """The two models that `split` wrote, as one."""
    network, post = _load_file(folder / NETWORK_FILE), _load_file(folder / POST_FILE)
    metadata = topology.metadata_of(post.proto)
    check_pair(topology.metadata_of(network.proto), metadata, folder)
    whole = joined(network.proto, post.proto)
    helper.set_model_props(whole, {key: value for key, value in metadata.items() if key != PAIR_KEY})
    return Host(whole, str(folder), network.files + post.files)


def _load_file(path: Path) -> Host:
    check_model_file(path)
    try:
        if path.stat().st_size >= 2**31:
            raise DecodeError
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise_if_out_of_memory(error)
        raise InputError(f"{path} is not an ONNX model, or it is truncated. Export or download it again.") from error
    outside = [(tensor, byte_range_of(tensor, path)) for tensor in external_tensors(proto)]
    fits = path.stat().st_size + sum(stored.length for _, stored in outside) <= ONE_FILE_BYTES
    room = ONE_FILE_BYTES if fits else ONE_FILE_BYTES // 8
    for tensor, stored in sorted(outside, key=lambda pair: pair[1].length):
        room -= stored.length
        if fits or (stored.length <= _SMALL_TENSOR_BYTES and room >= 0):
            tensor.raw_data = stored.read()
            tensor.ClearField("data_location")
            del tensor.external_data[:]
    files = (path, *{stored.file for _, stored in outside})
    return _checked(Host(proto, str(path), files, None if fits else path.absolute().parent))


def load_written(model: Model) -> tuple[Host, Record]:
    """A model that nms-onnx wrote, and what it records about itself."""
    host = load(model)
    return host, read_record(topology.metadata_of(host.proto), host.label)


def stored_record(host: Host) -> Record | None:
    """What a model records about itself, or None if nms-onnx did not write it."""
    metadata = topology.metadata_of(host.proto)
    return read_record(metadata, host.label) if KEY in metadata else None


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in topology.all_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def byte_range_of(tensor: TensorProto, model_path: Path) -> ByteRange:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))
    try:
        file = (model_path.parent / location).resolve()
        # A download cache links the model and its data into one other folder.
        if not any(map(file.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))):
            raise InputError(
                f"{model_path} points to external data outside its folder: {location!r}. "
                "Export it again with the data beside it."
            )
        if not file.is_file():
            raise InputError(f"{model_path} needs the external data file {location!r}. Put it in the same folder.")
        size, offset = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"{model_path} describes its external data wrongly: {error}. Export it again.") from error
    if min(offset, length) < 0 or offset + length > size:
        raise InputError(f"the external data file {file} is truncated. Copy or download it again.")
    return ByteRange(file, offset, length)


def _checked(host: Host) -> Host:
    graph = host.proto.graph
    if not (graph.node and graph.input and graph.output and topology.opset_of(host.proto)):
        raise InputError(f"{host.label} is not a complete ONNX model; it may be truncated. Export it again.")
    texts = [*topology.all_names(graph), *(value.name for value in graph.output)]
    texts += [text for node in topology.all_nodes(host.proto) for text in (node.op_type, node.domain, *node.input)]
    texts += [text for entry in host.proto.metadata_props for text in (entry.key, entry.value)]
    if any(isinstance(text, bytes) for text in texts):  # protobuf's way of saying that text is not UTF-8
        raise InputError(f"{host.label} is damaged: a name in it is not UTF-8. Export or download it again.")
    return host
