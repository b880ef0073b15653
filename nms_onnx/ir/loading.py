"""Reading a model and its external data."""

import ctypes
import gc
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import numpy as np
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError
from nms_onnx.core.files import PathLike
from nms_onnx.core.out_of_memory import raise_if_out_of_memory
from nms_onnx.core.sessions import check_model_file, is_ort_format, open_session
from nms_onnx.ir import topology
from nms_onnx.ir.editor import join_models
from nms_onnx.ir.operators import RESHAPERS
from nms_onnx.spec.record import KEY, NETWORK_FILE, PAIR_KEY, POST_FILE, Record, check_pair, read_record

InputValue = Callable[[int, tuple[int, int]], np.ndarray]  # for a batch, and a size as (width, height)

ONE_FILE_BYTES = 2**31 - 2**27  # a protobuf holds 2 GB, and our nodes need room
_SMALL_TENSOR_BYTES = 2**22
_SATURATING = ("QLinearConv", "QLinearMatMul", "MatMulInteger", "QGemm")  # only the optimiser makes these exact


@dataclass(frozen=True)
class LoadedModel:
    """A private copy of a model. Only one too large for a single file leaves its big weights in `data_folder`."""

    proto: ModelProto = field(repr=False)
    label: str  # names it in messages
    files: tuple[Path, ...] = ()
    data_folder: Path | None = None
    arrays: Mapping[str, np.ndarray] | None = field(default=None, repr=False)  # see external_weights.py
    notes: tuple[str, ...] = ()  # on what passes have changed, for the summary
    removed_inputs: Mapping[str, InputValue] = field(default_factory=dict)  # with the values that took their place
    inexact: str | None = None  # why a pass has made its results differ from those of the user's file

    def with_proto(self, proto: ModelProto) -> "LoadedModel":
        """Another graph that comes from the same files. It is not traced, even if this one is."""
        return LoadedModel(proto, *(getattr(self, each.name) for each in fields(LoadedModel)[1:]))

    def to_bytes(self) -> bytes:
        """The file that a runtime opens."""
        return self.proto.SerializeToString()

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    @cached_property
    def made_by(self) -> dict[str, NodeProto]:
        return topology.producers(self.proto.graph.node)

    @cached_property
    def weights(self) -> dict[str, TensorProto]:
        return {tensor.name: tensor for tensor in self.proto.graph.initializer}

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.proto.graph.output]

    @property
    def metadata(self) -> dict[str, str]:
        return topology.metadata_of(self.proto)

    @cached_property
    def _sources(self) -> dict[str, TensorProto | NodeProto]:
        """The weight or node behind each name, also inside an If or a Loop."""
        weights = {each.name: each for graph in topology.all_graphs(self.proto.graph) for each in graph.initializer}
        return {**topology.producers(topology.all_nodes(self.proto)), **weights}

    @property
    def convolves_signed_integers(self) -> bool:
        """Whether a QLinearConv reads signed activations. Those cannot saturate, and fail to load with `exact_int8`."""
        zeros = (self.stored(node.input[2]) for node in self.made_by.values() if node.op_type == "QLinearConv")
        return any(zero is not None and zero.dtype == np.int8 for zero in zeros)

    def stored(self, name: str, through: Collection[str] = ("Identity",)) -> np.ndarray | None:
        """The value of a weight or a Constant node, looking past the operators `through`. None for any other tensor."""
        source = self._sources.get(name)
        if isinstance(source, NodeProto) and source.op_type == "Constant":
            value = helper.get_attribute_value(source.attribute[0])
            return self.array(value) if isinstance(value, TensorProto) else np.array(value)
        if isinstance(source, NodeProto):
            return self.stored(source.input[0], through) if source.op_type in through else None
        return None if source is None else self.array(source)

    def constant(self, name: str) -> np.ndarray | None:
        """The tensor's value, if no input can change it and it is at hand."""
        return self.stored(name)

    def number(self, name: str) -> float | None:
        return as_number(self.stored(name, (*RESHAPERS, "Cast")))

    def array(self, tensor: TensorProto) -> np.ndarray | None:
        """A weight's value, unless it was too large to load."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        return (self.arrays or {}).get(tensor.external_data[0].value)

    def inline_tensor(self, tensor: TensorProto) -> TensorProto:
        """The weight with its values inside, if they are among `arrays`."""
        values = self.array(tensor) if tensor.external_data else None
        return tensor if values is None else numpy_helper.from_array(values, tensor.name)

    def inline_weights(self) -> "LoadedModel":
        """This model with all of `arrays` inside its graph again."""
        model = self.proto
        if self.arrays:
            release_freed_memory()
            model = topology.copy_of(model)
            for tensor in external_tensors(model):
                tensor.CopyFrom(self.inline_tensor(tensor))
        return replace(self.with_proto(model), arrays=None)

    def session(
        self, *, optimise: bool = True, providers: list[str] | None = None, keep_memory: bool = False
    ) -> ort.InferenceSession:
        """A session whose int8 results are the same on every CPU. Unless asked, it holds no memory between runs."""
        graph, arrays = self.proto.graph, {}
        if self.arrays:
            release_freed_memory()
            if any(each.external_data for inner in list(topology.all_graphs(graph))[1:] for each in inner.initializer):
                whole = self.inline_weights()  # a Loop's own weights cannot be supplied as arrays
                return whole.session(optimise=optimise, providers=providers, keep_memory=keep_memory)
            read = {name for node in graph.node for name in topology.reads(node)}  # the runtime drops the rest
            arrays = {x.name: self.array(x) for x in graph.initializer if x.external_data and x.name in read}
        return open_session(
            self.proto.SerializeToString(),
            optimise=optimise or any(node.op_type in _SATURATING for node in graph.node),
            providers=providers,
            data_folder=self.data_folder,
            keep_memory=keep_memory,
            weights=arrays,
            exact_int8=not self.convolves_signed_integers,
            label=self.label,
        )


@runtime_checkable
class HoldsModel(Protocol):
    """What `append` and `build` return."""

    @property
    def loaded(self) -> LoadedModel: ...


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


def load(model: Model) -> LoadedModel:
    if isinstance(model, HoldsModel):
        return model.loaded.with_proto(topology.copy_of(model.loaded.proto))
    if isinstance(model, ModelProto):
        if external_tensors(model):
            raise InputError("the ModelProto's external data is not loaded. Pass the model's path instead.")
        return _check_complete(LoadedModel(topology.copy_of(model), "the model"))
    if not isinstance(model, str) and not hasattr(model, "__fspath__"):
        raise InputError(f"a model is a path, a ModelProto or a result of `append`, not {type(model).__name__}.")
    refuse_address(model)
    if Path(model, POST_FILE).is_file():
        return _load_pair(Path(model))
    return _load_file(Path(model))


def _load_pair(folder: Path) -> LoadedModel:
    """The two models that `split` wrote, as one."""
    network, post = _load_file(folder / NETWORK_FILE), _load_file(folder / POST_FILE)
    check_pair(network.metadata, post.metadata, folder)
    whole = join_models(network.proto, post.proto)
    helper.set_model_props(whole, {key: value for key, value in post.metadata.items() if key != PAIR_KEY})
    return LoadedModel(whole, str(folder), network.files + post.files)


def _load_file(path: Path) -> LoadedModel:
    check_model_file(path)
    if is_ort_format(path):
        raise InputError(f"{path} is in ONNX Runtime's own .ort format. Give the .onnx file that it was made from.")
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
    return _check_complete(LoadedModel(proto, str(path), files, None if fits else path.absolute().parent))


def load_written(model: Model) -> tuple[LoadedModel, Record]:
    """A model that nms-onnx wrote, and what it records about itself."""
    loaded = load(model)
    return loaded, read_record(loaded.metadata, loaded.label)


def stored_record(loaded: LoadedModel) -> Record | None:
    """What a model records about itself, or None if nms-onnx did not write it."""
    return read_record(loaded.metadata, loaded.label) if KEY in loaded.metadata else None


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


def _check_complete(loaded: LoadedModel) -> LoadedModel:
    graph = loaded.proto.graph
    if not (graph.node and graph.input and graph.output and topology.opset_of(loaded.proto)):
        raise InputError(f"{loaded.label} is not a complete ONNX model; it may be truncated. Export it again.")
    texts = [*topology.all_names(graph), *(value.name for value in graph.output)]
    texts += [text for node in topology.all_nodes(loaded.proto) for text in (node.op_type, node.domain, *node.input)]
    texts += [text for entry in loaded.proto.metadata_props for text in (entry.key, entry.value)]
    if any(isinstance(text, bytes) for text in texts):  # protobuf's way of saying that text is not UTF-8
        raise InputError(f"{loaded.label} is damaged: a name in it is not UTF-8. Export or download it again.")
    return loaded


def release_freed_memory() -> None:
    """glibc keeps what a closed session held, and after several sessions that is several times the model."""
    gc.collect()  # a Builder and its tensors refer to each other, and may hold copies of weights
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def as_number(value: np.ndarray | None) -> float | None:
    """A constant that holds one value, as its author typed it: 0.45 rather than float32's 0.449999988."""
    if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind not in "fiu":
        return None
    return float(str(value.reshape(())))
